"""The Python interface to runs. It converts arguments and results; the workflows do the work."""

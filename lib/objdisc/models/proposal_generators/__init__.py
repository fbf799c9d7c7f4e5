"""Models that propose the boxes of an image's objects."""

"""Decides which stages to run, and runs them in order."""

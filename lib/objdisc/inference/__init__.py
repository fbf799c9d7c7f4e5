"""The trained detector. This package does not start Ray."""

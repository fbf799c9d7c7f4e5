"""Models that compute an embedding for each proposed box."""

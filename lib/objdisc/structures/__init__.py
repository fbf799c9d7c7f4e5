"""In-memory types. They need numpy only."""

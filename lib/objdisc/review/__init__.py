"""A user's edits to the clusters. See docs/review.md."""

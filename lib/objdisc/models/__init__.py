"""Networks and their weights. This package knows nothing of Ray or run directories."""

"""Text-image models. Their weights were trained on text and labels, so the leaderboard does not accept them."""

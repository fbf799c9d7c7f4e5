"""Open-vocabulary search over many images. It needs the `vocabulary` extra."""

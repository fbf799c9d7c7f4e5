"""The challenge's official metrics and the strict ones."""

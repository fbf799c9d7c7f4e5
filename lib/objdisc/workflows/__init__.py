"""One module per user task. Workflows do not parse options or print."""

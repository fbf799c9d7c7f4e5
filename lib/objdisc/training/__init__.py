"""The training loop, and the jobs that workers run with it."""

"""Runs jobs on workers. This package knows no stage and no concrete model."""

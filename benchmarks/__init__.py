"""Benchmarks. From the repository root, run `python -m benchmarks.NAME`: speed, scale, experiment or vocabulary."""

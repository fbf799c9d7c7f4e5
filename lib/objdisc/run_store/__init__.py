"""The format of a run directory. This package imports neither torch, Faiss nor Ray."""

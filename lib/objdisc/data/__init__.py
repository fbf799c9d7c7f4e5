"""Images and annotations. This package does not import torch."""

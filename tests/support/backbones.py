"""A small backbone with random weights, for tests that do not measure accuracy."""

import safetensors.torch
import timm
import torch

TINY_BACKBONE_NAME = "vit_tiny_patch16_224"


def write_tiny_backbone(path, grid=8, seed=0):
    """Write seeded random weights to `path`, and return the `trunk` settings that select them."""
    torch.manual_seed(seed)
    network = timm.create_model(TINY_BACKBONE_NAME, num_classes=0)
    safetensors.torch.save_file(network.state_dict(), path)
    return {"name": TINY_BACKBONE_NAME, "weights": str(path), "grid": grid}

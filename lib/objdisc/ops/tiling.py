"""Splitting an image into overlapping tiles. Sizes are tensors, so that they stay dynamic in a trace."""

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_UNTILED_ASPECT_RATIO = 2.0
PANORAMA_TILE_ASPECT_RATIO = 1.5
MAX_PANORAMA_TILE_COUNT = 16  # beyond it, the tiles get wider
QUADRANT_TILE_FRACTION = 0.6  # of each side, so that adjacent tiles share a fifth of the image
INNER_EDGE_MARGIN = 0.02  # as a fraction of the tile's size


def compute_panorama_tiles(image_size: Tensor) -> Tensor:
    """Return [T, 4] tiles: the whole image and then, if it is very wide or tall, tiles that overlap by half."""
    short_side = image_size.min()
    long_side = image_size.max()
    tile_length = torch.maximum(PANORAMA_TILE_ASPECT_RATIO * short_side, 2 * long_side / (MAX_PANORAMA_TILE_COUNT + 1))
    tile_size = image_size.minimum(tile_length.ceil())
    tile_count = (2 * long_side / tile_length.ceil() - 1).ceil() * (long_side > MAX_UNTILED_ASPECT_RATIO * short_side)
    fractions = torch.arange(tile_count.long()) / (tile_count - 1).clamp(min=1)  # type: ignore[call-overload]
    tiles = _position_tiles(image_size, tile_size, fractions[:, None])
    return torch.cat([F.pad(image_size, (2, 0))[None], tiles])


def compute_quadrant_tiles(image_size: Tensor) -> Tensor:
    """Return the [4, 4] overlapping tiles in the corners of an image."""
    fractions = torch.tensor([[0.0, 0.0], [1.0, 0.0], [0.0, 1.0], [1.0, 1.0]])
    return _position_tiles(image_size, (QUADRANT_TILE_FRACTION * image_size).ceil(), fractions)


def find_cut_boxes(boxes: Tensor, tiles: Tensor, image_sizes: Tensor) -> Tensor:
    """Return a [T, P] mask of the boxes that touch an edge of their tile inside the image.

    Such a box may be part of an object, which an overlapping tile or the whole image shows completely.

    Args:
        boxes: [T, P, 4] in pixels of the image.
        tiles: [T, 4].
        image_sizes: [T, 2] of each tile's image.
    """
    top_left = tiles[:, None, :2]
    bottom_right = tiles[:, None, 2:]
    margins = INNER_EDGE_MARGIN * (bottom_right - top_left)
    touches_start = (boxes[..., :2] < top_left + margins) & (top_left > 0)
    touches_end = (boxes[..., 2:] > bottom_right - margins) & (bottom_right < image_sizes[:, None])
    return (touches_start | touches_end).any(dim=-1)


def _position_tiles(image_size: Tensor, tile_size: Tensor, fractions: Tensor) -> Tensor:
    """Return tiles on whole pixels. A fraction of 0 is at the start of an axis, and 1 at its end."""
    top_left = (fractions * (image_size - tile_size)).round()
    return torch.cat([top_left, top_left + tile_size], dim=1)

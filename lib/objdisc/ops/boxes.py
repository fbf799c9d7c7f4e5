"""Transformations of [..., 4] boxes."""

import math

import torch
from torch import Tensor

CENTER_DELTA_WEIGHT = 10.0
SIZE_DELTA_WEIGHT = 5.0
MAX_LOG_SCALE = math.log(1000 / 16)


def make_size_tensor(height: int, width: int, device: torch.device | None = None) -> Tensor:
    """Return the float32 tensor `[width, height]`. Both values stay dynamic in a trace."""
    return torch.stack([torch.scalar_tensor(length, device=device) for length in (width, height)])


def scale_boxes(boxes: Tensor, factor: float) -> Tensor:
    """Scale each box about its center by `factor`."""
    margins = _compute_sizes(boxes) * (factor - 1) / 2
    return torch.cat([boxes[..., :2] - margins, boxes[..., 2:] + margins], dim=-1)


def clip_boxes(boxes: Tensor, height: int, width: int, min_size: float = 0.1) -> Tensor:
    """Clip boxes to the grid. Each keeps a width and height of `min_size` or more, so that its deltas are finite."""
    grid_size = make_size_tensor(height, width, boxes.device)
    top_left = torch.minimum(boxes[..., :2].clamp(min=0), grid_size - min_size)
    return torch.cat([top_left, boxes[..., 2:].clamp(top_left + min_size, grid_size)], dim=-1)


def count_truncated_sides(boxes: Tensor, height: int, width: int, margin: float = 0.01) -> Tensor:
    """Count each box's sides that are within `margin` of the grid's border. `margin` is a fraction of the grid size."""
    normalized_boxes = boxes / make_size_tensor(height, width, boxes.device).repeat(2)
    return (normalized_boxes[..., :2] < margin).sum(dim=-1) + (normalized_boxes[..., 2:] > 1 - margin).sum(dim=-1)


def encode_boxes(boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """Return Faster R-CNN's [..., 4] regression deltas from `boxes` to `target_boxes`.

    torchvision's `BoxCoder` gives the same values, but synchronizes with the GPU on each call.
    """
    center_shifts = _compute_centers(target_boxes) - _compute_centers(boxes)
    center_deltas = CENTER_DELTA_WEIGHT * center_shifts / _compute_sizes(boxes)
    size_deltas = SIZE_DELTA_WEIGHT * (_compute_sizes(target_boxes) / _compute_sizes(boxes)).log()
    return torch.cat([center_deltas, size_deltas], dim=-1)


def decode_boxes(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Apply regression deltas to `boxes`. This is the inverse of `encode_boxes`."""
    centers = deltas[..., :2] / CENTER_DELTA_WEIGHT * _compute_sizes(boxes) + _compute_centers(boxes)
    half_sizes = (deltas[..., 2:] / SIZE_DELTA_WEIGHT).clamp(max=MAX_LOG_SCALE).exp() * _compute_sizes(boxes) / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)


def _compute_sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def _compute_centers(boxes: Tensor) -> Tensor:
    return boxes[..., :2] + _compute_sizes(boxes) / 2

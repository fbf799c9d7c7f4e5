"""Box geometry in numpy. A box is `x1, y1, x2, y2`, and its width is `x2 - x1`."""

import numpy as np

from objdisc.structures.arrays import Array

type Box = tuple[float, float, float, float]


def compute_areas(boxes: Array) -> Array:
    """Return the [N] areas of [N, 4] boxes."""
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(axis=-1))


def compute_intersections(first: Array, second: Array) -> Array:
    """Return the [N, M] intersection areas of [N, 4] and [M, 4] boxes."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    return np.asarray(sides.clip(min=0).prod(axis=-1))


def compute_iou(first: Array, second: Array) -> Array:
    """Return the [N, M] intersection over union of [N, 4] and [M, 4] boxes."""
    intersections = compute_intersections(first, second)
    unions = compute_areas(first)[:, None] + compute_areas(second) - intersections
    return np.asarray(intersections / unions.clip(min=1e-12))

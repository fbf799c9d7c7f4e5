"""Pooling and local affinity on a backbone's patch features."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from objdisc.backends.kernels import matmul

AFFINITY_WINDOW_SIZE = 5  # each patch is compared with a square neighborhood of this side length
POOLING_RELATIVE_STD = 0.25


def center_and_normalize_features(features: Tensor, channels: Sequence[int]) -> list[Tensor]:
    """Split [H, W, sum(channels)] features into each layer's [H, W, C] unit vectors.

    The image's mean is subtracted first, so that cosine similarities ignore what all patches have in common.
    """
    centered_features = features - features.mean(dim=(0, 1))
    return [F.normalize(layer, dim=-1) for layer in centered_features.split(list(channels), dim=-1)]


def compute_local_affinity(features: Tensor) -> Tensor:
    """Compute each patch's cosine similarity to its neighbors.

    Args:
        features: [H, W, C] unit vectors.

    Returns:
        [H, W, AFFINITY_WINDOW_SIZE ** 2], zero for neighbors outside the image.
    """
    height, width, _ = features.shape
    radius = AFFINITY_WINDOW_SIZE // 2
    padded = F.pad(features, (0, 0, radius, radius, radius, radius))
    # One matrix product of entire rows is much faster than an elementwise product for each offset.
    row_similarities = [
        features @ padded[offset : offset + height].transpose(1, 2)  # [H, W, W + 2 radius]
        for offset in range(AFFINITY_WINDOW_SIZE)
    ]
    columns = torch.arange(width, device=features.device)
    neighbor_columns = columns[:, None] + torch.arange(AFFINITY_WINDOW_SIZE, device=features.device)
    return torch.cat(
        [row.gather(2, neighbor_columns.expand(height, width, AFFINITY_WINDOW_SIZE)) for row in row_similarities], dim=2
    )


def compute_gaussian_weights(boxes: Tensor, height: int, width: int, relative_std: float) -> Tensor:
    """Return [R, H * W] patch weights: a Gaussian that is centered on each box, truncated to it, and sums to 1.

    Args:
        relative_std: The standard deviation on each axis, as a fraction of the box's size on that axis.
    """

    def compute_axis_weights(start: Tensor, end: Tensor, length: int) -> Tensor:
        edges = torch.arange(length + 1, dtype=boxes.dtype, device=boxes.device).clamp(start[:, None], end[:, None])
        z_scores = (edges - (start + end)[:, None] / 2) / (relative_std * (end - start)[:, None].clamp(min=1e-3))
        cdf = torch.special.ndtr(z_scores)
        return F.normalize(cdf[:, 1:] - cdf[:, :-1], p=1)

    x1, y1, x2, y2 = boxes.unbind(dim=1)
    row_weights = compute_axis_weights(y1, y2, height)
    column_weights = compute_axis_weights(x1, x2, width)
    return (row_weights[:, :, None] * column_weights[:, None, :]).flatten(1)


def gaussian_roi_pool(features: Tensor, boxes: Tensor, relative_std: float = POOLING_RELATIVE_STD) -> Tensor:
    """Return the [R, C] Gaussian-weighted mean of the [H, W, C] features inside each box."""
    weights = compute_gaussian_weights(boxes, features.shape[0], features.shape[1], relative_std)
    return matmul(weights, features.flatten(0, 1))


def compute_roi_align_weights(
    boxes: Tensor, height: int, width: int, output_size: int, sampling_ratio: int
) -> tuple[Tensor, Tensor]:
    """Return the separable weights of torchvision's aligned `roi_align`, which `vmap` cannot batch.

    Returns:
        [R, output_size, H] row weights and [R, output_size, W] column weights. The result of `roi_align` is
        `row_weights @ feature_map @ column_weights.mT`.
    """
    sample_count = output_size * sampling_ratio

    def compute_axis_weights(start: Tensor, end: Tensor, length: int) -> Tensor:
        fractions = (torch.arange(sample_count, device=boxes.device) + 0.5) / sample_count
        points = (start[:, None] + (end - start)[:, None] * fractions - 0.5)[..., None]
        centers = torch.arange(length, dtype=boxes.dtype, device=boxes.device)
        bilinear_weights = (1 - (points.clamp(min=0).minimum(centers[-1]) - centers).abs()).clamp(min=0)
        is_in_bounds = (points >= -1) & (points <= length)
        return (bilinear_weights * is_in_bounds).reshape(-1, output_size, sampling_ratio, length).mean(dim=2)

    x1, y1, x2, y2 = boxes.unbind(dim=1)
    return compute_axis_weights(y1, y2, height), compute_axis_weights(x1, x2, width)

import itertools

import pytest
import torch
from hypothesis import given
from torch.nn import functional as F
from torchvision.ops import roi_align

from objdisc.ops.boxes import clip_boxes
from objdisc.ops.pooling import (
    compute_gaussian_weights,
    compute_local_affinity,
    compute_roi_align_weights,
    gaussian_roi_pool,
)
from support.builders import box_strategy


def make_random_tensor(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("height", "width"), [(1, 1), (2, 7), (6, 5)])
def test_local_affinity_matches_loop_over_offsets(height, width):
    features = F.normalize(make_random_tensor(height, width, 8), dim=-1)
    padded = F.pad(features, (0, 0, 2, 2, 2, 2))
    offsets = itertools.product(range(5), repeat=2)
    expected = torch.stack([(features * padded[y : y + height, x : x + width]).sum(-1) for y, x in offsets], dim=-1)
    torch.testing.assert_close(compute_local_affinity(features), expected)


@given(box_strategy)
def test_gaussian_weights_sum_to_one_inside_box(box):
    boxes = clip_boxes(torch.tensor([box]) / 4 - 2, 7, 9)
    x1, y1, x2, y2 = boxes[0].tolist()

    weights = compute_gaussian_weights(boxes, 7, 9, relative_std=0.25).reshape(7, 9)

    assert weights.sum() == pytest.approx(1)
    assert all(x1 < x + 1 and x < x2 and y1 < y + 1 and y < y2 for y, x in weights.nonzero().tolist())


def test_gaussian_roi_pool_of_coordinates_returns_box_center():
    patch_centers = torch.stack(torch.meshgrid(torch.arange(9), torch.arange(7), indexing="xy"), dim=-1) + 0.5
    pooled = gaussian_roi_pool(patch_centers, torch.tensor([[1.0, 2.0, 8.0, 4.0]]))
    torch.testing.assert_close(pooled, torch.tensor([[4.5, 3.0]]))


@given(box_strategy)
def test_roi_align_weights_match_torchvision(box):
    boxes = torch.tensor([box]) / 4.1 - 2
    feature_maps = make_random_tensor(1, 3, 7, 9)
    expected = roi_align(feature_maps, [boxes], 4, sampling_ratio=2, aligned=True)

    row_weights, column_weights = compute_roi_align_weights(boxes, 7, 9, output_size=4, sampling_ratio=2)

    torch.testing.assert_close(row_weights @ feature_maps @ column_weights.mT, expected, atol=1e-4, rtol=0)

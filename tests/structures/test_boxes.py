import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from objdisc.structures.boxes import compute_iou
from support.builders import box_strategy

box_array_strategy = st.lists(box_strategy, max_size=5).map(lambda boxes: np.array(boxes, dtype=float).reshape(-1, 4))


@given(box_array_strategy, box_array_strategy)
def test_iou_matches_torchvision(first, second):
    np.testing.assert_allclose(compute_iou(first, second), box_iou(torch.tensor(first), torch.tensor(second)))


def test_iou_of_degenerate_boxes_is_zero():
    point = np.float32([[5, 5, 5, 5]])

    assert compute_iou(point, point).tolist() == [[0]]

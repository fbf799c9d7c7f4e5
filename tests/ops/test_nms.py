import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou, nms

from objdisc.ops.nms import NMS_ITERATIONS, argsort_descending, compute_nms_mask
from support.builders import box_strategy


@given(st.lists(st.tuples(box_strategy, st.booleans()), min_size=1, max_size=NMS_ITERATIONS))
def test_nms_matches_torchvision(entries):
    boxes = torch.tensor([box for box, _ in entries]).float()
    valid_mask = torch.tensor([is_valid for _, is_valid in entries])
    (valid_indices,) = torch.where(valid_mask)
    expected = valid_indices[nms(boxes[valid_indices], -valid_indices.float(), 0.31)]

    keep_mask = compute_nms_mask(box_iou(boxes, boxes) > 0.31, valid_mask)

    assert torch.where(keep_mask)[0].tolist() == expected.tolist()


def test_nms_keeps_no_overlapping_pair_of_unconverged_chain():
    indices = torch.arange(100)
    overlap_mask = (indices[:, None] - indices).abs() == 1

    kept_indices = indices[compute_nms_mask(overlap_mask, torch.ones(100, dtype=torch.bool))]

    assert kept_indices[:3].tolist() == [0, 2, 4]
    assert kept_indices.diff().min() == 2


def test_argsort_descending_is_stable():
    assert argsort_descending(torch.arange(100.0) % 2).tolist() == [*range(1, 100, 2), *range(0, 100, 2)]

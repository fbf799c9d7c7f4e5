import torch
from hypothesis import given
from torchvision.models.detection._utils import BoxCoder

from objdisc.ops.boxes import clip_boxes, count_truncated_sides, decode_boxes, encode_boxes, scale_boxes
from support.builders import box_strategy


@given(box_strategy, box_strategy)
def test_encode_boxes_matches_torchvision(source, target):
    boxes, target_boxes = torch.tensor([[source], [target]]).float()
    expected = BoxCoder((10, 10, 5, 5)).encode_single(target_boxes, boxes)
    torch.testing.assert_close(encode_boxes(boxes, target_boxes), expected)


@given(box_strategy, box_strategy)
def test_decode_boxes_inverts_encode_boxes(source, target):
    boxes, target_boxes = torch.tensor([[source], [target]]).float()
    torch.testing.assert_close(decode_boxes(boxes, encode_boxes(boxes, target_boxes)), target_boxes, atol=1e-4, rtol=0)


@given(box_strategy)
def test_clip_boxes_returns_nonempty_boxes_inside_grid(box):
    x1, y1, x2, y2 = clip_boxes(torch.tensor(box) / 4 - 2, height=7, width=9).tolist()
    assert 0 <= x1 < x2 <= 9
    assert 0 <= y1 < y2 <= 7


def test_scale_boxes_preserves_center():
    assert scale_boxes(torch.tensor([2.0, 4.0, 6.0, 6.0]), 1.5).tolist() == [1, 3.5, 7, 6.5]


def test_count_truncated_sides_uses_relative_margin():
    boxes = torch.tensor([[3, 2, 197, 98], [1.5, 1.5, 100, 50], [3, 0.5, 199, 98], [0, 0, 200, 100]])
    assert count_truncated_sides(boxes, height=100, width=200).tolist() == [0, 1, 2, 4]

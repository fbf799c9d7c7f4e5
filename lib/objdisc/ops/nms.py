"""Non-maximum suppression with static shapes, so that a batch of images needs no device synchronization."""

import torch
from torch import Tensor

NMS_ITERATIONS = 15  # odd, so that the boxes of a chain that has not converged are suppressed
SUPPRESSED_SCORE = -1.0  # marks a box that keeps its row as padding


def compute_nms_mask(overlap_mask: Tensor, valid_mask: Tensor) -> Tensor:
    """Run NMS with static shapes. Equals greedy NMS for suppression chains of up to `NMS_ITERATIONS` boxes.

    Each iteration keeps the boxes that overlap no higher-scoring box that the previous iteration kept.

    Args:
        overlap_mask: [..., R, R], true where IoU exceeds the threshold. Boxes are sorted by descending score.
        valid_mask: [..., R], false for padding.

    Returns:
        [..., R], true for the boxes to keep.
    """
    suppression_matrix = overlap_mask.float().triu(1)
    valid = valid_mask.float().unsqueeze(-2)
    keep = valid
    for _ in range(NMS_ITERATIONS):
        keep = (valid - keep @ suppression_matrix).relu()
    return keep.squeeze(-2) > 0


def argsort_descending(scores: Tensor) -> Tensor:
    """Return the indices that sort the last axis by descending score. The sort is stable."""
    return torch.sort(scores, descending=True, stable=True).indices

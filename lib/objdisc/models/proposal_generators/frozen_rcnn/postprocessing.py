"""Scoring and selecting an image's refined proposals."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_area, box_iou

from objdisc.models.proposal_generators.frozen_rcnn.network import RefinedProposals
from objdisc.ops.boxes import encode_boxes
from objdisc.ops.nms import SUPPRESSED_SCORE, argsort_descending, compute_nms_mask

VOTE_IOU_THRESHOLD = 0.7
SATURATING_VOTE_COUNT = 8
# The weights in objectness, a geometric mean: of the IoU score, the two RPN scores, and the vote score.
OBJECTNESS_WEIGHTS = (2.0, 0.5, 0.5, 0.6)
CONTAINMENT_PENALTY = 0.3

MAX_BOX_CLASS_PAIRS = 512
CLASS_AWARE_NMS_IOU_THRESHOLD = 0.5

REGRESSION_PAIRS_PER_REGION = 4
REGRESSION_PAIR_IOU_THRESHOLD = 0.5


@dataclass(frozen=True)
class SelectedProposals:
    """Each tensor is [R], by descending score. Entries with a negative score are padding."""

    indices: Tensor  # into the refined proposals
    scores: Tensor
    known_classes: Tensor
    known_probabilities: Tensor
    known_scores: Tensor


def count_votes(boxes: Tensor, proposals: RefinedProposals) -> Tensor:
    """Count the proposals that nearly coincide with each of [R, 4] boxes.

    Refinement makes the proposals on a complete object converge, but not those on a part or a group of objects.
    """
    vote_counts: Tensor = ((box_iou(boxes, proposals.boxes) > VOTE_IOU_THRESHOLD) & proposals.valid_mask).sum(dim=1)
    return vote_counts


def select_class_agnostic(proposals: RefinedProposals, count: int, nms_iou_threshold: float) -> SelectedProposals:
    """Select up to `count` proposals of any class, by the larger of their objectness and their known-class score."""
    objectness = _compute_objectness(proposals)
    probabilities, classes = proposals.class_probabilities.max(dim=1)
    known_scores = (probabilities**2 * proposals.iou_scores * proposals.rpn_scores[:, 1]) ** 0.25
    scores = torch.maximum(objectness, known_scores)

    order = argsort_descending(scores)
    boxes = proposals.boxes[order]
    keep_mask = compute_nms_mask(box_iou(boxes, boxes) > nms_iou_threshold, proposals.valid_mask[order])
    valid_weights = proposals.valid_mask.float()
    mean_features = valid_weights @ proposals.pooled_features / valid_weights.sum()
    appearance_features = F.normalize(proposals.pooled_features[order] - mean_features)
    decay = _compute_duplicate_decay(boxes, appearance_features * keep_mask[:, None])
    decayed_scores = torch.where(keep_mask, scores[order] * decay, SUPPRESSED_SCORE)
    top_indices = argsort_descending(decayed_scores)[:count]
    indices = order[top_indices]
    return SelectedProposals(
        indices=indices,
        scores=decayed_scores[top_indices],
        known_classes=classes[indices],
        known_probabilities=probabilities[indices],
        known_scores=known_scores[indices] * decay[top_indices],
    )


def select_class_aware(proposals: RefinedProposals, count: int) -> SelectedProposals:
    """Select up to `count` detections of known classes by per-class NMS, as a standard Faster R-CNN does.

    One proposal may be selected for several classes.
    """
    probabilities = proposals.class_probabilities
    pair_indices = argsort_descending((probabilities * proposals.valid_mask[:, None]).flatten())[:MAX_BOX_CLASS_PAIRS]
    indices = pair_indices // probabilities.shape[1]
    classes = pair_indices % probabilities.shape[1]
    boxes = proposals.boxes[indices]
    overlap_mask = (box_iou(boxes, boxes) > CLASS_AWARE_NMS_IOU_THRESHOLD) & (classes[:, None] == classes)
    keep_mask = compute_nms_mask(overlap_mask, proposals.valid_mask[indices])
    scores = torch.where(keep_mask, probabilities[indices, classes], SUPPRESSED_SCORE)
    top_indices = argsort_descending(scores)[:count]
    return SelectedProposals(
        indices=indices[top_indices],
        scores=scores[top_indices],
        known_classes=classes[top_indices],
        known_probabilities=scores[top_indices],
        known_scores=scores[top_indices],
    )


def sample_regression_pairs(proposals: RefinedProposals, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Sample P = `REGRESSION_PAIRS_PER_REGION` training pairs of a box regressor for each proposal in [R] `indices`.

    The first pair is the proposal itself. The others are overlapping proposals, evenly spaced by IoU rank.

    Returns:
        Their [R, P * BOX_FEATURE_DIM] box features, and the [R, P * 4] deltas from them to the proposal.
    """
    boxes = proposals.boxes[indices]
    self_mask = indices[:, None] == torch.arange(proposals.boxes.shape[0], device=indices.device)
    ious = torch.where(self_mask, 2.0, box_iou(boxes, proposals.boxes) * proposals.valid_mask)  # 2 sorts first
    sorted_ious, order = ious.sort(descending=True, stable=True)
    max_ranks = (sorted_ious > REGRESSION_PAIR_IOU_THRESHOLD).sum(dim=1, keepdim=True) - 1
    pair_numbers = torch.arange(REGRESSION_PAIRS_PER_REGION, device=indices.device)
    sampled_indices = order.gather(1, max_ranks * pair_numbers // (REGRESSION_PAIRS_PER_REGION - 1))  # [R, P]
    box_features = proposals.box_features[sampled_indices]
    box_deltas = encode_boxes(proposals.boxes[sampled_indices], boxes[:, None])
    return box_features.flatten(1), box_deltas.flatten(1)


def _compute_objectness(proposals: RefinedProposals) -> Tensor:
    vote_scores = (count_votes(proposals.boxes, proposals) / SATURATING_VOTE_COUNT).clamp(max=1)
    component_scores = (proposals.iou_scores, *proposals.rpn_scores.unbind(dim=1), vote_scores)
    factors = [
        scores ** (weight / sum(OBJECTNESS_WEIGHTS))
        for scores, weight in zip(component_scores, OBJECTNESS_WEIGHTS, strict=True)
    ]
    return torch.stack(factors).prod(dim=0)


def _compute_duplicate_decay(boxes: Tensor, appearance_features: Tensor) -> Tensor:
    """Return Soft-NMS-style [R] score factors for boxes that are sorted by descending score.

    A factor is below 1 if the box overlaps or contains a higher-scoring box of similar appearance.
    """
    ious = box_iou(boxes, boxes)
    areas = box_area(boxes)
    containment = ious / (1 + ious) * (areas[:, None] + areas) / areas  # [i, j]: the fraction of j that is inside i
    similarities = (appearance_features @ appearance_features.T).clamp(min=0)
    penalties: Tensor = similarities * (ious + CONTAINMENT_PENALTY * containment)
    return (-penalties.tril(-1).amax(dim=1)).exp()

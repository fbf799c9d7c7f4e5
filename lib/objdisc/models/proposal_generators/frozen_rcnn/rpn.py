"""An anchor-free region proposal network that generalizes to unlabeled classes.

It has two modes. The semantic mode also reads semantic features, and learns to predict IoU on labeled objects only.
The affinity-only mode reads just the similarities of neighboring patches, which show boundaries but not classes. Only
this mode is trained on background.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import Conv2dNormActivation, box_area, box_iou, generalized_box_iou_loss

from objdisc.ops.boxes import clip_boxes
from objdisc.ops.nms import argsort_descending, compute_nms_mask
from objdisc.ops.pooling import AFFINITY_WINDOW_SIZE, compute_local_affinity

LEVEL_STRIDES = (1, 2, 4)  # in patches
PROPOSAL_FRACTIONS_PER_LEVEL = (0.6, 0.25, 0.15)
PRE_NMS_TOP_K_FACTOR = 12
NMS_IOU_THRESHOLD = 0.45

# The range of a level's objects: their longer side, in strides. The first level has no minimum, the last no maximum.
MAX_OBJECT_SIZE = 6.0
MIN_OBJECT_SIZE = MAX_OBJECT_SIZE / 2.5
CENTER_SAMPLING_RADIUS = 1.5  # in strides

# Weights in the score loss. A positive anchor has weight 1.
INTERIOR_WEIGHT = 0.15  # of the other anchors inside an object
BACKGROUND_WEIGHT = 0.05


@dataclass(frozen=True)
class RPNOutput:
    """For each of M modes, a box and a score at each of A anchors. An anchor is the center of a cell of a level."""

    boxes: Tensor  # [M, A, 4]
    logits: Tensor  # [M, A]
    anchor_points: Tensor  # [A, 2]
    anchor_strides: Tensor  # [A]

    def select_top_k(self, count: int, height: int, width: int) -> tuple[Tensor, Tensor]:
        """Select up to `count` proposals per mode, after NMS within each level.

        Returns:
            [R, 4] boxes, and an [R] mask that is false for padding.
        """
        level_boxes = []
        level_valid_masks = []
        # Without a quota per level, large boxes, which are easier to localize, would displace the small ones.
        for stride, fraction in zip(LEVEL_STRIDES, PROPOSAL_FRACTIONS_PER_LEVEL, strict=True):
            quota = round(fraction * count)
            logits = self.logits.detach().masked_fill(self.anchor_strides != stride, -torch.inf)
            top_indices = argsort_descending(logits)[:, : PRE_NMS_TOP_K_FACTOR * quota]
            boxes = clip_boxes(_gather_boxes(self.boxes.detach(), top_indices), height, width)
            overlap_mask = box_iou(boxes, boxes) > NMS_IOU_THRESHOLD
            keep_mask = compute_nms_mask(overlap_mask, logits.gather(1, top_indices) > -torch.inf)
            selected_indices = argsort_descending(keep_mask.float())[:, :quota]
            level_boxes.append(_gather_boxes(boxes, selected_indices))
            level_valid_masks.append(keep_mask.gather(1, selected_indices))
        return torch.cat(level_boxes, dim=1).flatten(0, 1), torch.cat(level_valid_masks, dim=1).flatten()

    def score_boxes(self, boxes: Tensor) -> Tensor:
        """Return [R, M] scores: the maximum, over a mode's proposals, of their score times their IoU with the box."""
        ious = torch.stack([box_iou(boxes, mode_boxes) for mode_boxes in self.boxes], dim=1)  # [R, M, A]
        return (ious * self.logits.sigmoid()).amax(dim=2)

    def compute_loss(self, gt_boxes: Tensor, use_background: bool) -> Tensor:
        """Return the sum of the box loss and the score loss. The output must have exactly one mode."""
        (boxes,) = self.boxes
        (logits,) = self.logits
        inside_mask, match_mask = self._match_anchors(gt_boxes)
        positive_mask = match_mask.any(dim=1)
        gt_indices = torch.where(match_mask, box_area(gt_boxes), torch.inf).argmin(dim=1)[positive_mask]
        # Every object has the same total weight, whatever its number of anchors.
        box_weights = 1 / gt_indices.bincount()[gt_indices]
        giou_losses = generalized_box_iou_loss(boxes[positive_mask], gt_boxes[gt_indices])
        box_loss: Tensor = (giou_losses * box_weights).sum() / box_weights.sum().clamp(min=1)

        target_ious = box_iou(boxes.detach(), gt_boxes).amax(dim=1)
        negative_weights = torch.where(inside_mask.any(dim=1), INTERIOR_WEIGHT, BACKGROUND_WEIGHT * use_background)
        score_weights = torch.where(positive_mask, 1.0, negative_weights)
        score_loss_sum = F.binary_cross_entropy_with_logits(logits, target_ious, score_weights, reduction="sum")
        return box_loss + 2 * score_loss_sum / score_weights.sum().clamp(min=1)

    def _match_anchors(self, gt_boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return two [A, objects] masks: whether the anchor is inside the object, and whether it should predict it."""
        gt_centers = (gt_boxes[:, :2] + gt_boxes[:, 2:]) / 2
        gt_sizes = gt_boxes[:, 2:] - gt_boxes[:, :2]
        strides = self.anchor_strides[:, None]
        center_distances = (self.anchor_points[:, None] - gt_centers).abs()
        # The clamp gives an object that is thinner than a patch its nearest anchor.
        inside_mask = (center_distances <= (gt_sizes / 2).clamp(min=0.5)).all(dim=-1)
        sizes_in_strides = gt_sizes.amax(dim=1) / strides
        is_large_enough = (sizes_in_strides > MIN_OBJECT_SIZE) | (strides == LEVEL_STRIDES[0])
        is_small_enough = (sizes_in_strides <= MAX_OBJECT_SIZE) | (strides == LEVEL_STRIDES[-1])
        is_near_center = center_distances.amax(dim=-1) <= CENTER_SAMPLING_RADIUS * strides
        return inside_mask, inside_mask & is_large_enough & is_small_enough & is_near_center


class RegionProposalNetwork(nn.Module):
    def __init__(self, layer_count: int, semantic_dim: int, hidden_dim: int = 96) -> None:
        super().__init__()
        self.affinity_projection = nn.Linear(layer_count * AFFINITY_WINDOW_SIZE**2, hidden_dim)
        self.semantic_projection = nn.Linear(semantic_dim, hidden_dim)
        self.conv_tower = nn.Sequential(
            *(
                Conv2dNormActivation(hidden_dim, hidden_dim, norm_layer=lambda channels: nn.GroupNorm(8, channels))
                for _ in range(2)
            )
        )
        self.head = RPNHead(hidden_dim, num_anchors=1)

    def forward(
        self, normalized_layers: Sequence[Tensor], semantic_features: Tensor, use_semantic_features: Tensor
    ) -> RPNOutput:
        """Predict a box and a score at every anchor, in M modes.

        Args:
            normalized_layers: Each backbone layer's [H, W, C] centered unit vectors.
            semantic_features: [H, W, semantic_dim].
            use_semantic_features: [M], true for the semantic mode and false for the affinity-only mode.
        """
        semantic = self.semantic_projection(semantic_features)
        semantic_mask = use_semantic_features[:, None, None, None]
        level_features = []
        level_points = []
        level_strides = []
        for stride in LEVEL_STRIDES:
            if stride > 1:
                normalized_layers = [F.normalize(_downsample(layer), dim=-1) for layer in normalized_layers]
                semantic = _downsample(semantic)
            similarities = torch.cat([compute_local_affinity(layer) for layer in normalized_layers], dim=-1)
            affinity = self.affinity_projection(3 * similarities)
            tower_input = (affinity + semantic * semantic_mask).permute(0, 3, 1, 2)  # [M, hidden_dim, H, W]
            level_features.append(self.conv_tower(tower_input))
            ys, xs = (torch.arange(length, device=affinity.device) + 0.5 for length in affinity.shape[:2])
            points = torch.stack(torch.meshgrid(ys, xs, indexing="ij")[::-1], dim=2).flatten(0, 1) * stride
            level_points.append(points)
            level_strides.append(torch.full_like(points[:, 0], stride))
        level_logits, level_log_distances = self.head(level_features)
        logits = _concatenate_levels(level_logits)
        log_distances = _concatenate_levels(level_log_distances)
        anchor_points = torch.cat(level_points)
        anchor_strides = torch.cat(level_strides)
        ltrb_distances = log_distances.clamp(max=4).exp() * 1.5 * anchor_strides[:, None]  # [M, A, 4]
        boxes = torch.cat([anchor_points - ltrb_distances[..., :2], anchor_points + ltrb_distances[..., 2:]], dim=-1)
        return RPNOutput(boxes, logits[..., 0], anchor_points, anchor_strides)


def _gather_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))


def _downsample(features: Tensor) -> Tensor:
    """Halve the resolution of [H, W, C] features by average pooling."""
    channels_first = features[None].permute(0, 3, 1, 2)
    return F.avg_pool2d(channels_first, 2, ceil_mode=True, count_include_pad=False)[0].permute(1, 2, 0)


def _concatenate_levels(level_outputs: Sequence[Tensor]) -> Tensor:
    """Join each level's [M, C, H, W] output into [M, A, C]."""
    return torch.cat([output.flatten(2) for output in level_outputs], dim=2).transpose(1, 2)

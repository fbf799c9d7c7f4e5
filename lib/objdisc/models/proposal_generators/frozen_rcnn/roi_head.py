"""The second stage: it refines a box, predicts its IoU with an object, and classifies it among the known classes.

The shape branch reads only the similarities of the patches in and around the box, so it is class-agnostic. The
appearance branch reads semantic features, and would suffice for the known classes. The shape branch therefore has a
separate loss, which keeps it informative.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.ops import box_iou

from objdisc.backends.kernels import matmul
from objdisc.ops.boxes import clip_boxes, decode_boxes, encode_boxes, scale_boxes
from objdisc.ops.pooling import compute_gaussian_weights, compute_roi_align_weights, gaussian_roi_pool

BOX_FEATURE_DIM = 256

# Each branch pools the box, enlarged by its context scale, to a square grid.
SHAPE_CONTEXT_SCALE = 1.75
SHAPE_GRID_SIZE = 14
APPEARANCE_CONTEXT_SCALE = 1.5
APPEARANCE_GRID_SIZE = 6

# Thresholds of the losses, on a box's IoU with the ground truth.
MAX_BACKGROUND_IOU = 0.1
MIN_JOINT_SCORE_IOU = 0.25
MIN_REGRESSION_IOU = 0.35
MIN_CLASSIFICATION_IOU = 0.5
CLASS_AGNOSTIC_BACKGROUND_WEIGHT = 0.3


@dataclass(frozen=True)
class ImageFeatures:
    """One image's inputs to the RPN and the RoI head. Each tensor is [H, W, C]."""

    normalized_layers: list[Tensor]  # each backbone layer's centered unit vectors
    semantic_features: Tensor
    last_layer: Tensor

    @property
    def grid_size(self) -> tuple[int, int]:
        """The height and width, in patches."""
        return self.semantic_features.shape[0], self.semantic_features.shape[1]


@dataclass(frozen=True)
class RoIOutput:
    """Predictions for R boxes. An axis of size 2 holds the class-agnostic prediction, and then the joint one."""

    input_boxes: Tensor  # [R, 4]
    refined_boxes: Tensor  # [R, 4]
    box_features: Tensor  # [R, BOX_FEATURE_DIM]
    iou_logits: Tensor  # [R, 2]
    box_deltas: Tensor  # [R, 2, 4]
    class_logits: Tensor  # [R, 1 + known classes], background first

    def compute_loss(self, gt_boxes: Tensor, gt_classes: Tensor | None) -> Tensor:
        """Return the sum of the IoU, box and class losses. Without `gt_classes`, no box counts as background."""
        ious, gt_indices = box_iou(self.input_boxes, gt_boxes).max(dim=1)
        background_weight = 0.0 if gt_classes is None else CLASS_AGNOSTIC_BACKGROUND_WEIGHT
        class_agnostic_weights = torch.where(ious > MAX_BACKGROUND_IOU, 1.0, background_weight)
        # The joint predictor can distinguish classes, so it learns IoU on labeled objects only.
        joint_weights = (ious > MIN_JOINT_SCORE_IOU).float()
        iou_weights = torch.stack([class_agnostic_weights, joint_weights], dim=1)
        iou_targets = (2 * ious - 0.5).clamp(0, 1)[:, None].expand(-1, 2)
        iou_loss = 3 * F.binary_cross_entropy_with_logits(self.iou_logits, iou_targets, iou_weights)

        regression_mask = ious >= MIN_REGRESSION_IOU
        gt_deltas = encode_boxes(self.input_boxes[regression_mask], gt_boxes[gt_indices[regression_mask]])
        delta_errors = (self.box_deltas[regression_mask] - gt_deltas[:, None]).abs()
        loss: Tensor = iou_loss + delta_errors.sum() / (8 * regression_mask.sum().clamp(min=1))
        if gt_classes is None:
            return loss
        class_targets = torch.where(ious >= MIN_CLASSIFICATION_IOU, gt_classes[gt_indices] + 1, 0)
        return loss + F.cross_entropy(self.class_logits, class_targets)


class RoIHead(nn.Module):
    def __init__(self, channels: Sequence[int], semantic_dim: int, class_count: int) -> None:
        super().__init__()
        self._last_layer_channels = channels[-1]
        self.shape_convs = nn.Sequential(
            nn.Conv2d(2 * len(channels) + 1, 24, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(24, 32, 3, stride=2, padding=1),
            nn.ReLU(inplace=True),
            nn.Flatten(),
        )
        self.shape_head = TwoMLPHead(32 * (SHAPE_GRID_SIZE // 2) ** 2 + 2, BOX_FEATURE_DIM // 2)
        self.appearance_head = TwoMLPHead(semantic_dim * APPEARANCE_GRID_SIZE**2, BOX_FEATURE_DIM // 2)
        # Each predictor gives an IoU logit and four box deltas.
        self.class_agnostic_predictor = nn.Linear(BOX_FEATURE_DIM // 2, 5)
        self.joint_predictor = nn.Linear(BOX_FEATURE_DIM, 5)
        self.classifier = nn.Linear(BOX_FEATURE_DIM + channels[-1], class_count + 1)

    def forward(self, image: ImageFeatures, boxes: Tensor) -> RoIOutput:
        """Refine, score and classify [R, 4] boxes."""
        shape_features = self._extract_shape_features(image, boxes)
        appearance_features = self._extract_appearance_features(image, boxes)
        box_features = torch.cat([shape_features, appearance_features], dim=1)
        predictions = torch.stack(
            [self.class_agnostic_predictor(shape_features), self.joint_predictor(box_features)], dim=1
        )  # [R, 2, 5]
        iou_logits = predictions[..., 0]
        box_deltas = predictions[..., 1:]
        refined_boxes = clip_boxes(decode_boxes(boxes, box_deltas.detach().mean(dim=1)), *image.grid_size)
        pooled_features = F.layer_norm(gaussian_roi_pool(image.last_layer, boxes), [self._last_layer_channels])
        class_logits = self.classifier(torch.cat([box_features, pooled_features], dim=1))
        return RoIOutput(boxes, refined_boxes, box_features, iou_logits, box_deltas, class_logits)

    def _extract_shape_features(self, image: ImageFeatures, boxes: Tensor) -> Tensor:
        context_boxes = scale_boxes(boxes, SHAPE_CONTEXT_SCALE)
        row_weights, column_weights = compute_roi_align_weights(
            context_boxes, *image.grid_size, SHAPE_GRID_SIZE, sampling_ratio=2
        )
        similarity_maps = _compute_similarity_maps(image.normalized_layers, boxes, context_boxes)
        pooled_columns = torch.einsum("rchw,rxw->rchx", similarity_maps, column_weights)
        pooled_maps = torch.einsum("ryh,rchx->rcyx", row_weights, pooled_columns)
        log_sizes = (boxes[:, 2:] - boxes[:, :2]).log() - 1.5
        features: Tensor = self.shape_head(torch.cat([self.shape_convs(pooled_maps * 3), log_sizes], dim=1))
        return features

    def _extract_appearance_features(self, image: ImageFeatures, boxes: Tensor) -> Tensor:
        context_boxes = scale_boxes(boxes, APPEARANCE_CONTEXT_SCALE)
        row_weights, column_weights = compute_roi_align_weights(
            context_boxes, *image.grid_size, APPEARANCE_GRID_SIZE, sampling_ratio=1
        )
        pooled_rows = torch.einsum("ryh,hwc->rywc", row_weights, image.semantic_features)
        features: Tensor = self.appearance_head((column_weights[:, None] @ pooled_rows).permute(0, 3, 1, 2))
        return features


def _compute_similarity_maps(normalized_layers: Sequence[Tensor], boxes: Tensor, context_boxes: Tensor) -> Tensor:
    """Return [R, 2 L + 1, H, W] maps.

    Each layer gives every patch's cosine similarity to the box's center and to its context. The last map is constant.
    """
    height, width, _ = normalized_layers[0].shape
    center_weights = compute_gaussian_weights(boxes, height, width, relative_std=0.3)
    padded_boxes = torch.cat([context_boxes[:, :2] - 1, context_boxes[:, 2:] + 1], dim=1)
    context_weights = compute_gaussian_weights(padded_boxes, height, width, relative_std=10) * (center_weights == 0)
    weights = torch.stack([center_weights, context_weights], dim=1).flatten(0, 1)  # [2 R, H W]
    flat_layers = [layer.flatten(0, 1) for layer in normalized_layers]
    maps = [
        matmul(F.normalize(matmul(weights, layer)), layer.T).reshape(-1, 2, height * width) for layer in flat_layers
    ]
    image_mask = torch.full_like(center_weights[:, None], 0.3)  # RoIAlign gives 0 outside the image
    return torch.cat([*maps, image_mask], dim=1).reshape(-1, 2 * len(maps) + 1, height, width)

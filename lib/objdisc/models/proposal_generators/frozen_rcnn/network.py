"""The network: an RPN, an RoI head that is applied twice, and class prototypes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdisc.models.proposal_generators.base import TrainingSample
from objdisc.models.proposal_generators.frozen_rcnn.roi_head import ImageFeatures, RoIHead
from objdisc.models.proposal_generators.frozen_rcnn.rpn import RegionProposalNetwork
from objdisc.ops.boxes import clip_boxes
from objdisc.ops.pooling import center_and_normalize_features, gaussian_roi_pool

SEMANTIC_DIM = 64
INFERENCE_PROPOSALS_PER_MODE = 60
TRAINING_PROPOSAL_COUNT = 28
JITTERED_BOX_COUNT = 14
MAX_JITTER_STD = 0.3  # as a fraction of the box's size
MIN_SIMILARITY_STD = 0.01

# The keys are the storage format of checkpoints, and must not change. The values are paths in the module's state dict.
_ATTRIBUTE_PREFIX_BY_STORED_PREFIX = {
    "projection": "semantic_projection",
    "proposer.outline": "rpn.affinity_projection",
    "proposer.semantic": "rpn.semantic_projection",
    "proposer.tower": "rpn.conv_tower",
    "proposer.head": "rpn.head",
    "roi_head.shape_convs": "roi_head.shape_convs",
    "roi_head.shape_head": "roi_head.shape_head",
    "roi_head.look_head": "roi_head.appearance_head",
    "roi_head.blind_predictor": "roi_head.class_agnostic_predictor",
    "roi_head.joint_predictor": "roi_head.joint_predictor",
    "roi_head.classifier": "roi_head.classifier",
    "prototypes.directions": "class_prototypes.prototypes",
    "prototypes.means": "class_prototypes.similarity_means",
    "prototypes.spreads": "class_prototypes.similarity_stds",
}
_STORED_PREFIX_BY_ATTRIBUTE_PREFIX = {value: key for key, value in _ATTRIBUTE_PREFIX_BY_STORED_PREFIX.items()}


@dataclass(frozen=True)
class RefinedProposals:
    """One image's proposals after box refinement and before the final NMS, so several may cover one object."""

    valid_mask: Tensor  # [R] false for padding
    boxes: Tensor  # [R, 4]
    iou_scores: Tensor  # [R] the localization quality that the RoI head predicts
    rpn_scores: Tensor  # [R, 2] of the affinity-only mode, and then the semantic mode
    class_probabilities: Tensor  # [R, known classes]
    prototype_z_scores: Tensor  # [R, known classes]
    box_features: Tensor  # [R, BOX_FEATURE_DIM]
    pooled_features: Tensor  # [R, C] of the backbone's last layer


class ClassPrototypes(nn.Module):
    """Each known class's mean direction, with the distribution of its labeled objects' cosine similarities to it.

    They detect out-of-distribution objects, which the classifier can assign to a known class with high confidence.
    """

    prototypes: Tensor
    similarity_means: Tensor
    similarity_stds: Tensor

    def __init__(self, class_count: int, feature_dim: int) -> None:
        super().__init__()
        self.register_buffer("prototypes", torch.zeros(class_count, feature_dim))
        self.register_buffer("similarity_means", torch.ones(class_count))
        self.register_buffer("similarity_stds", torch.full((class_count,), MIN_SIMILARITY_STD))

    def fit(self, pooled_features: Tensor, classes: Tensor) -> None:
        """Fit the classes that occur in [N] `classes` to the [N, C] features of their objects."""
        for class_index in classes.unique():
            class_features = F.normalize(pooled_features[classes == class_index])
            self.prototypes[class_index] = F.normalize(class_features.mean(dim=0), dim=0)
            std, mean = torch.std_mean(class_features @ self.prototypes[class_index], correction=0)
            self.similarity_means[class_index] = mean
            self.similarity_stds[class_index] = std.clamp(min=MIN_SIMILARITY_STD)

    def forward(self, pooled_features: Tensor) -> Tensor:
        """Return the [R, classes] z-scores of the similarities to the prototypes. Outliers are far below 0."""
        return (F.normalize(pooled_features) @ self.prototypes.T - self.similarity_means) / self.similarity_stds


class FrozenBackboneRCNN(nn.Module):
    """Detects objects in one image's [H, W, sum(channels)] backbone features. `channels` has one entry per layer."""

    def __init__(self, channels: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.channels = list(channels)
        self.semantic_projection = nn.Linear(sum(channels), SEMANTIC_DIM)
        self.rpn = RegionProposalNetwork(len(channels), SEMANTIC_DIM)
        self.roi_head = RoIHead(channels, SEMANTIC_DIM, class_count)
        self.class_prototypes = ClassPrototypes(class_count, channels[-1])

    @classmethod
    def from_tensors(cls, stored_tensors: Mapping[str, Tensor], channels: Sequence[int]) -> Self:
        """Build a network from the tensors of a checkpoint, or raise `ValueError` if a key is unknown."""
        state_dict = {
            _replace_prefix(key, _ATTRIBUTE_PREFIX_BY_STORED_PREFIX): tensor for key, tensor in stored_tensors.items()
        }
        network = cls(channels, class_count=len(stored_tensors["roi_head.classifier.bias"]) - 1)
        network.load_state_dict(state_dict)
        return network

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the parameters and buffers under the keys that a checkpoint stores."""
        return {
            _replace_prefix(key, _STORED_PREFIX_BY_ATTRIBUTE_PREFIX): tensor
            for key, tensor in self.state_dict().items()
        }

    def refine_proposals(self, features: Tensor) -> RefinedProposals:
        """Propose boxes in both RPN modes, and refine them twice. No output shape depends on the feature values."""
        image = self._prepare_features(features)
        use_semantic_features = torch.arange(2, device=features.device) > 0
        rpn_output = self.rpn(image.normalized_layers, image.semantic_features, use_semantic_features)
        proposal_boxes, valid_mask = rpn_output.select_top_k(INFERENCE_PROPOSALS_PER_MODE, *image.grid_size)
        first_output = self.roi_head(image, proposal_boxes)
        second_output = self.roi_head(image, first_output.refined_boxes)
        pooled_features = gaussian_roi_pool(image.last_layer, second_output.refined_boxes)
        return RefinedProposals(
            valid_mask=valid_mask,
            boxes=second_output.refined_boxes,
            iou_scores=second_output.iou_logits[:, 1].sigmoid(),
            rpn_scores=rpn_output.score_boxes(second_output.refined_boxes),
            class_probabilities=second_output.class_logits.softmax(dim=1)[:, 1:],
            prototype_z_scores=self.class_prototypes(pooled_features),
            box_features=second_output.box_features,
            pooled_features=pooled_features,
        )

    def compute_losses(self, features: Tensor, gt_boxes: Tensor, gt_classes: Tensor | None) -> dict[str, Tensor]:
        """Return one image's `roi` and `rpn` losses, in a random RPN mode.

        Args:
            gt_boxes: [N, 4] in patches.
            gt_classes: [N], or None if `gt_boxes` are not exhaustive. Then nothing is trained as background.
        """
        image = self._prepare_features(features)
        use_semantic_features = torch.rand(1) < 0.5
        rpn_output = self.rpn(
            image.normalized_layers, image.semantic_features, use_semantic_features.to(features.device)
        )
        jittered_boxes = clip_boxes(_jitter_boxes(gt_boxes, JITTERED_BOX_COUNT), *image.grid_size)
        proposal_boxes, valid_mask = rpn_output.select_top_k(TRAINING_PROPOSAL_COUNT, *image.grid_size)
        first_output = self.roi_head(image, torch.cat([proposal_boxes[valid_mask], jittered_boxes]))
        # The first pass's errors are the hard examples that the head has to score at inference.
        second_output = self.roi_head(image, first_output.refined_boxes)
        first_loss = first_output.compute_loss(gt_boxes, gt_classes)
        second_loss = second_output.compute_loss(gt_boxes, gt_classes)
        use_background = gt_classes is not None and not use_semantic_features
        return {"roi": (first_loss + second_loss) / 2, "rpn": rpn_output.compute_loss(gt_boxes, use_background)}

    def forward(self, samples: Sequence[TrainingSample]) -> dict[str, Tensor]:
        """Return each loss of `compute_losses`, averaged over `samples`."""
        sample_losses = [self.compute_losses(sample.features, sample.boxes, sample.classes) for sample in samples]
        return {
            name: torch.stack([losses[name] for losses in sample_losses]).sum() / len(samples)
            for name in sample_losses[0]
        }

    def fit_prototypes(self, samples: Iterable[TrainingSample]) -> None:
        """Fit the class prototypes to the objects of the samples that have classes."""
        pooled_features = []
        classes = []
        for sample in samples:
            if sample.classes is not None:
                last_layer = sample.features[..., -self.channels[-1] :].float()
                pooled_features.append(gaussian_roi_pool(last_layer, sample.boxes))
                classes.append(sample.classes)
        self.class_prototypes.fit(torch.cat(pooled_features), torch.cat(classes))

    def _prepare_features(self, features: Tensor) -> ImageFeatures:
        features = features.float()
        semantic_features = F.layer_norm(self.semantic_projection(features), [SEMANTIC_DIM])
        normalized_layers = center_and_normalize_features(features, self.channels)
        return ImageFeatures(normalized_layers, semantic_features, features[..., -self.channels[-1] :])


def _jitter_boxes(boxes: Tensor, count: int) -> Tensor:
    """Sample `count` of `boxes` with replacement, and add Gaussian noise with a random standard deviation to each."""
    sampled_boxes = boxes[torch.randint(len(boxes), (count,), device=boxes.device)]
    sizes = (sampled_boxes[:, 2:] - sampled_boxes[:, :2]).repeat(1, 2)
    noise = torch.randn_like(sampled_boxes) * sizes * torch.rand_like(sampled_boxes[:, :1]) * MAX_JITTER_STD
    return sampled_boxes + noise


def _replace_prefix(key: str, replacements: Mapping[str, str]) -> str:
    for prefix, replacement in replacements.items():
        if key == prefix or key.startswith(f"{prefix}."):
            return replacement + key.removeprefix(prefix)
    raise ValueError(f"unknown tensor key {key!r}: expected one of the prefixes {', '.join(replacements)}")

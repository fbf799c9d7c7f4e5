"""The `frozen_rcnn` proposal generator."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from objdisc.backends.cuda_graphs import TensorDict
from objdisc.config import ExtractSettings
from objdisc.models.backbone import MAX_SAME_SHAPE_BATCH_SIZE, Backbone
from objdisc.models.image_batch import ImageBatch, InputSpec, compute_patch_scale
from objdisc.models.proposal_generators.base import Proposals, TrainingSample
from objdisc.models.proposal_generators.frozen_rcnn.network import FrozenBackboneRCNN
from objdisc.models.proposal_generators.frozen_rcnn.postprocessing import (
    count_votes,
    sample_regression_pairs,
    select_class_agnostic,
    select_class_aware,
)
from objdisc.models.proposal_generators.frozen_rcnn.roi_head import BOX_FEATURE_DIM
from objdisc.models.tracing import TracedImage, TracedProposals
from objdisc.ops.boxes import count_truncated_sides
from objdisc.structures.regions import KnownClassPredictions, RegressionPairs


class FrozenRCNNGenerator:
    """Runs a two-stage detector on a backbone's features, and selects each image's best distinct boxes."""

    def __init__(
        self, backbone: Backbone, network: FrozenBackboneRCNN, settings: ExtractSettings, nms_iou_threshold: float
    ) -> None:
        self.backbone = backbone
        self.network = network.to(backbone.device)
        self.input_spec = InputSpec.from_backbone(backbone)
        self._settings = settings
        self._nms_iou_threshold = nms_iou_threshold
        self._run_batches = backbone.backend.wrap_function(self._propose_batch, MAX_SAME_SHAPE_BATCH_SIZE)

    @torch.no_grad()
    def generate_proposals(self, batch: ImageBatch) -> Proposals:
        features = batch.get_features(self.backbone)
        groups = self._run_batches(features)
        arrays = {
            name: torch.cat([outputs[name].flatten(0, 1) for _, outputs in groups]).cpu().numpy()
            for name in groups[0][1]
        }
        # Each row's image, as an offset into the batch.
        offsets = np.concatenate([np.repeat(indices, outputs["scores"].shape[1]) for indices, outputs in groups])
        scales = [compute_patch_scale(item.image, grid) for item, grid in zip(batch.items, features, strict=True)]
        proposals = Proposals(
            image_indices=np.array([item.index for item in batch.items])[offsets],
            boxes=arrays["boxes"] * np.stack(scales)[offsets],
            scores=arrays["scores"],
            truncated_side_counts=arrays["truncated_side_counts"],
            vote_counts=arrays["vote_counts"],
            known=KnownClassPredictions(
                classes=arrays["known_classes"],
                probabilities=arrays["known_probabilities"],
                scores=arrays["known_scores"],
                prototype_z_scores=arrays["prototype_z_scores"],
            ),
            regression_pairs=RegressionPairs(box_features=arrays["box_features"], box_deltas=arrays["box_deltas"]),
            pooled_features=arrays["pooled_features"],
            pooled_from=self.backbone,
        )
        order = np.argsort(offsets, kind="stable")
        return proposals[order[proposals.scores[order] >= self._settings.min_score]]

    def propose_single_image(self, features: Tensor) -> TensorDict:
        """Compute the columns of `Proposals` from one image's [H, W, C] features, with boxes in patches.

        No shape depends on a value: if the image has too few distinct boxes, the last rows have a negative score.
        """
        refined = self.network.refine_proposals(features)
        if self._settings.class_aware:
            selected = select_class_aware(refined, self._settings.regions_per_image)
        else:
            selected = select_class_agnostic(refined, self._settings.regions_per_image, self._nms_iou_threshold)
        boxes = refined.boxes[selected.indices]
        box_features, box_deltas = sample_regression_pairs(refined, selected.indices)
        return {
            "boxes": boxes,
            "scores": selected.scores,
            "vote_counts": count_votes(boxes, refined),
            "truncated_side_counts": count_truncated_sides(boxes, *features.shape[:2]),
            "known_classes": selected.known_classes,
            "known_probabilities": selected.known_probabilities,
            "known_scores": selected.known_scores,
            "prototype_z_scores": refined.prototype_z_scores[selected.indices, selected.known_classes],
            "pooled_features": refined.pooled_features[selected.indices].half(),
            "box_features": box_features.half(),
            "box_deltas": box_deltas,
        }

    def fit_class_statistics(self, samples: Iterable[TrainingSample]) -> None:
        self.network.fit_prototypes(samples)

    def to_tensors(self) -> dict[str, Tensor]:
        return self.network.to_tensors()

    def list_modules(self) -> list[nn.Module]:
        return [self.backbone, self.network]

    def trace_proposals(self, image: TracedImage) -> TracedProposals:
        outputs = self.propose_single_image(image.get_features(self.backbone))
        return TracedProposals(
            valid_mask=outputs["scores"] >= self._settings.min_score,
            boxes=outputs["boxes"] * image.compute_patch_scale(self.backbone),
            scores=outputs["scores"],
            known_classes=outputs["known_classes"],
            known_scores=outputs["known_scores"],
            box_features=outputs["box_features"][:, :BOX_FEATURE_DIM],
            pooled_features=outputs["pooled_features"],
            pooled_from=self.backbone,
        )

    def _propose_batch(self, features: Tensor) -> TensorDict:
        if len(features) == 1:  # always so on a CPU, where `vmap` would add a fifth to the time
            return {name: tensor[None] for name, tensor in self.propose_single_image(features[0]).items()}
        return dict(torch.vmap(self.propose_single_image)(features))

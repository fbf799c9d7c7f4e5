"""The detector's last step, from regions to detections. It reads no pixels, so stored regions can be reclassified."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from objdisc.clustering.projection import EmbeddingProjection
from objdisc.inference.metadata import HEADS_FILE_NAME, PROJECTION_FILE_NAME, DetectorMetadata
from objdisc.models.cluster_heads import ClusterHeads, HeadInputs
from objdisc.models.proposal_generators.build import read_weights
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import Array
from objdisc.structures.detections import DetectionBatch
from objdisc.structures.regions import Regions
from objdisc.structures.table import column

SHARED_GENERATOR = -1  # proposes the boxes of every cluster that is not in `train.full_clusters`


@dataclass(frozen=True, kw_only=True)
class DetectorRegions(Regions):
    """The regions that a detector's generators found, before classification."""

    generator_ids: Array = column("finders")  # [R] the cluster whose own generator found it, or SHARED_GENERATOR
    image_sizes: Array = column("image_sizes")  # [R, 2]


@dataclass(frozen=True)
class HeadOutputs:
    """Each tensor has R rows."""

    head_indices: Tensor
    cluster_ids: Tensor  # the heads' clusters, after merges
    scores: Tensor
    boxes: Tensor  # refined by the heads' regressors


class RegionClassifier:
    """Assigns regions to a detector's clusters."""

    def __init__(self, directory: StoragePath, metadata: DetectorMetadata, device: torch.device) -> None:
        self._metadata = metadata
        self._device = device
        self.projection = EmbeddingProjection.load(directory / PROJECTION_FILE_NAME)
        self._heads = ClusterHeads.from_tensors(read_weights(directory / HEADS_FILE_NAME), device)
        head_indices = range(len(metadata.cluster_names))
        self._cluster_ids = torch.tensor([metadata.resolve_merged_id(index) for index in head_indices], device=device)
        thresholds = [metadata.thresholds.get(index, np.nan) for index in head_indices]
        self._thresholds = torch.tensor(thresholds, dtype=torch.float64)  # NaN for clusters that are not reported

    def classify_regions(self, regions: DetectorRegions) -> DetectionBatch:
        """Return one detection per region, less those whose best head uses another generator. No threshold applies."""
        vectors = torch.tensor(self.projection.project_regions(regions), device=self._device)
        boxes = torch.tensor(regions.boxes, device=self._device)
        outputs = self.apply_heads(HeadInputs.from_regions(regions, vectors), boxes)
        is_shared = (regions.generator_ids == SHARED_GENERATOR)[:, None]
        detections = DetectionBatch(
            image_indices=regions.image_indices,
            boxes=np.where(is_shared, outputs.boxes.cpu().numpy(), regions.boxes).clip(
                0, np.tile(regions.image_sizes, 2)
            ),
            class_ids=outputs.cluster_ids.cpu().numpy(),
            scores=outputs.scores.cpu().numpy(),
        )
        head_indices = outputs.head_indices.cpu().numpy()
        generator_ids = np.where(np.isin(head_indices, self._metadata.full_clusters), head_indices, SHARED_GENERATOR)
        detections = detections[regions.generator_ids == generator_ids]
        return detections[np.lexsort([-detections.scores, detections.image_indices])]

    def apply_heads(self, inputs: HeadInputs, boxes: Tensor) -> HeadOutputs:
        """Classify and refine [R, 4] `boxes` with tensor operations only."""
        if self._metadata.nearest_centroid:
            head_indices, scores = self._heads.classify_by_centroids(inputs)
        else:
            head_indices, scores = self._heads.classify_by_logits(inputs)
        refined_boxes = self._heads.refine_boxes(inputs, head_indices, boxes)
        return HeadOutputs(head_indices, self._cluster_ids[head_indices], scores, refined_boxes)

    def filter_by_threshold(self, detections: DetectionBatch, threshold: float | None) -> DetectionBatch:
        """Keep the detections of reported clusters that reach `threshold` or, if it is None, their cluster's own."""
        return detections[self.compute_threshold_mask(detections, threshold)]

    def compute_threshold_mask(self, detections: DetectionBatch, threshold: float | None) -> Array:
        """Return the [N] mask of the detections that `filter_by_threshold` keeps."""
        scores = torch.tensor(detections.scores)
        min_score = torch.tensor(np.nan if threshold is None else threshold, dtype=scores.dtype)
        return self.compute_report_mask(torch.tensor(detections.class_ids), scores, min_score).numpy()

    def compute_report_mask(self, cluster_ids: Tensor, scores: Tensor, threshold: Tensor) -> Tensor:
        """Compute `compute_threshold_mask` with tensor operations only. A `threshold` of NaN stands for None."""
        cluster_thresholds = self._thresholds[cluster_ids]
        min_scores = torch.where(threshold.isnan(), cluster_thresholds, threshold.double())
        return ~cluster_thresholds.isnan() & (scores.double() >= min_scores)

"""The detections of many images."""

from dataclasses import dataclass

import numpy as np

from objdisc.structures.arrays import Array
from objdisc.structures.table import ImageBoxes, column


@dataclass(frozen=True, kw_only=True)
class DetectionBatch(ImageBoxes):
    """The objects in several images, by descending score within each image."""

    class_ids: Array = column("clusters")  # [N] cluster ids, or indices into a vocabulary
    scores: Array = column("scores")  # [N]

    @classmethod
    def create_empty(cls) -> DetectionBatch:
        """Return a batch without detections."""
        no_indices = np.zeros(0, np.int64)
        boxes = np.zeros((0, 4), np.float32)
        return cls(image_indices=no_indices, boxes=boxes, class_ids=no_indices, scores=np.zeros(0, np.float32))


@dataclass(frozen=True, kw_only=True)
class ThresholdedDetections(DetectionBatch):
    """All detections, as average precision needs them, with a mask of those that a user is shown."""

    is_confident: Array = column("confident")  # [N]

    def select_confident(self, image_index: int) -> DetectionBatch:
        """Return the confident detections of one image."""
        return self[self.is_confident & (self.image_indices == image_index)]

"""The interface of an open-vocabulary model, and the postprocessing that all models share."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import batched_nms, nms

from objdisc.models.image_batch import InputSpec
from objdisc.models.open_vocabulary.checkpoint import PretrainedCheckpoint
from objdisc.models.open_vocabulary.prompts import Prompt
from objdisc.ops.nms import argsort_descending
from objdisc.structures.detections import DetectionBatch

BATCH_SIZE_BY_DEVICE_TYPE = {"cpu": 1, "cuda": 32}
MIN_SCORE = 0.01
MAX_CANDIDATE_COUNT = 300
MAX_DETECTION_COUNT = 100
SAME_CLASS_NMS_IOU = 0.5
CROSS_CLASS_NMS_IOU = 0.9


class Queries(Protocol):
    """A vocabulary that is encoded for one model. It is picklable."""

    @property
    def class_names(self) -> list[str]: ...

    def compute_key(self) -> str:
        """Return a cache key that covers everything but the class names."""


class OpenVocabularyModel[QueriesType: Queries](Protocol):
    """A detector whose classes are given by prompts. It loads its weights on first use."""

    @property
    def checkpoint(self) -> PretrainedCheckpoint:
        """The files that `detect` needs."""

    @property
    def name(self) -> str:
        """The hub name or the directory of the original model."""

    @property
    def digest(self) -> str:
        """The digest of the original model's weights."""

    @property
    def default_threshold(self) -> float:
        """The minimum score of a detection that is shown to a user."""

    def encode_prompts(
        self, prompts: Sequence[Prompt], previous: QueriesType | None = None, include_default_vocabulary: bool = False
    ) -> QueriesType:
        """Encode a non-empty vocabulary: the classes of `previous`, then `prompts`, then the default vocabulary."""

    def detect(self, images: Sequence[Image.Image], queries: QueriesType) -> list[DetectionBatch]:
        """Return one table per upright RGB image, as from `select_detections`."""


def make_input_spec(device: torch.device) -> InputSpec:
    """Return how these models need their images: in full, because a panorama's tiles use every pixel."""
    batch_size = BATCH_SIZE_BY_DEVICE_TYPE[device.type]
    return InputSpec(device=device, batch_size=batch_size, min_long_side=None, is_concurrent=False)


def select_detections(boxes: Tensor, scores: Tensor, class_ids: Tensor) -> DetectionBatch:
    """Apply NMS within and across classes to one image's boxes, so that an object has one box and one class.

    Returns:
        The detections from `MIN_SCORE`, by descending score. Their image index is 0.
    """
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    indices = torch.where((scores >= MIN_SCORE) & has_area)[0]
    indices = indices[argsort_descending(scores[indices])[:MAX_CANDIDATE_COUNT]]
    indices = indices[batched_nms(boxes[indices], scores[indices], class_ids[indices], SAME_CLASS_NMS_IOU)]
    indices = indices[nms(boxes[indices], scores[indices], CROSS_CLASS_NMS_IOU)[:MAX_DETECTION_COUNT]]
    return DetectionBatch(
        image_indices=np.zeros(len(indices), np.int64),
        boxes=boxes[indices].numpy(),
        class_ids=class_ids[indices].numpy(),
        scores=scores[indices].numpy(),
    )

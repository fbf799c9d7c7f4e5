"""The trained detector. docs/formats.md describes its directory."""

import itertools
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import overload

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor

from objdisc.backends.devices import select_device
from objdisc.backends.eager import build_backend
from objdisc.data.images import DecodedImage, ImageInput, load_image
from objdisc.errors import InputError, format_cause
from objdisc.inference.classifier import SHARED_GENERATOR, DetectorRegions, RegionClassifier
from objdisc.inference.detections import Detections
from objdisc.inference.metadata import (
    GENERATOR_FILE_NAME,
    DetectorMetadata,
    find_detector_directory,
    get_full_cluster_file_name,
)
from objdisc.models.image_batch import BatchItem, ImageBatch
from objdisc.models.proposal_generators.build import load_fine_tuned_generator
from objdisc.models.region_extractor import RegionExtractor, build_region_extractor, create_backbone_provider
from objdisc.storage.paths import StoragePath, parse_path
from objdisc.structures.detections import DetectionBatch, ThresholdedDetections

MIN_CONTRAST = 6  # of 255
CONTRAST_GRID_SIZE = 16


class DetectorExtractor:
    """The part of a detector that reads pixels: its generators and its embedder."""

    def __init__(
        self, directory: StoragePath, metadata: DetectorMetadata, device: torch.device, allow_bf16: bool = True
    ) -> None:
        spec = metadata.to_extractor_spec(directory)
        spec.verify_weights()
        backend = build_backend(device, allow_bf16)
        self.shared = build_region_extractor(spec, directory / GENERATOR_FILE_NAME, create_backbone_provider(backend))
        self.input_spec = self.shared.input_spec
        self._extractors = {SHARED_GENERATOR: self.shared}
        for cluster_id in metadata.full_clusters:
            generator = load_fine_tuned_generator(spec, directory / get_full_cluster_file_name(cluster_id), backend)
            self._extractors[cluster_id] = RegionExtractor(generator, self.shared.embedder)

    def predict(self, batch: ImageBatch) -> DetectorRegions:
        """Return the regions of the shared generator, and then those of each fine-tuned one."""
        size_by_index = {item.index: item.image.original_size for item in batch.items}
        parts = []
        for generator_id, extractor in self._extractors.items():
            regions = extractor.predict(batch)
            pairs = regions.regression_pairs
            image_sizes = [size_by_index[index] for index in regions.image_indices.tolist()]
            part = DetectorRegions.from_table(
                regions,
                regression_pairs=None if pairs is None else pairs.select_first_pair(),
                generator_ids=np.full(len(regions), generator_id),
                image_sizes=np.array(image_sizes, np.float32).reshape(-1, 2),
            )
            parts.append(part)
        return DetectorRegions.concatenate(parts)


class Detector:
    """Detects the clusters of a run in new images. Create one with `Detector.load`."""

    def __init__(
        self, directory: StoragePath, metadata: DetectorMetadata, device: torch.device, allow_bf16: bool = True
    ) -> None:
        self.metadata = metadata
        try:
            self.classifier = RegionClassifier(directory, metadata, device)
            self.extractor = DetectorExtractor(directory, metadata, device, allow_bf16)
        except (SafetensorError, KeyError, ValueError) as error:
            raise InputError(f"the detector in {directory} is damaged: {format_cause(error)}") from error
        self.input_spec = self.extractor.input_spec

    @classmethod
    def load(cls, path: str | os.PathLike[str] | StoragePath, device: str | torch.device | None = None) -> Detector:
        """Load the detector of a finished run, or a detector directory. The default device is a GPU if there is one."""
        directory = find_detector_directory(parse_path(path))
        return cls(directory, DetectorMetadata.read(directory), select_device(device))

    @overload  # the two overlap because a str is a Sequence
    def __call__(self, image: ImageInput, threshold: float | None = None) -> Detections: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, image: Sequence[ImageInput], threshold: float | None = None) -> list[Detections]: ...

    def __call__(
        self, image: ImageInput | Sequence[ImageInput], threshold: float | None = None
    ) -> Detections | list[Detections]:
        """Detect the objects in one image, or in each image of a list.

        Args:
            image: a path, a PIL image or a uint8 RGB array. A list of them runs in batches that suit the device.
            threshold: the minimum score. None uses each cluster's own threshold.
        """
        if isinstance(image, str) or not isinstance(image, Sequence):
            return self._detect_images([image], threshold)[0]
        batches = itertools.batched(image, self.input_spec.batch_size, strict=False)
        return [detections for batch in batches for detections in self._detect_images(batch, threshold)]

    def predict(self, batch: ImageBatch) -> DetectionBatch:
        """Return the detections of all heads, before any threshold."""
        return self.classifier.classify_regions(self.extractor.predict(batch))

    def predict_with_thresholds(self, batch: ImageBatch, threshold: float | None) -> ThresholdedDetections:
        """Return the detections of the reported clusters, from a score of `threshold` if that is given.

        One is confident if it reaches `threshold` or else its cluster's own, and does not lie on a uniform area.
        """
        detections = self.classifier.filter_by_threshold(self.predict(batch), threshold or 0)
        is_confident = self.classifier.compute_threshold_mask(detections, threshold)
        for item in batch.items:
            rows = np.flatnonzero(is_confident & (detections.image_indices == item.index))
            boxes = torch.tensor(detections.boxes[rows])
            image_size = torch.tensor(item.image.original_size)
            is_confident[rows] = ~find_uniform_boxes(boxes, image_size, partial(_downsample_boxes, item.image)).numpy()
        return ThresholdedDetections.from_table(detections, is_confident=is_confident)

    def _detect_images(self, images: Sequence[ImageInput], threshold: float | None) -> list[Detections]:
        items = [
            BatchItem(index, load_image(image, self.input_spec.min_long_side)) for index, image in enumerate(images)
        ]
        detections = self.predict_with_thresholds(ImageBatch(items), threshold)
        return [
            Detections.from_batch(detections.select_confident(item.index), self.metadata.get_cluster_name, item.image)
            for item in items
        ]


def find_uniform_boxes(boxes: Tensor, image_size: Tensor, downsample: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Return whether each box and its margin have one color. There, position embeddings can pass for an object.

    Args:
        downsample: maps [R, 4] boxes and a size to their mean colors on a grid, as [R, 3, size, size].
    """
    margins = (boxes[:, 2:] - boxes[:, :2]) / 8 + 1
    top_left = (boxes[:, :2] - margins).clamp(min=0)
    bottom_right = (boxes[:, 2:] + margins).minimum(image_size)
    colors = downsample(torch.cat([top_left, bottom_right], dim=1), CONTRAST_GRID_SIZE)
    return (colors.amax(dim=(2, 3)) - colors.amin(dim=(2, 3))).amax(dim=1) < MIN_CONTRAST


def _downsample_boxes(image: DecodedImage, boxes: Tensor, size: int) -> Tensor:
    crops = [np.asarray(image.crop(box, size, Image.Resampling.BOX)) for box in boxes.tolist()]
    return torch.tensor(np.array(crops, np.uint8).reshape(-1, size, size, 3)).permute(0, 3, 1, 2)

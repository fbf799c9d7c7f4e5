"""Running a model over images: threaded decoding, batching, and backbone features that components share."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from objdisc.backends.devices import map_concurrently
from objdisc.data.images import DecodedImage, ImageRecord, UnreadableImageError
from objdisc.models.backbone import Backbone
from objdisc.models.feature_cache import FeatureCache
from objdisc.structures.arrays import Array
from objdisc.structures.table import ImageBoxes


@dataclass(frozen=True, kw_only=True)
class InputSpec:
    """How a model needs its images.

    Attributes:
        min_long_side: a JPEG may be decoded at a reduced size that keeps this many pixels. None decodes it in full.
        backbones: their inputs are resized ahead, in the decoding threads.
        is_concurrent: whether several threads may run the model at once, each on its own batch.
    """

    device: torch.device
    batch_size: int
    min_long_side: int | None = None
    backbones: tuple[Backbone, ...] = ()
    is_concurrent: bool = True

    @classmethod
    def from_backbone(cls, backbone: Backbone) -> InputSpec:
        """Return the spec of a model that reads the features of `backbone`."""
        return cls(
            device=backbone.device,
            batch_size=backbone.batch_size,
            min_long_side=backbone.min_decoded_side,
            backbones=(backbone,),
        )

    def merge(self, other: InputSpec) -> InputSpec:
        """Return a spec that satisfies both this one and `other`."""
        return InputSpec(
            device=self.device,
            batch_size=min(self.batch_size, other.batch_size),
            min_long_side=self.min_long_side and other.min_long_side and max(self.min_long_side, other.min_long_side),
            backbones=tuple(dict.fromkeys([*self.backbones, *other.backbones])),
            is_concurrent=self.is_concurrent and other.is_concurrent,
        )


@dataclass(frozen=True)
class BatchItem:
    """A decoded image."""

    index: int  # in the list of images that is being processed
    image: DecodedImage
    record: ImageRecord | None = None  # None for an image that came from memory
    backbone_inputs: Mapping[Backbone, Tensor] = field(default_factory=dict)


class ImageBatch:
    """Decoded images. Each backbone's features are computed once, so a generator and an embedder share the pass."""

    def __init__(self, items: Sequence[BatchItem], feature_cache: FeatureCache | None = None) -> None:
        self.items = items
        self._feature_cache = feature_cache or FeatureCache()
        self._features: dict[Backbone, list[Tensor]] = {}

    def get_features(self, backbone: Backbone) -> list[Tensor]:
        """Return each image's [H, W, C] features, in float16."""

        def get_pixels(offset: int) -> Tensor:
            item = self.items[offset]
            pixels = item.backbone_inputs.get(backbone)
            return backbone.preprocess_image(item.image.image) if pixels is None else pixels

        if backbone not in self._features:
            records = [item.record for item in self.items]
            self._features[backbone] = self._feature_cache.get_features(backbone, records, get_pixels)
        return self._features[backbone]


class ImagePredictor(Protocol):
    """A model that predicts a table of boxes from images."""

    @property
    def input_spec(self) -> InputSpec: ...

    def predict(self, batch: ImageBatch) -> ImageBoxes:
        """Return rows in image order, with `BatchItem.index` as their `image_indices`."""


class ImageLoader:
    """Decodes images one batch ahead of a model.

    Attributes:
        skip_reasons: by image id. It starts with the images to exclude, and gains those that fail to decode.
    """

    def __init__(
        self,
        records: Sequence[ImageRecord],
        input_spec: InputSpec,
        feature_cache: FeatureCache | None = None,
        skip_reasons: Mapping[str, str] | None = None,
    ) -> None:
        self._records = records
        self._input_spec = input_spec
        self._feature_cache = feature_cache
        self.skip_reasons = dict(skip_reasons or {})

    def map_batches[Result](self, function: Callable[[ImageBatch], Result]) -> Iterator[Result]:
        """Apply `function` to each batch, concurrently if the spec allows it, and yield the results in order."""
        if not self._input_spec.is_concurrent:
            return map(function, self._read_batches())
        batch_count = math.ceil(len(self._records) / self._input_spec.batch_size)
        return map_concurrently(function, self._read_batches(), batch_count, self._input_spec.device)

    def _read_batches(self) -> Iterator[ImageBatch]:
        batch_size = self._input_spec.batch_size
        indices = [index for index, record in enumerate(self._records) if record.id not in self.skip_reasons]
        items: list[BatchItem] = []
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for index, item in zip(indices, pool.map(self._read_item, indices, buffersize=batch_size), strict=True):
                if isinstance(item, UnreadableImageError):
                    self.skip_reasons[self._records[index].id] = str(item)
                    continue
                items.append(item)
                if len(items) == batch_size:
                    yield ImageBatch(items, self._feature_cache)
                    items = []
        if items:
            yield ImageBatch(items, self._feature_cache)

    def _read_item(self, index: int) -> BatchItem | UnreadableImageError:
        record = self._records[index]
        try:
            image = record.decode(self._input_spec.min_long_side)
        except UnreadableImageError as error:
            return error
        inputs = {backbone: backbone.preprocess_image(image.image) for backbone in self._input_spec.backbones}
        return BatchItem(index, image, record, inputs)


def compute_patch_scale(image: DecodedImage, features: Tensor) -> Array:
    """Return the [4] factors that convert a box from patches of [H, W, C] `features` to original pixels."""
    height, width, _ = features.shape
    return np.divide(image.original_size * 2, (width, height) * 2, dtype=np.float32)


def convert_to_patches(boxes: Array, image: DecodedImage, features: Tensor) -> Tensor:
    """Convert [N, 4] boxes from pixels of the original image to patches of its [H, W, C] `features`."""
    return torch.tensor(boxes / compute_patch_scale(image, features), device=features.device)

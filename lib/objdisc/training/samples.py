"""Labeled mosaics and pseudo-labeled images as training samples."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from objdisc.data.images import ImageRecord
from objdisc.data.mosaics import MosaicSample
from objdisc.models.backbone import Backbone
from objdisc.models.feature_cache import FeatureCache
from objdisc.models.image_batch import BatchItem, ImageBatch, convert_to_patches
from objdisc.models.proposal_generators.base import TrainingSample
from objdisc.structures.arrays import Array, group_indices
from objdisc.structures.table import ImageBoxes


@dataclass(frozen=True)
class PseudoLabeledImage:
    record: ImageRecord
    boxes: Array  # [N, 4] in pixels


def group_boxes_by_image(table: ImageBoxes, images: Sequence[ImageRecord]) -> list[PseudoLabeledImage]:
    """Return each of `images` that has a box in `table`, with its boxes."""
    return [PseudoLabeledImage(images[index], table.boxes[rows]) for index, rows in group_indices(table.image_indices)]


def iterate_shuffled[Item](items: Sequence[Item], seed: str) -> Iterator[Item]:
    """Yield `items` forever, in a new random order for each epoch."""
    rng = random.Random(seed)
    while True:
        yield from rng.sample(items, len(items))


def load_mosaic_sample(
    mosaic: MosaicSample, class_names: Sequence[str], backbone: Backbone, cache: FeatureCache, flip: bool = False
) -> TrainingSample:
    """Return a labeled mosaic's frozen features and targets, mirrored horizontally if `flip` is true."""
    input_size = backbone.get_input_size(mosaic.aspect_ratio)
    (features,) = cache.get_features(backbone, [mosaic], lambda _: backbone.preprocess_image(mosaic.render(input_size)))
    height, width, _ = features.shape
    annotations = list(mosaic.iterate_annotations())
    boxes = torch.tensor([annotation.box for annotation in annotations], device=backbone.device)  # from 0 to 1
    if flip:  # flipped features are nearly those of the flipped image, and need no backbone pass
        features = features.flip(1)
        boxes = torch.stack([1 - boxes[:, 2], boxes[:, 1], 1 - boxes[:, 0], boxes[:, 3]], dim=1)
    classes = torch.tensor([class_names.index(annotation.name) for annotation in annotations], device=backbone.device)
    return TrainingSample(features, boxes * boxes.new_tensor([width, height, width, height]), classes)


def load_pseudo_labeled_sample(image: PseudoLabeledImage, backbone: Backbone, cache: FeatureCache) -> TrainingSample:
    """Return a pseudo-labeled image's frozen features and targets."""
    decoded = image.record.decode(backbone.min_decoded_side)
    (features,) = ImageBatch([BatchItem(0, decoded, image.record)], cache).get_features(backbone)
    return TrainingSample(features, convert_to_patches(image.boxes, decoded, features), classes=None)


def load_fine_tuning_sample(image: PseudoLabeledImage, backbone: Backbone) -> TrainingSample:
    """Return a pseudo-labeled image's targets, and features through which gradients reach the backbone."""
    pixels = image.record.read()
    features = backbone(backbone.preprocess_image(pixels)[None])[0]
    scale = [features.shape[1] / pixels.width, features.shape[0] / pixels.height] * 2
    return TrainingSample(features, features.new_tensor(image.boxes * scale), classes=None)

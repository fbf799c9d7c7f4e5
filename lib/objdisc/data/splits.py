"""Splitting a data set into training and validation images."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from objdisc.data.images import FileVersion, ImageRecord


def select_validation_images(
    images: Mapping[int, ImageRecord], class_ids_by_image: Mapping[int, Collection[int]], fraction: float
) -> set[int]:
    """Return about `fraction` of the keys of `class_ids_by_image`, which are keys of `images` too.

    Images are taken in the order of their ids' hashes, so the split changes little when images are added or removed.
    Copies of an image stay together, and every class keeps a training image.
    """
    groups: dict[FileVersion, list[int]] = defaultdict(list)
    for index in sorted(class_ids_by_image, key=lambda index: hashlib.sha256(images[index].id.encode()).digest()):
        groups[images[index].identity].append(index)
    group_classes = [set[int]().union(*(class_ids_by_image[index] for index in group)) for group in groups.values()]
    training_counts = Counter(class_id for class_ids in group_classes for class_id in class_ids)
    target_count = max(1, round(fraction * len(class_ids_by_image))) if fraction else 0
    validation_indices: set[int] = set()
    for group, class_ids in zip(groups.values(), group_classes, strict=True):
        if len(validation_indices) < target_count and all(training_counts[class_id] > 1 for class_id in class_ids):
            validation_indices.update(group)
            training_counts.subtract(class_ids)
    return validation_indices

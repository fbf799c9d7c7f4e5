"""The annotated objects that a submission is scored against."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from objdisc.data.class_names import VOC_TO_COCO_NAMES, normalize_class_name
from objdisc.data.formats.coco import CocoImage, parse_coco_file
from objdisc.errors import InputError
from objdisc.evaluation.image_matching import match_image_ids, normalize_image_id
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import Array
from objdisc.structures.table import ImageBoxes, column

UNMATCHED = -1  # the index of an image, object or class for a region that matches none in the ground truth

_VOC_CLASS_NAMES = {
    *VOC_TO_COCO_NAMES.values(),
    *["bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "dog", "horse"],
    *["person", "sheep", "train"],
}


@dataclass(frozen=True, kw_only=True)
class GroundTruthObjects(ImageBoxes):
    """Annotated objects, in file order."""

    class_indices: Array = column("classes")  # [G]
    is_crowd: Array = column("crowd")  # [G]


@dataclass(frozen=True)
class GroundTruth:
    """The content of a COCO file. The indices in `objects` refer to `images` and `class_names`."""

    path: StoragePath
    images: list[CocoImage]
    class_names: list[str]
    objects: GroundTruthObjects
    prefers_file_names: bool = False  # over COCO ids, when a submission's image ids match both

    @classmethod
    def read(cls, path: StoragePath, image_ids: Collection[str] | None = None) -> Self:
        """Read every object in a COCO file, or only those whose COCO image id is in `image_ids`."""
        coco, annotations = parse_coco_file(path)
        class_names = list(dict.fromkeys(category.name.strip() for category in coco.categories))
        image_index_by_id = {image.id: index for index, image in enumerate(coco.images)}
        class_index_by_name = {name: index for index, name in enumerate(class_names)}
        selected_ids = None if image_ids is None else set(map(normalize_image_id, image_ids))
        pairs = [
            (entry, annotation)
            for entry, annotation in zip(coco.annotations, annotations, strict=True)
            if selected_ids is None or normalize_image_id(entry.image_id) in selected_ids
        ]
        if not pairs:
            raise InputError(f"{path} has no objects to score against")
        objects = GroundTruthObjects(
            image_indices=np.array([image_index_by_id[entry.image_id] for entry, _ in pairs]),
            boxes=np.array([annotation.box for _, annotation in pairs]),
            class_indices=np.array([class_index_by_name[annotation.name] for _, annotation in pairs]),
            is_crowd=np.array([entry.iscrowd for entry, _ in pairs]),
        )
        return cls(path, coco.images, class_names, objects)

    def count_annotated_images(self) -> int:
        """Return the number of images that have an object."""
        return len(np.unique(self.objects.image_indices))

    def count_objects_per_class(self) -> Array:
        """Return the [C] object counts."""
        return np.bincount(self.objects.class_indices, minlength=len(self.class_names))

    def select_images(self, image_ids: Sequence[str]) -> Self:
        """Return the ground truth with only the objects in a run's images, whose ids derive from file names."""
        ground_truth = replace(self, prefers_file_names=True)
        image_indices = ground_truth.find_image_indices(np.array(image_ids, dtype=object))
        keep_mask = np.isin(self.objects.image_indices, image_indices)
        if not keep_mask.any():
            raise InputError(f"{self.path} has no objects in the run's images")
        return replace(ground_truth, objects=self.objects[keep_mask])

    def filter_class_names(self, names: Sequence[str]) -> list[str]:
        """Return those of `names` that are classes of the ground truth, in VOC's or COCO's spelling."""
        normalized_names = {normalize_class_name(name) for name in self.class_names}
        return [name for name in names if normalize_class_name(name) in normalized_names]

    def get_known_mask(self, known_class_names: Sequence[str] | None) -> Array:
        """Return a [C] mask of the classes in `known_class_names`. None stands for VOC's 20 classes.

        Raises:
            InputError: A name is not a class of the ground truth, in VOC's or COCO's spelling.
        """
        normalized_names = [normalize_class_name(name) for name in self.class_names]
        if known_class_names is None:
            return np.array([name in _VOC_CLASS_NAMES for name in normalized_names])
        for name in known_class_names:
            if normalize_class_name(name) not in normalized_names:
                raise InputError(f"{self.path} has no class named {name!r}")
        requested_names = {normalize_class_name(name) for name in known_class_names}
        return np.array([name in requested_names for name in normalized_names])

    def find_image_indices(self, image_ids: Array) -> Array:
        """Return each id's index in `images`, or `UNMATCHED`. Raises `InputError` as `match_image_ids` does."""
        try:
            index_by_id = match_image_ids(set(image_ids.tolist()), self.images, self.prefers_file_names)
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from error
        return np.array([index_by_id.get(image_id, UNMATCHED) for image_id in image_ids.tolist()], dtype=np.int64)

"""COCO, VOC or YOLO labels as the ground truth of a detector."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from objdisc.data.annotations import CocoId
from objdisc.data.class_names import FIRST_CATEGORY_ID
from objdisc.data.formats.image_sizes import SizedImage, measure_images
from objdisc.data.formats.readers import read_annotations
from objdisc.data.images import ImageRecord
from objdisc.data.problems import InputProblem
from objdisc.errors import InputError
from objdisc.evaluation.ground_truth import GroundTruthObjects
from objdisc.storage.paths import StoragePath
from objdisc.structures.boxes import compute_intersections


@dataclass(frozen=True)
class EvaluationLabels:
    """A labeled set with what training omits and pycocotools counts: crowd boxes, and images without objects.

    The ids are those of the COCO file. Other labels are numbered from 1, with the classes sorted by name.
    """

    images: list[ImageRecord]
    file_names: list[str]  # by image index
    image_ids: list[CocoId]  # by image index
    class_names: list[str]
    category_ids: list[CocoId]  # by class index
    objects: GroundTruthObjects
    skipped_labels: list[InputProblem]

    @classmethod
    def read(cls, source: StoragePath) -> Self:
        """Read the labels at `source` and decode their images, or raise `InputError` if most are unusable."""
        dataset = read_annotations(source)
        measurements = measure_images([*dataset.images, *dataset.background_images])
        measurements.validate()
        items = measurements.images
        ids = dataset.coco_ids
        if ids:
            # pycocotools orders equal scores by image id.
            image_ids = [ids.image_ids[item.image.record.id] for item in items]
            order = sorted(range(len(items)), key=lambda index: (isinstance(image_ids[index], str), image_ids[index]))
            items = [items[index] for index in order]
            image_ids = [image_ids[index] for index in order]
            category_ids = ids.category_ids
        else:
            image_ids = list(range(1, len(items) + 1))
            names = {annotation.name for item in items for annotation in item.image.annotations}
            category_ids = {name: index for index, name in enumerate(sorted(names), start=FIRST_CATEGORY_ID)}
        class_indices = {name: index for index, name in enumerate(category_ids)}
        objects = GroundTruthObjects.concatenate(
            [_to_objects(item, index, class_indices) for index, item in enumerate(items)]
        )
        if objects.is_crowd.all():
            raise InputError(f"{source} has no objects to score against")
        return cls(
            images=[item.image.record for item in items],
            file_names=[item.image.file_name for item in items],
            image_ids=image_ids,
            class_names=list(category_ids),
            category_ids=list(category_ids.values()),
            objects=objects,
            skipped_labels=[*dataset.errors, *measurements.errors],
        )


def _to_objects(item: SizedImage, image_index: int, class_indices: dict[str, int]) -> GroundTruthObjects:
    """Return an image's visible objects in pixels. As in pycocotools, a box is not clipped."""
    image, size = item
    annotations = [*image.annotations, *(crowd for crowd in image.crowd_annotations if crowd.name in class_indices)]
    boxes = np.reshape([annotation.box for annotation in annotations], (-1, 4))
    objects = GroundTruthObjects(
        image_indices=np.full(len(annotations), image_index),
        boxes=boxes * (size * 2) if image.is_normalized else boxes,
        class_indices=np.array([class_indices[annotation.name] for annotation in annotations], dtype=np.int64),
        is_crowd=np.arange(len(annotations)) >= len(image.annotations),
    )
    return objects[compute_intersections(objects.boxes, np.array([[0, 0, *size]]))[:, 0] > 0]

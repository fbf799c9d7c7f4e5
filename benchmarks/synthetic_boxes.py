"""Random boxes, and a COCO ground truth file of them."""

import json
from pathlib import Path

import numpy as np

from objdisc.data.formats.coco import to_coco_box
from objdisc.evaluation.ground_truth import GroundTruthObjects
from objdisc.structures.arrays import Array

CLASS_COUNT = 80
OBJECTS_PER_IMAGE = 7


def generate_boxes(rng: np.random.Generator, box_count: int) -> Array:
    """Return [box_count, 4] random boxes."""
    top_left = rng.uniform(0, 400, (box_count, 2))
    return np.hstack([top_left, top_left + rng.uniform(10, 200, (box_count, 2))]).astype(np.float32)


def get_image_file_name(image_index: int) -> str:
    """Return a file name in COCO's style."""
    return f"COCO_train2014_{image_index:012}.jpg"


def write_ground_truth(path: Path, image_count: int, rng: np.random.Generator) -> GroundTruthObjects:
    """Write random objects to a COCO file, and return them. An image's index is also its id."""
    object_count = image_count * OBJECTS_PER_IMAGE
    objects = GroundTruthObjects(
        image_indices=np.arange(image_count).repeat(OBJECTS_PER_IMAGE),
        boxes=generate_boxes(rng, object_count),
        class_indices=rng.integers(CLASS_COUNT, size=object_count),
        is_crowd=np.zeros(object_count, bool),
    )
    coco_boxes = [to_coco_box(box, should_round=False) for box in objects.boxes.tolist()]
    rows = zip(objects.image_indices.tolist(), objects.class_indices.tolist(), coco_boxes, strict=True)
    annotations = [
        {
            "id": annotation_id,
            "image_id": image_index,
            "category_id": class_index,
            "bbox": box,
            "area": box[2] * box[3],
            "iscrowd": 0,
        }
        for annotation_id, (image_index, class_index, box) in enumerate(rows, start=1)
    ]
    images = [{"id": index, "file_name": get_image_file_name(index)} for index in range(image_count)]
    categories = [{"id": index, "name": f"class {index}"} for index in range(CLASS_COUNT)]
    path.write_text(json.dumps({"images": images, "categories": categories, "annotations": annotations}))
    return objects

import json
import re

import numpy as np
import pytest

from objdisc.data.annotations import Annotation, LabelError
from objdisc.data.formats.coco import encode_coco_results
from objdisc.data.formats.readers import read_annotations
from objdisc.data.synthetic import write_synthetic_dataset
from objdisc.storage.files import copy_path
from objdisc.structures.detections import DetectionBatch
from support.builders import make_coco, save_image, save_json

BOX = (1, 2, 11, 22)


@pytest.mark.parametrize("source", [".", "annotations/train.json"])
def test_reader_resolves_foreign_paths_and_omits_crowds(tmp_path, source):
    image_path = save_image(tmp_path / "train/a.jpg")
    content = make_coco([("x", "cat", BOX), ("x", "cat", (0, 0, 30, 30), True)], images={"x": "C:\\images\\a.jpg"})
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations/train.json").write_text(json.dumps(content), encoding="utf-8-sig")

    (image,) = read_annotations(tmp_path / source).images

    assert image.annotations == (Annotation("cat", BOX),)
    assert image.record.path == str(image_path)


def test_reader_gives_same_result_from_object_storage(bucket, tmp_path):
    write_synthetic_dataset(tmp_path, labeled_count=3, discovery_count=0, heldout_count=0)
    copy_path(tmp_path / "labeled", bucket)

    expected = [(image.record.id, image.annotations) for image in read_annotations(tmp_path / "labeled").images]
    assert [(image.record.id, image.annotations) for image in read_annotations(bucket).images] == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"annotations": []}, "no labelled boxes"),
        ({"categories": []}, "unlisted category 1"),
        ({"categories": [{"id": 1, "name": " "}]}, "class name '' is empty"),
        ({"images": []}, "unlisted image 1"),
        ({"images": [{"id": 1, "file_name": name} for name in ("1.jpg", "2.jpg")]}, "duplicate id"),
        ({"images": [{"id": 1, "file_name": "missing.jpg"}]}, "'missing.jpg' is missing"),
        ({"annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3]}]}, "annotations.0 .*bbox"),
    ],
)
def test_reader_rejects_malformed_file(tmp_path, overrides, message):
    save_image(tmp_path / "1.jpg")
    path = save_json(tmp_path / "labels.json", make_coco([(1, "cat", BOX)]) | overrides)

    with pytest.raises(LabelError) as error:
        read_annotations(path)

    assert re.search(message, "\n".join(map(str, [error.value, *error.value.dataset.problems])))


def test_results_have_the_given_ids_and_rounded_values():
    detections = DetectionBatch(
        image_indices=np.array([1, 1]),
        boxes=np.float32([[1.234, 2, 11, 22.5]] * 2),
        class_ids=np.array([3, 4]),
        scores=np.float32([0.12345678] * 2),
    )

    content = encode_coco_results(detections, [7, 9], ["a.jpg", "b.jpg"], category_ids={3: 30})

    assert json.loads(content) == [
        {"image_id": 9, "image": "b.jpg", "category_id": 30, "bbox": [1.23, 2, 9.77, 20.5], "score": 0.123457}
    ]


def test_results_without_detections_are_an_empty_list():
    assert encode_coco_results(DetectionBatch.create_empty(), [], [], {}) == b"[]"

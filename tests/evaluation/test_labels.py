import json

import numpy as np
import pytest

from objdisc.errors import InputError
from objdisc.evaluation.labels import EvaluationLabels
from support.labels import BOX, IMAGE, YOLO_LINE, encode_image, make_json, make_xml, write_files

IMAGES = {"a.jpg": IMAGE, "b.jpg": IMAGE}


def read_labels(directory, files, source="."):
    write_files(directory, files)
    return EvaluationLabels.read(directory / source)


@pytest.mark.parametrize(
    "files",
    [
        {"a.xml": make_xml(), "b.xml": "<annotation></annotation>"},
        {"a.txt": YOLO_LINE, "b.txt": "", "classes.txt": "brick"},
        {
            "labels.json": make_json(
                {"a.jpg": {}}, images=[{"id": 0, "file_name": "a.jpg"}, {"id": 1, "file_name": "b.jpg"}]
            )
        },
    ],
)
def test_image_labeled_as_empty_counts_and_one_without_labels_does_not(tmp_path, files):
    labels = read_labels(tmp_path, IMAGES | {"c.jpg": IMAGE} | files)

    assert (labels.file_names, labels.class_names, labels.category_ids) == (["a.jpg", "b.jpg"], ["brick"], [1])
    assert (labels.objects.image_indices.tolist(), labels.skipped_labels) == ([0], [])
    np.testing.assert_allclose(labels.objects.boxes, [BOX])


@pytest.mark.parametrize(("stored_id", "expected_id"), [(0, 0), (7.0, 7), ("007", "007"), ("a-b", "a-b")])
def test_coco_ids_keep_their_type(tmp_path, stored_id, expected_id):
    content = make_json(
        {"a.jpg": {"image_id": stored_id, "category_id": stored_id}},
        images=[{"id": stored_id, "file_name": "a.jpg"}],
        categories=[{"id": 99, "name": "unused"}, {"id": stored_id, "name": "brick"}],
    )

    labels = read_labels(tmp_path, IMAGES | {"labels.json": content})

    assert json.dumps([labels.image_ids, labels.category_ids]) == json.dumps([[expected_id], [99, expected_id]])


def test_several_coco_files_get_distinct_image_ids(tmp_path):
    files = {"train.json": make_json({"a.jpg": {}}), "val.json": make_json({"b.jpg": {}})}

    assert read_labels(tmp_path, IMAGES | files).image_ids == [1, 2]


def test_crowd_box_gets_the_exif_rotation_of_the_others(tmp_path):
    entry = {"image_id": 0, "category_id": 1, "bbox": [60, 10, 40, 20]}  # fits only the stored image
    content = make_json({"a.jpg": {}}, annotations=[entry, entry | {"iscrowd": 1}])

    objects = read_labels(tmp_path, {"a.jpg": encode_image(orientation=6), "labels.json": content}).objects

    assert objects.is_crowd.tolist() == [False, True]
    assert objects.boxes.tolist() == [[50, 60, 70, 100]] * 2


def test_bad_labels_are_skipped_and_listed(tmp_path):
    entries = {f"{index}.jpg": {} for index in range(6)}
    entries |= {"bad.jpg": {"bbox": [1]}, "outside.jpg": {"bbox": [200, 0, 5, 5]}, "broken.jpg": {}, "missing.jpg": {}}
    images = {name: IMAGE for name in entries if name != "missing.jpg"} | {"broken.jpg": "not an image"}

    labels = read_labels(tmp_path, images | {"labels.json": make_json(entries)})

    assert len(labels.objects) == 6
    assert "bad.jpg" not in labels.file_names  # its objects are unknown, so it is not an empty image
    assert len(labels.skipped_labels) == 4
    for name in ("bad.jpg", "outside.jpg", "broken.jpg", "missing.jpg"):
        assert any(name in str(problem) for problem in labels.skipped_labels)


def test_labels_whose_only_object_is_unreadable_are_refused(tmp_path):
    files = {"a.jpg": "not an image", "a.txt": YOLO_LINE, "b.jpg": IMAGE, "b.txt": "", "classes.txt": "brick"}

    with pytest.raises(InputError, match="has no objects to score against"):
        read_labels(tmp_path, files)

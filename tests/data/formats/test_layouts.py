"""Annotations in the directory layouts that labeling tools export."""

import json
from pathlib import Path

import pytest

from objdisc.data.formats.readers import read_annotations
from objdisc.data.mosaics import plan_mosaics
from objdisc.errors import InputError
from objdisc.storage.files import write_bytes
from support.builders import make_coco, save_image

IMAGE = None  # as the content of a file in a layout
YOLO_LINE = "1 0.5 0.5 0.5 0.4\n"
YOLO_CONFIG = "nc: 2\nnames: [dog, cat]\n"
CLASS_LIST = "dog\ncat\n"
VOC_XML = (
    "<annotation><object><name>cat</name><difficult>1</difficult>"
    "<bndbox><xmin>11</xmin><ymin>10</ymin><xmax>30.0</xmax><ymax>21</ymax></bndbox></object></annotation>"
)
CAT_OBJECTS = [("cat", 0.25, 0.3, 0.75, 0.7)]


def make_coco_json(file_name):
    images = {"x": file_name, "y": "missing, with no box.jpg"}
    return json.dumps(make_coco([("x", "cat", (10, 9, 30, 21))], images=images))


def repeat_in_splits(path_pattern, content):
    return {path_pattern.format(split): content for split in ("train", "valid")}


def read_layout(directory, files, source="."):
    """Write `files`, and return the normalized objects that training gets, by image path."""
    for name, content in files.items():
        if content is IMAGE:
            save_image(directory / name)
        else:
            write_bytes(directory / name, content.encode())
    objects_by_path = {}
    for image in read_annotations(directory / source).images:
        (sample,), _ = plan_mosaics([image], count=1, grid_sizes=[1], seed=0)
        assert not sample.tiles[0].is_flipped
        objects_by_path[str(Path(image.record.path).relative_to(directory))] = [
            (annotation.name, *(round(coordinate, 4) for coordinate in annotation.box))
            for annotation in sample.iterate_annotations()
        ]
    return objects_by_path


ULTRALYTICS = repeat_in_splits("images/{}/a.jpg", IMAGE) | repeat_in_splits("labels/{}/a.txt", YOLO_LINE)
ROBOFLOW_YOLO = (
    repeat_in_splits("{}/images/a.jpg", IMAGE)
    | repeat_in_splits("{}/labels/a.txt", YOLO_LINE)
    | {"data.yaml": YOLO_CONFIG}
)
LAYOUTS = {
    "Ultralytics": ULTRALYTICS | {"pets.yaml": "path: ../elsewhere\nnames:\n  0: dog\n  1: cat"},
    "Roboflow YOLO": ROBOFLOW_YOLO | {"README.roboflow.txt": "Pets, v1"},
    "Roboflow VOC": repeat_in_splits("{}/a.jpg", IMAGE) | repeat_in_splits("{}/a.xml", VOC_XML),
    "Roboflow COCO": (
        repeat_in_splits("{}/a.jpg", IMAGE) | repeat_in_splits("{}/_annotations.coco.json", make_coco_json("a.jpg"))
    ),
    "CVAT YOLO": {"obj.names": CLASS_LIST, "train.txt": "data/d/a.PNG", "d/a.PNG": IMAGE, "d/a.txt": YOLO_LINE},
    "CVAT VOC": (
        repeat_in_splits("JPEGImages/{}/a.jpg", IMAGE)
        | repeat_in_splits("Annotations/{}/a.xml", VOC_XML)
        | {"ImageSets/Main/train.txt": "train/a\nvalid/a\n", "labelmap.txt": "cat:0,0,0::"}
    ),
    "CVAT COCO": {"images/default/a.jpg": IMAGE, "annotations/instances_default.json": make_coco_json("a.jpg")},
    "Label Studio YOLO": {
        "classes.txt": CLASS_LIST,
        "notes.json": "{}",
        "images/a.jpg": IMAGE,
        "labels/a.txt": YOLO_LINE,
    },
    "Label Studio COCO": {"result.json": make_coco_json("../../media/upload/1/a.jpg"), "images/a.jpg": IMAGE},
    "Windows": {"classes.txt": "\ufeffdog\r\ncat\r\n", "a.jpg": IMAGE, "a.txt": "\ufeff1\t.5 .5 .5 .4\r\n\r\n"},
}


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_each_layout_gives_same_objects(tmp_path, layout_name):
    files = LAYOUTS[layout_name]

    assert read_layout(tmp_path, files) == {name: CAT_OBJECTS for name, content in files.items() if content is IMAGE}


def test_yolo_config_path_locates_dataset(tmp_path):
    files = ULTRALYTICS | {"configs/pets.yaml": f"path: ..\n{YOLO_CONFIG}"}

    actual = read_layout(tmp_path, files, "configs/pets.yaml")

    assert actual == {"images/train/a.jpg": CAT_OBJECTS, "images/valid/a.jpg": CAT_OBJECTS}


@pytest.mark.parametrize(
    ("files", "source", "expected_path"),
    [
        (ROBOFLOW_YOLO, "train", "train/images/a.jpg"),
        (ULTRALYTICS | {"data.yaml": YOLO_CONFIG}, "labels/valid", "images/valid/a.jpg"),
    ],
)
def test_split_directory_selects_one_split(tmp_path, files, source, expected_path):
    assert read_layout(tmp_path, files, source) == {expected_path: CAT_OBJECTS}


@pytest.mark.parametrize(
    ("line", "config", "expected_objects"),
    [
        ("1 0.5 0.5 0.5 0.4 0.93", YOLO_CONFIG, CAT_OBJECTS),
        ("1.0 0.25 0.3 0.75 0.3 0.5 0.7", YOLO_CONFIG, CAT_OBJECTS),
        ("1 0.5 0.5 0.5 0.4 0.1 0.1 2 0.9 0.9 2", f"{YOLO_CONFIG}kpt_shape: [2, 3]", CAT_OBJECTS),
        ("0 0.9 0.5 0.4 0.4", "names: [no, 007]", [("no", 0.7, 0.3, 1, 0.7)]),
    ],
    ids=["confidence", "polygon", "keypoints", "clipped"],
)
def test_yolo_reader_parses_line_variants(tmp_path, line, config, expected_objects):
    unannotated_files = {"empty.jpg": IMAGE, "empty.txt": "", "unlabeled.jpg": IMAGE}
    files = {"data.yaml": config, "a.jpg": IMAGE, "a.txt": line} | unannotated_files

    assert read_layout(tmp_path, files) == {"a.jpg": expected_objects}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"labels/a.txt": "\n2 0.5 0.5 0.1 0.1"}, "a.txt: line 2: class 2 has no name"),
        ({"labels/a.txt": "1 20 15 20 12"}, "must be fractions"),
        ({"labels/a.txt": "1 nan 0.5 0.1 0.1"}, "must be fractions"),
        ({"labels/a.txt": "1 0,5 0,5 0,5 0,4"}, "expected numbers"),
        ({"labels/a.txt": "1 0.5 0.5"}, "neither a box nor a polygon"),
        ({"images/a.png": IMAGE}, "could be images/a.jpg or images/a.png"),
        ({"data.yaml": "nc: 2"}, "needs `names`"),
    ],
)
def test_yolo_reader_rejects_malformed_dataset(tmp_path, overrides, message):
    files = {"data.yaml": YOLO_CONFIG, "images/a.jpg": IMAGE, "labels/a.txt": YOLO_LINE} | overrides

    with pytest.raises(InputError, match=message):
        read_layout(tmp_path, files)


def test_label_does_not_match_image_of_another_split(tmp_path):
    files = {"classes.txt": "cat", "images/val/a.jpg": IMAGE, "labels/train/a.txt": "0 0.5 0.5 0.2 0.2"}

    with pytest.raises(InputError, match="its image is missing"):
        read_layout(tmp_path, files)

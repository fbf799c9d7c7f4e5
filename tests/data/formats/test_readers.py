"""The three rules: a data set's declaration decides, nothing is dropped silently, and only most bad labels stop it."""

from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from objdisc.data.formats.readers import read_annotations
from objdisc.storage.files import copy_path
from support.labels import BRICK, IMAGE, YOLO_LINE, check_files, encode_image, make_json, make_xml, write_files

OTHER_LINE = "0 0.8 0.8 0.2 0.2\n"
NAMES = "names: [brick, tile]\n"
CLASSES = {"classes.txt": "brick\n"}
CVAT_MASK = {"iscrowd": 1, "segmentation": {"size": [80, 100], "counts": [810]}, "attributes": {"occluded": False}}


class Case(NamedTuple):
    files: dict
    expected: list  # the file names of the images that are read, each with `BRICK`
    unused: tuple = ()  # exactly the files that have a problem
    source: str = "."


def make_pairs(*image_names):
    """Return images, and their label files where Ultralytics looks for them."""
    label_names = (str(Path(name.replace("images/", "labels/")).with_suffix(".txt")) for name in image_names)
    return dict.fromkeys(image_names, IMAGE) | dict.fromkeys(label_names, YOLO_LINE)


def declare_splits(text):
    return {"data.yaml": f"{text}\n{NAMES}"}


SPLITS = make_pairs("images/train/a.jpg", "images/val/a.jpg", "images/test/a.jpg")
SPLITS_YAML = declare_splits("train: images/train\nval: images/val\ntest: images/test")
TRAIN_AND_VAL = ["images/train/a.jpg", "images/val/a.jpg"]
TEST_FILES = ("images/test/a.jpg", "labels/test/a.txt")
FLAT = make_pairs("images/a.jpg")
FLAT_YAML = declare_splits("train: images\nval: images")

CASES = {
    "YOLO omits test": Case(SPLITS | SPLITS_YAML, TRAIN_AND_VAL, TEST_FILES),
    "YOLO omits test from labels/": Case(
        SPLITS | SPLITS_YAML, [f"../{name}" for name in TRAIN_AND_VAL], TEST_FILES[1:], "labels"
    ),
    "YOLO reads test as val": Case(
        SPLITS | declare_splits("train: [images/train, images/val]\nval: images/test"),
        ["images/test/a.jpg", *TRAIN_AND_VAL],
    ),
    "YOLO omits test inside train": Case(
        SPLITS | declare_splits("train: images\ntest: images/test"), TRAIN_AND_VAL, TEST_FILES
    ),
    "YOLO reads test by name": Case(SPLITS | SPLITS_YAML, ["images/test/a.jpg"], source="images/test"),
    "YOLO declaration in a subdirectory": Case(
        {f"set/{name}": content for name, content in (SPLITS | SPLITS_YAML).items()},
        [f"set/{name}" for name in TRAIN_AND_VAL],
        tuple(f"set/{name}" for name in TEST_FILES),
    ),
    "YOLO path": Case(
        SPLITS | {"configs/a.yaml": f"path: ..\ntrain: images/train\nval: images/val\ntest:\n{NAMES}"},
        TRAIN_AND_VAL,
        TEST_FILES,
        "configs/a.yaml",
    ),
    "YOLO paths of another machine": Case(
        SPLITS | declare_splits("path: /missing/set\ntrain: /missing/set/images/train\nval: D:\\set\\images\\val"),
        TRAIN_AND_VAL,
        TEST_FILES,
    ),
    "YOLO from Roboflow without valid/": Case(
        make_pairs("train/images/a.jpg", "images/a.jpg")
        | declare_splits("train: ../train/images\nval: ../valid/images")
        | {"README.roboflow.txt": "Bricks"},
        ["train/images/a.jpg"],
        ("data.yaml", "images/a.jpg", "labels/a.txt"),
    ),
    "YOLO lists from CVAT": Case(
        make_pairs(*TRAIN_AND_VAL, "images/train/unlisted.jpg")
        | declare_splits("path: .\nTrain: Train.txt\nValidation: Validation.txt")
        | {"Train.txt": "data/images/train/a.jpg\r\n\r\n", "Validation.txt": "./images/val/a.jpg\n./missing.jpg"},
        TRAIN_AND_VAL,
        ("Validation.txt", "images/train/unlisted.jpg", "labels/train/unlisted.txt"),
    ),
    "Darknet": Case(
        make_pairs("obj/a.jpg", "obj/b.jpg")
        | {"obj.names": "brick", "train.txt": "data/obj/a.jpg"}
        | {"obj.data": "classes = 1\r\ntrain = data/train.txt\r\nnames = data/obj.names\r\nbackup = backup/"},
        ["obj/a.jpg"],
        ("obj/b.jpg", "obj/b.txt"),
    ),
    "YOLO labels beside declared images": Case(
        {"images/a.jpg": IMAGE, "images/a.txt": YOLO_LINE} | FLAT_YAML, ["images/a.jpg"]
    ),
    "YOLO linked directory": Case(
        {"pool/a.jpg": IMAGE, "images/train": Path("../pool"), "labels/train/a.txt": YOLO_LINE}
        | declare_splits("train: images/train"),
        ["images/train/a.jpg"],
    ),
    "YOLO predictions": Case(
        FLAT | CLASSES | make_pairs("runs/detect/predict/new.jpg"),
        ["images/a.jpg"],
        ("runs/detect/predict/new.jpg", "runs/detect/predict/new.txt"),
    ),
    "YOLO backup": Case(
        FLAT | CLASSES | {"images/b.jpg": IMAGE, "labels_old/a.txt": OTHER_LINE, "labels_old/b.txt": OTHER_LINE},
        ["images/a.jpg"],
        ("images/b.jpg", "labels_old/a.txt", "labels_old/b.txt"),
    ),
    "YOLO directories with other names": Case(
        {"img/a.jpg": IMAGE, "txt/a.txt": YOLO_LINE, "txt/classes.txt": "brick"}, ["img/a.jpg"]
    ),
    "YOLO label without image": Case(
        FLAT | FLAT_YAML | {"labels/deleted.txt": YOLO_LINE}, ["images/a.jpg"], ("labels/deleted.txt",)
    ),
    "YOLO images without boxes": Case(
        FLAT | FLAT_YAML | {"images/b.jpg": IMAGE, "images/c.jpg": IMAGE, "labels/c.txt": ""},
        ["images/a.jpg"],
        ("images/b.jpg", "images/c.jpg"),
    ),
    "YOLO many bad lines in one file": Case(
        make_pairs("a.jpg", "b.jpg") | CLASSES | {"b.txt": "0 30 20 40 20\n" * 9}, ["a.jpg"], ("b.jpg", "b.txt")
    ),
    "YOLO file that is not UTF-8": Case(
        make_pairs("a.jpg", "b.jpg") | CLASSES | {"b.txt": YOLO_LINE.encode("utf-16")}, ["a.jpg"], ("b.jpg", "b.txt")
    ),
    "YOLO second YAML file": Case(
        FLAT | {"data.YAML": NAMES, "coco.yaml": "train: missing\nnames: [person]", "compose.yaml": "a: ["},
        ["images/a.jpg"],
        ("coco.yaml",),
    ),
    "YOLO unrelated ancestor": Case(
        {"data.yaml": "names: [unrelated]", "x/set/names.txt": "brick"} | make_pairs("x/set/images/a.jpg"),
        ["images/a.jpg"],
        source="x/set",
    ),
    "YOLO names by directory": Case(
        make_pairs("train/a.jpg", "val/a.jpg")
        | {"train/classes.txt": "brick\ntile", "val/classes.txt": "tile\nbrick", "val/a.txt": f"1{YOLO_LINE[1:]}"},
        ["train/a.jpg", "val/a.jpg"],
    ),
    "YOLO letter case and Unicode form": Case(
        CLASSES | {"IMG_1.JPG": IMAGE, "img_1.txt": YOLO_LINE, "e\u0301.jpg": IMAGE, "\u00e9.TXT": YOLO_LINE},
        ["IMG_1.JPG", "e\u0301.jpg"],
    ),
    "YOLO original beside its conversion": Case(
        make_pairs("a.jpg") | CLASSES | {"a.heic": IMAGE}, ["a.jpg"], ("a.heic",)
    ),
    "YOLO keypoints without kpt_shape": Case(
        make_pairs("a.jpg", "b.jpg")
        | CLASSES
        | {"a.txt": f"{YOLO_LINE[:-1]} 0.2 0.2 2 0.4 0.3 2", "b.txt": f"{YOLO_LINE[:-1]} 0.2 0.2 1 0 0 0"},
        ["a.jpg", "b.jpg"],
    ),
    "VOC swapped corners": Case({"a.jpg": IMAGE, "a.xml": make_xml((50, 30, 11, 11))}, ["a.jpg"], ("a.xml",)),
    "VOC rotated box": Case(
        {
            "a.jpg": IMAGE,
            "a.xml": make_xml(
                (21, 1, 40, 40),
                object_xml="<attributes><attribute><name>rotation</name><value>270</value></attribute></attributes>",
            ),
        },
        ["a.jpg"],
    ),
    "VOC bad and foreign files": Case(
        {"a.jpg": IMAGE, "a.xml": make_xml(), "b.jpg": IMAGE, "b.xml": "<annotation>", "pom.xml": "<project/>"},
        ["a.jpg"],
        ("b.jpg", "b.xml", "pom.xml"),
    ),
    "VOC backup and copy": Case(
        {"JPEGImages/a.jpg": IMAGE, "Annotations/a.xml": make_xml(), "Annotations_old/a.xml": make_xml(name="tile")}
        | {"Annotations/a - Copy.xml": make_xml(name="tile", header="<filename>a.jpg</filename>")},
        ["JPEGImages/a.jpg"],
        ("Annotations/a - Copy.xml", "Annotations_old/a.xml"),
    ),
    "VOC filename": Case(
        {"a.jpg": IMAGE, "a.png": IMAGE, "a.xml": make_xml(header="<filename>C:\\set\\a.png</filename>")},
        ["a.png"],
        ("a.jpg",),
    ),
    "VOC split list": Case(
        {f"JPEGImages/{stem}.jpg": IMAGE for stem in "ab"}
        | {f"Annotations/{stem}.xml": make_xml() for stem in "ab"}
        | {"ImageSets/Main/train.txt": "a.jpg\ndeleted\n"},
        ["JPEGImages/a.jpg"],
        ("Annotations/b.xml", "ImageSets/Main/train.txt", "JPEGImages/b.jpg"),
    ),
    "VOC repeated names": Case(
        {f"xml/{index}/1.xml": make_xml() for index in (1, 2, 3)}
        | {f"frames/{index}/1.jpg": IMAGE for index in (1, 2)},
        ["frames/1/1.jpg", "frames/2/1.jpg"],
        ("xml/3/1.xml",),
    ),
    "COCO rotated box and mask from CVAT": Case(
        {"images/default/a.jpg": IMAGE, "images/default/b.avif": encode_image(image_format="AVIF")}
        | {
            "annotations/instances_default.json": make_json(
                {"a.jpg": {"bbox": [20, 0, 20, 40], "attributes": {"rotation": 90.0}}, "b.avif": CVAT_MASK}
            )
        },
        ["images/default/a.jpg", "images/default/b.avif"],
    ),
    "COCO crowd": Case(
        {"a.jpg": IMAGE, "b.jpg": IMAGE}
        | {"c.json": make_json({"a.jpg": {"iscrowd": None}, "b.jpg": CVAT_MASK | {"attributes": None}})},
        ["a.jpg"],
        ("b.jpg", "c.json"),
    ),
    "COCO subsets with the same names": Case(
        {"images/Train/1.jpg": IMAGE, "images/Validation/1.jpg": IMAGE, "images/Train/2.jpg": IMAGE}
        | {"annotations/instances_Train.json": make_json({"1.jpg": {}})}
        | {"annotations/instances_Validation.json": make_json({"1.jpg": {}, "2.jpg": {}})},
        ["images/Train/1.jpg", "images/Validation/1.jpg"],
        ("annotations/instances_Validation.json", "images/Train/2.jpg"),
    ),
    "COCO image of another directory": Case(
        {"left/1.jpg": IMAGE, "right/2.jpg": IMAGE, "c.json": make_json({"left/1.jpg": {}, "left/2.jpg": {}})},
        ["left/1.jpg"],
        ("c.json", "right/2.jpg"),
    ),
    "COCO splits beside other JSON": Case(
        {"a.jpg": IMAGE, "b.jpg": IMAGE, "notes.json": "{}"}
        | {"train.json": make_json({"a.jpg": {}}), "val.json": make_json({"B.JPG": {"image_id": 0.0}})},
        ["a.jpg", "b.jpg"],
    ),
    "COCO negative size and bad entry": Case(
        {"a.jpg": IMAGE, "b.jpg": IMAGE}
        | {"c.json": make_json({"a.jpg": {"bbox": [50, 30, -40, -20]}, "b.jpg": {"bbox": []}})},
        ["a.jpg"],
        ("b.jpg", "c.json"),
    ),
    "same labels in two formats": Case(make_pairs("a.jpg") | CLASSES | {"a.xml": make_xml()}, ["a.jpg"], (".",)),
    "declaration beside older formats": Case(
        FLAT | FLAT_YAML | {"old/a.xml": make_xml(name="tile"), "old.json": make_json({"a.jpg": {}})},
        ["images/a.jpg"],
        ("old.json", "old/a.xml"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_reader_uses_expected_images_and_lists_the_other_files(tmp_path, name):
    case = CASES[name]

    result, objects = check_files(tmp_path, case.files, case.source)

    assert result.errors == []
    assert list(objects.items()) == [(file_name, BRICK) for file_name in case.expected]
    assert {str(Path(problem.path).relative_to(tmp_path)) for problem in result.problems} == set(case.unused)


@pytest.mark.parametrize(
    ("files", "source", "expected_texts"),
    [
        (make_pairs("b.jpg") | CLASSES | {"a.jpg": IMAGE, "a.xml": make_xml()}, ".", ["formats", "VOC", "YOLO"]),
        (FLAT | FLAT_YAML | {"images/b.jpg": IMAGE, "labels/b.xml": make_xml()}, ".", ["formats", "b.jpg"]),
        (
            make_pairs("a.jpg")
            | CLASSES
            | {"a.xml": make_xml((31, 11, 70, 30), header="<size><width>100</width><height>80</height></size>")},
            ".",
            ["formats"],
        ),
        (FLAT | CLASSES | {"labels/classes.txt": "tile"}, "classes.txt", ["labels/classes.txt", "'tile'", "'brick'"]),
        (
            SPLITS | {"a.yaml": f"train: images/train\n{NAMES}", "b.yaml": f"train: images/val\n{NAMES}"},
            ".",
            ["a.yaml", "b.yaml"],
        ),
        (
            make_pairs("train/a.jpg", "x/train/a.jpg") | {"x/data.yaml": f"train: ../train\n{NAMES}"},
            "x",
            ["could mean", "x/train"],
        ),
        (make_pairs("x/set/images/a.jpg") | {"x/data.yaml": "names: [unrelated]"}, "x/set", ["no class names"]),
        (FLAT | declare_splits("train: missing"), ".", ["`train` names 'missing'"]),
        ({"images/a.jpg": IMAGE, "txt/a.txt": YOLO_LINE} | FLAT_YAML, ".", ["no label file labels/a.txt"]),
        (
            {"a.jpg": IMAGE, "a.txt": f"{YOLO_LINE[:-1]} 0.2 0.2 1 0.4 0.3 1"} | CLASSES,
            ".",
            ["a.txt", "polygon", "kpt_shape"],
        ),
        (
            {"img/a.jpg": IMAGE, "new/a.xml": make_xml(), "old/a.xml": make_xml(name="tile")},
            ".",
            ["new/a.xml", "old/a.xml"],
        ),
        (
            {"a.jpg": IMAGE, "first.json": make_json({"a.jpg": {}}), "second.json": make_json({"a.jpg": {}})},
            ".",
            ["first.json", "second.json"],
        ),
        (
            {
                "a.jpg": IMAGE,
                "train.json": make_json({"a.jpg": {}}),
                "train_old.json": make_json({"a.jpg": {"bbox": [1, 2, 3, 4]}}),
            },
            ".",
            ["train.json", "train_old.json"],
        ),
    ],
)
def test_reader_stops_and_names_the_cause(tmp_path, files, source, expected_texts):
    result, _ = check_files(tmp_path, files, source)

    (error,) = result.errors
    assert [text for text in expected_texts if text not in error] == []


def test_declared_splits_are_read_from_object_storage(bucket, tmp_path):
    write_files(
        tmp_path, SPLITS | declare_splits("train: ../images/train\nval: val.txt") | {"val.txt": "./images/val/a.jpg"}
    )
    copy_path(tmp_path, bucket / "set")

    assert [image.file_name for image in read_annotations(bucket / "set").images] == TRAIN_AND_VAL


def write_in_format(directory, format_name, states_by_name):
    """Write one image and one label for each name. A state of "bad" spoils the label, and "orphan" omits the image."""
    files = {f"images/{name}.jpg": IMAGE for name, state in states_by_name.items() if state != "orphan"}
    states = {name: state for name, state in states_by_name.items() if state != "unlabeled"}
    if format_name == "YOLO":
        files |= FLAT_YAML | {"images/.keep": ""}
        files |= {f"labels/{name}.txt": "0 x" if state == "bad" else YOLO_LINE for name, state in states.items()}
    elif format_name == "VOC":
        files |= {
            f"annotations/{name}.xml": make_xml(name="" if state == "bad" else "brick")
            for name, state in states.items()
        }
    else:
        entries = {f"images/{name}.jpg": {"bbox": None} if state == "bad" else {} for name, state in states.items()}
        files["labels.json"] = make_json(entries)
    return check_files(directory, files)


@settings(max_examples=25)
@given(
    format_name=st.sampled_from(["VOC", "YOLO", "COCO"]),
    states_by_name=st.dictionaries(
        st.sampled_from([f"{directory}/{stem}" for directory in ("x", "x/y", "z") for stem in ("1", "a b", "é.v2")]),
        st.sampled_from(["good", "good", "good", "bad", "orphan", "unlabeled"]),
        min_size=1,
    ),
)
def test_each_image_is_read_or_listed_and_only_a_bad_majority_stops(tmp_path_factory, format_name, states_by_name):
    states = list(states_by_name.values())
    good_names = [name for name, state in states_by_name.items() if state == "good"]

    result, objects = write_in_format(tmp_path_factory.mktemp("labels"), format_name, states_by_name)

    assert objects == {f"images/{name}.jpg": BRICK for name in good_names}
    assert bool(result.errors) == (not good_names or states.count("bad") + states.count("orphan") > len(good_names))
    problems = "\n".join(map(str, result.problems))
    if good_names:
        assert all(f"/{name}." in problems for name in states_by_name if name not in good_names)

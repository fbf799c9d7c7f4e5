"""What `predict` and `find` refuse to write, before they load a model."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from objdisc import Detections
from objdisc.data.class_names import OutputClasses
from objdisc.data.sources import scan_images
from objdisc.inference.writers import PredictionWriter
from objdisc.storage.files import list_files
from objdisc.structures.detections import ThresholdedDetections
from objdisc.workflows.prediction_outputs import validate_prediction_outputs
from support.builders import save_image
from support.cli import invoke_cli

CSV_HEADER = "image_id,x1,y1,x2,y2,cluster_id,conf_score"
USER_FILES = {
    "truth.json": '{"images": [], "annotations": []}',
    "other-results.json": '[{"image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1], "score": 1}]',
    "annotated.csv": f"{CSV_HEADER},notes\n",
    "earlier.csv": f"{CSV_HEADER}\n",
    "photos/empty.jpg": "",
    "settings.yaml": "",
    "baked/vocabulary.json": "{}",
    "run/run.json": "{}",
    "run/detection.csv": f"{CSV_HEADER}\n",
    "run/detector/detector.json": "{}",
    "run/stages/reduce-0/detection.csv": f"{CSV_HEADER}\n",
}
DETECTIONS = ThresholdedDetections(
    image_indices=np.array([0]),
    boxes=np.float32([[1, 2, 9, 9]]),
    class_ids=np.array([0]),
    scores=np.float32([0.5]),
    is_confident=np.array([True]),
)
CLUSTER_NAMES = {0: "cat"}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory with a user's files, in a process that cannot import a model."""
    monkeypatch.chdir(tmp_path)
    for module_name in ("objdisc.workflows.predict", "objdisc.search.finder"):
        monkeypatch.setitem(sys.modules, module_name, None)
    save_image(tmp_path / "photos/a.jpg", comment=b"secret", xmp=b"secret")
    shutil.copy("photos/a.jpg", "unrelated.jpg")
    for name, content in USER_FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)
    for name, target in {"photo-link": "photos/a.jpg", "new-link": "new", "run-link": "run/detection.csv"}.items():
        Path(name).symlink_to(target)
    return tmp_path


def read_files(directory):
    return {name: path.read_bytes() for name, path in list_files(directory).items()}


def assert_refused(project, command, message):
    expected_files = read_files(project)

    result = invoke_cli(*command.split(), expect_success=False)

    assert message in result.stderr
    assert read_files(project) == expected_files


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--out photos/a.jpg", "is an input"),
        ("--out photos/empty.jpg", "is an input"),
        ("--coco photo-link", "is an input"),
        ("--out unrelated.jpg", "not an earlier output"),
        ("--out annotated.csv", "not an earlier output"),
        ("--coco truth.json", "not an earlier output"),
        ("--coco other-results.json", "not an earlier output"),
        ("--coco earlier.csv", "not an earlier output"),
        ("--out run/detection.csv", "belongs to the run"),
        ("--out run/discovery.csv", "belongs to the run"),
        ("--out run-link", "belongs to the run"),
        ("--out run/stages/reduce-0/detection.csv", "belongs to the run"),
        ("--coco run/detector/detector.json", "belongs to the run"),
        ("--out new --coco photos/../new", "give each output its own path"),
        ("--out new --coco new-link", "give each output its own path"),
        ("--out new/a.jpg --draw new-link", "give each output its own path"),
        ("--out new --draw new/drawn", "give each output its own path"),
        ("--out photos", "is a directory"),
        ("--draw photos", "is in use"),
        ("--yolo photos", "is in use"),
        ("--yolo new --draw new", "give each output its own path"),
        ("--yolo run/detector/labels", "belongs to the run"),
        ("--out new --classes cat", "--classes needs --coco or --yolo"),
    ],
)
def test_predict_refuses_output(project, options, message):
    assert_refused(project, f"predict run photos {options}", message)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict baked photos --coco baked/vocabulary.json", "not an earlier output"),
        ("find photos --text cat --out photos/a.jpg", "is an input"),
        ("find photos --text cat --config settings.yaml --out settings.yaml", "is an input"),
        ("find photos --vocabulary earlier.csv --out earlier.csv", "is an input"),
        ("find photos --example unrelated.jpg --out unrelated.jpg", "not an earlier output"),
        ("find photos --cluster run:0 --out run/detection.csv", "belongs to the run"),
        ("find photos --text cat --index new --draw new", "give each output its own path"),
        ("bake --text cat --out photos", "is in use"),
        ("bake --text cat --out truth.json/baked", "is not a directory"),
    ],
)
def test_vocabulary_command_refuses_output(project, command, message):
    assert_refused(project, command, message)


@pytest.mark.parametrize("detections", [DETECTIONS, DETECTIONS[:0]])
def test_earlier_outputs_are_replaceable(project, detections):
    listing = scan_images(project / "photos")
    writer = PredictionWriter(project / "run/new.csv", project / "photos/new.json")
    writer.write_detections(detections, listing, {}, CLUSTER_NAMES, OutputClasses.from_clusters(CLUSTER_NAMES))

    validate_prediction_outputs(writer, listing.images)
    validate_prediction_outputs(PredictionWriter(project / "earlier.csv"), listing.images)  # it has no `name`


@pytest.mark.parametrize(("file_name", "expected_id"), [("9.jpg", 9), ("b.jpg", 1)])
def test_coco_results_have_integer_image_ids_and_category_ids_from_1(project, file_name, expected_id):
    listing = scan_images(save_image(project / file_name))
    classes = OutputClasses.from_clusters(CLUSTER_NAMES)

    PredictionWriter(coco_path=project / "new.json").write_detections(DETECTIONS, listing, {}, CLUSTER_NAMES, classes)

    (result,) = json.loads((project / "new.json").read_text())
    assert (result["image_id"], result["category_id"]) == (expected_id, 1)


def test_drawn_image_has_no_metadata(project):
    with Image.open("photos/a.jpg") as image:
        PredictionWriter(image_directory=project / "drawn").write_image(
            image, Detections.from_batch(DETECTIONS, str), "a"
        )

    assert b"secret" not in (project / "drawn/a.jpg").read_bytes()

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
from PIL import ExifTags, Image

from objdisc import Detector, InputError
from objdisc.data.formats.readers import read_annotations
from objdisc.data.formats.submission import DETECTION_COLUMNS, read_submission_csv
from objdisc.data.images import load_image
from objdisc.data.synthetic import write_synthetic_dataset
from objdisc.inference.metadata import DETECTOR_FORMAT, DetectorMetadata
from objdisc.models.image_batch import BatchItem, ImageBatch
from objdisc.models.proposal_generators.build import get_fine_tuned_weights
from objdisc.structures.boxes import compute_iou
from support.detectors import (
    TINY_EMBEDDING_DIM,
    load_float32_detector,
    make_random_weights,
    update_metadata,
    write_detector,
)
from support.devices import requires_gpu
from support.golden import extract_golden, read_golden_keys

GOLDEN_RUNS = [("first-run", 1), ("run-1", 2), ("run-2", 3)]  # with the format of each one's detector


@pytest.fixture(scope="module")
def annotated_image(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    write_synthetic_dataset(directory, labeled_count=1, discovery_count=0, heldout_count=0)
    return read_annotations(directory / "labeled").images[0]


@pytest.fixture(scope="module")
def image_path(annotated_image):
    return annotated_image.record.path


@pytest.fixture(scope="module")
def pretrained_directory(tmp_path_factory):
    """A detector that classifies by aspect ratio alone: a wide box is "bus", and a tall one has no name."""
    projection = {"mean": np.zeros(384), "matrix": np.zeros((384, 1)), "mean_log_sides": [0, 0], "side_weights": [1, 1]}
    heads = {
        "known_classes": [5, -1],
        "centroids": [[0, 1, 0], [0, 0, 1]],
        "weights": [[0, 1, -1], [0, -1, 1]],
        "known_weights": [0, 0],
        "biases": [9, 9],
        "regressors": np.zeros((2, 257, 4)),
    }
    directory = tmp_path_factory.mktemp("pretrained")
    return write_detector(directory, {"trunk": {"grid": 20}}, projection, heads, cluster_names=["bus", None])


@pytest.fixture(scope="module")
def pretrained_detector(pretrained_directory):
    return load_float32_detector(pretrained_directory)


@pytest.fixture(scope="module")
def tiny_directory(tiny_backbone, tmp_path_factory):
    """A detector with random weights, whose thresholds are 0."""
    setting_values = {"trunk": tiny_backbone, "detect": {"regions_per_image": 20, "min_score": 0}}
    weights = make_random_weights(TINY_EMBEDDING_DIM, cluster_count=6)
    thresholds = dict.fromkeys(range(6), 0)
    return write_detector(tmp_path_factory.mktemp("tiny"), setting_values, *weights, thresholds=thresholds)


@pytest.fixture(scope="module")
def tiny_detector(tiny_directory):
    return load_float32_detector(tiny_directory)


@pytest.fixture
def tiny_copy(tiny_directory, tmp_path):
    return shutil.copytree(tiny_directory, tmp_path / "detector")


@pytest.mark.parametrize(("name", "detector_format"), GOLDEN_RUNS)
def test_stored_detector_reproduces_the_detections_of_its_run(golden_images, tmp_path, name, detector_format):
    run_path = extract_golden(name, tmp_path)
    assert json.loads((run_path / "detector/detector.json").read_text())["format"] == detector_format
    table = read_submission_csv(run_path / "detection.csv", DETECTION_COLUMNS)
    detector = load_float32_detector(run_path / "detector")

    for path in sorted(golden_images.glob("heldout/*.jpg")):
        expected = table[table.image_ids == path.stem]
        detections = detector.predict(ImageBatch([BatchItem(0, load_image(path))]))
        actual = detector.classifier.filter_by_threshold(detections, threshold=0)

        assert actual.class_ids.tolist() == expected.cluster_ids.tolist() != []
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.05)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=5e-4)


def test_metadata_of_format_1_gets_defaults_and_round_trips_in_the_current_format(tmp_path):
    directory = extract_golden("first-run", tmp_path) / "detector"

    metadata = DetectorMetadata.read(directory)
    metadata.write(directory)

    assert metadata.thresholds == dict.fromkeys(range(8), 0.5)
    assert json.loads((directory / "detector.json").read_text())["format"] == DETECTOR_FORMAT
    assert DetectorMetadata.read(directory) == metadata


def test_metadata_of_format_3_with_a_crop_size_selects_the_crop_embedder(golden_run):
    update_metadata(golden_run / "detector", crop_size=96)

    assert DetectorMetadata.read(golden_run / "detector").embedder.type == "crop"


def test_detector_finds_and_names_objects(pretrained_detector, annotated_image, image_path):
    gt_boxes = np.array([annotation.box for annotation in annotated_image.annotations])

    detections = pretrained_detector(image_path)

    assert (compute_iou(detections.boxes, gt_boxes).max(axis=0) > 0.5).sum() >= 2
    assert detections.scores.min() >= 0.5
    assert detections.names == ["bus" if x2 - x1 > y2 - y1 else "cluster-1" for x1, y1, x2, y2 in detections.boxes]
    assert detections.scores.tolist() == sorted(detections.scores, reverse=True)
    assert len(pretrained_detector(image_path, threshold=0)) > len(detections)


@requires_gpu
def test_gpu_detections_are_close_to_cpu_detections(pretrained_directory, pretrained_detector, image_path):
    expected = pretrained_detector(image_path, threshold=0)

    actual = Detector.load(pretrained_directory, "cuda")(image_path, threshold=0)

    ious = compute_iou(expected.boxes[:3], actual.boxes)
    assert ious.max(axis=1).min() > 0.9
    assert actual.scores[ious.argmax(axis=1)] == pytest.approx(expected.scores[:3], abs=0.05)


def test_fine_tuned_weights_have_the_stored_keys(pretrained_detector):
    weights = get_fine_tuned_weights(pretrained_detector.extractor.shared.generator)

    assert list(weights) == read_golden_keys()["full_cluster_tensors"]


def test_full_cluster_takes_its_boxes_from_its_own_generator(tiny_detector, tiny_copy, image_path):
    batch = ImageBatch([BatchItem(0, load_image(image_path))])
    shared = tiny_detector.predict(batch)
    cluster_id = int(shared.class_ids[0])
    weights = get_fine_tuned_weights(tiny_detector.extractor.shared.generator)
    safetensors.torch.save_file(weights, tiny_copy / f"full-{cluster_id}.safetensors")

    actual = load_float32_detector(tiny_copy, full_clusters=[cluster_id]).predict(batch)

    # The two generators have equal weights, so the only difference is that the cluster's box regressor is not applied.
    is_full_cluster = shared.class_ids == cluster_id
    assert (actual.class_ids.tolist(), actual.scores.tolist()) == (shared.class_ids.tolist(), shared.scores.tolist())
    np.testing.assert_array_equal((actual.boxes != shared.boxes).any(axis=1), is_full_cluster)
    proposed_boxes = tiny_detector.extractor.predict(batch).boxes
    assert compute_iou(actual.boxes[is_full_cluster], proposed_boxes).max(axis=1) == pytest.approx(1)


def test_path_image_and_array_give_equal_detections(tiny_detector, annotated_image, image_path):
    expected = tiny_detector(image_path)
    image = annotated_image.record.read()
    rotated_image = image.transpose(Image.Transpose.ROTATE_90)
    rotated_image.getexif()[ExifTags.Base.Orientation] = 6

    assert len(expected)
    for image_input in (image, rotated_image, np.asarray(image), np.asarray(image.convert("RGBA"))):
        np.testing.assert_equal(vars(tiny_detector(image_input)), vars(expected))


@pytest.mark.parametrize("size", [(320, 240), (1, 1), (3000, 2), (2, 3000)])
@pytest.mark.parametrize("color", ["black", "white", "skyblue"])
def test_uniform_image_has_no_detections(tiny_detector, size, color):
    detections = tiny_detector(Image.new("RGB", size, color))

    assert (detections.boxes.shape, detections.names) == ((0, 4), [])


@pytest.mark.parametrize("array", [np.zeros((9, 9, 3)), np.zeros((3, 9, 9), np.uint8), np.zeros((0, 9, 3), np.uint8)])
def test_array_of_the_wrong_type_or_shape_is_refused(tiny_detector, array):
    with pytest.raises(InputError, match="must be uint8"):
        tiny_detector(array)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 99}, "upgrade objdisc"),
        ({"trunk_sha256": "0"}, "checksum mismatch"),
        ({"grid": None}, "is damaged"),
        ({"grid": 1}, "is damaged"),
        ({"thresholds": {6: 0.5}}, "there is no cluster 6"),
        ({"embedder": {"type": "unknown"}}, "is damaged"),
    ],
)
def test_detector_with_invalid_metadata_is_refused(tiny_copy, changes, message):
    update_metadata(tiny_copy, **changes)

    with pytest.raises(InputError, match=message):
        Detector.load(tiny_copy)


@pytest.mark.parametrize(
    "file_name", ["detector.json", "base.safetensors", "heads.safetensors", "projection.safetensors"]
)
def test_detector_with_a_truncated_file_is_refused(tiny_copy, file_name):
    os.truncate(tiny_copy / file_name, 100)

    with pytest.raises(InputError, match="is damaged"):
        Detector.load(tiny_copy)


def test_directory_without_a_detector_is_refused(tmp_path):
    with pytest.raises(InputError, match="neither a finished run nor a detector directory"):
        Detector.load(tmp_path)


@pytest.mark.slow
def test_detector_does_not_import_ray(tiny_directory, image_path):
    script = "import sys, objdisc; assert objdisc.Detector.load(sys.argv[1])(sys.argv[2]); print('ray' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", script, tiny_directory, image_path], text=True) == "False\n"


@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_list_of_images_gives_the_detections_of_each(tiny_detector, image_path, batch_size, monkeypatch):
    image = load_image(image_path).image
    images = [image_path, image.resize((200, 300)), Image.new("RGB", (64, 64)), np.asarray(image)[:150]]
    monkeypatch.setattr(tiny_detector, "input_spec", replace(tiny_detector.input_spec, batch_size=batch_size))

    all_detections = tiny_detector(images)

    assert [bool(len(detections)) for detections in all_detections] == [True, True, False, True]
    for actual, expected in zip(all_detections, map(tiny_detector, images), strict=True):
        assert actual.names == expected.names
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.05)
    assert tiny_detector([]) == []

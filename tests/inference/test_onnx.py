"""The exported ONNX model, as onnxruntime runs it, against the torch detector."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy
from PIL import Image

from objdisc import Detections, Detector, InputError
from objdisc.config import DINO_RESNET
from objdisc.inference.onnx import verification
from objdisc.run_store.completed_run import CompletedRun
from objdisc.workflows import export
from objdisc.workflows.export import export_run
from support.detectors import (
    TINY_EMBEDDING_DIM,
    load_float32_detector,
    make_random_weights,
    update_metadata,
    write_detector,
)
from support.golden import extract_golden

# Of the golden run's nine heads, 5 is merged into 4, 2 is rejected, and 3 is left out of the export.
THRESHOLDS = {0: 0.5, 1: 0.3, 4: 0.2, 6: 0.6, 7: 0.25, 8: 0.5}
GRID_SIZE = 10
TOLERANCE = 0.001  # for scores, and for box coordinates as fractions of the image's sides


@dataclass(frozen=True)
class ExportedDetector:
    path: Path
    session: onnxruntime.InferenceSession
    torch_detector: Detector

    def run_session(self, image, threshold=None):
        optional_inputs = {} if threshold is None else {"threshold": np.array(threshold, np.float32)}
        boxes, scores, cluster_ids = self.session.run(None, {"image": np.asarray(image), **optional_inputs})
        assert boxes.shape == (len(cluster_ids), 4)
        assert scores.tolist() == sorted(scores, reverse=True)
        assert set(cluster_ids) <= THRESHOLDS.keys()
        return Detections(boxes, scores, list(map(str, cluster_ids)), cluster_ids)

    def assert_matches_torch(self, images, threshold=None, tolerance=TOLERANCE):
        """Compare the detections in all `images`, and return the number in each. One near tie may differ in total."""
        detection_counts = []
        mismatch_count = 0
        for image in images:
            expected = self.torch_detector(image, threshold)
            actual = self.run_session(image, threshold)
            box_errors = abs(expected.boxes[:, None] - actual.boxes) / (image.size * 2)
            is_match = (box_errors <= tolerance).all(axis=2)
            is_match &= abs(expected.scores[:, None] - actual.scores) <= tolerance
            is_match &= expected.clusters[:, None] == actual.clusters
            mismatch_count += max((~is_match.any(axis=0)).sum(), (~is_match.any(axis=1)).sum())
            detection_counts.append(len(actual))
        assert mismatch_count <= 1, f"{mismatch_count} of {sum(detection_counts)} detections differ"
        return detection_counts


def export_detector(run_path):
    export_run(CompletedRun.load(run_path), run_path / "export", ["onnx"], list(THRESHOLDS))
    path = run_path / "export/detector.onnx"
    torch_detector = load_float32_detector(run_path / "detector", thresholds=THRESHOLDS)
    return ExportedDetector(path, onnxruntime.InferenceSession(path), torch_detector)


@pytest.fixture(scope="module", autouse=True)
def verify_on_one_image():
    """The tests compare more images themselves."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "ONNX_VERIFICATION_IMAGE_COUNT", 1)
        yield


@pytest.fixture(scope="module")
def image(golden_images):
    with Image.open(golden_images / "heldout/0.jpg") as file:
        return file.resize((331, 241))


@pytest.fixture(scope="module")
def run_path(golden_images, tmp_path_factory):
    """The golden run, with a smaller grid, more regions, a threshold per cluster and a known class for each head."""
    run_path = extract_golden("run-2", tmp_path_factory.mktemp("run"))
    update_metadata(run_path / "detector", grid=GRID_SIZE, regions_per_image=30, thresholds=THRESHOLDS | {3: 0})
    heads_path = run_path / "detector/heads.safetensors"
    known_classes = np.array([0, 2, 4, 6, 8, 10, 14, 15, 19])
    safetensors.numpy.save_file(safetensors.numpy.load_file(heads_path) | {"known_classes": known_classes}, heads_path)
    return run_path


@pytest.fixture(scope="module")
def exported(run_path):
    return export_detector(run_path)


def test_onnx_matches_torch_at_any_image_size(exported, image):
    images = [image.resize(size) for size in [(241, 331), (500, 500), (1203, 417), (31, 20), (900, 60)]]

    assert all(exported.assert_matches_torch(images, threshold=0.05))


def test_onnx_is_close_to_torch_where_resizing_rounds_differently(exported, image):
    """At this scale, many resized values are rounding ties, and Pillow rounds some of them the other way."""
    assert all(exported.assert_matches_torch([image.resize((320, 240))], threshold=0.05, tolerance=0.01))


def test_onnx_applies_each_clusters_threshold_by_default(exported, image):
    candidates = exported.run_session(image, threshold=0)
    keep_mask = candidates.scores >= [THRESHOLDS[cluster_id] for cluster_id in candidates.clusters]

    (detection_count,) = exported.assert_matches_torch([image])

    assert 0 < detection_count < len(candidates)
    np.testing.assert_array_equal(exported.run_session(image).boxes, candidates.boxes[keep_mask])


def test_onnx_reports_merged_heads_and_omits_unreported_clusters(exported, run_path, image):
    all_heads = load_float32_detector(run_path / "detector", merged={}, thresholds=dict.fromkeys(range(9), 0))
    head_indices = all_heads(image).clusters.tolist()
    assert {2, 5} <= set(head_indices)

    cluster_ids = exported.run_session(image, threshold=0).clusters.tolist()

    assert cluster_ids.count(4) == head_indices.count(4) + head_indices.count(5)
    assert 2 not in cluster_ids


@pytest.mark.parametrize("size", [(320, 240), (1, 1), (3000, 2), (2, 3000)])
def test_onnx_detects_nothing_in_a_uniform_image(exported, size):
    assert not len(exported.run_session(Image.new("RGB", size, "skyblue"), threshold=0))


def test_onnx_file_is_valid_and_self_contained(exported):
    onnx.checker.check_model(exported.path)
    metadata = exported.session.get_modelmeta().custom_metadata_map

    assert sorted(path.name for path in exported.path.parent.iterdir()) == ["LICENCES.md", "detector.onnx"]
    assert "Apache-2.0" in exported.path.with_name("LICENCES.md").read_text()
    assert json.loads(metadata["thresholds"]) == {str(cluster_id): score for cluster_id, score in THRESHOLDS.items()}
    assert json.loads(metadata["names"]).items() >= {"1": "cluster-1", "4": "=nut"}.items()


def test_documented_snippet_needs_neither_torch_nor_objdisc(exported, image, tmp_path):
    page = (Path(__file__).parents[2] / "docs/export.md").read_text()
    (snippet,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "onnxruntime" in code]
    image_path = tmp_path / re.search(r'Image\.open\("(.*?)"\)', snippet)[1]
    image.save(image_path)
    (tmp_path / "detector.onnx").symlink_to(exported.path)
    script = f"import sys; sys.modules.update(torch=None, objdisc=None, onnx=None)\n{snippet}"

    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)

    assert [line.split()[0] for line in output.splitlines()] == exported.torch_detector(image_path).names != []


@pytest.mark.slow
def test_onnx_matches_torch_with_the_crop_embedder(golden_run, image):
    setting_values = {"preset": "challenge", "trunk": {"grid": GRID_SIZE}, "extract": {"crop_size": 48}}
    weights = make_random_weights(embedding_dim=384, cluster_count=9)
    write_detector(golden_run / "detector", setting_values, *weights, regions_per_image=8, thresholds=THRESHOLDS)

    exported = export_detector(golden_run)

    images = [image.resize(size) for size in [(160, 128), (300, 500)]]  # sizes with few rounding ties
    assert min(exported.assert_matches_torch(images, threshold=0)) >= 3
    assert not len(exported.run_session(image, threshold=1))


@pytest.mark.slow
def test_onnx_matches_torch_with_a_separate_embedder_backbone(golden_run, tiny_backbone, image):
    setting_values = {"trunk": {"grid": GRID_SIZE}, "embedder": {"trunk": tiny_backbone}}
    weights = make_random_weights(TINY_EMBEDDING_DIM, cluster_count=9)
    write_detector(golden_run / "detector", setting_values, *weights, thresholds=THRESHOLDS)

    exported = export_detector(golden_run)

    assert min(exported.assert_matches_torch([image, image.resize((300, 500))], threshold=0)) >= 3
    assert tiny_backbone["name"] in exported.path.with_name("LICENCES.md").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"class_aware": True}, "class-aware"),
        ({"trunk": DINO_RESNET}, "only ViTs"),
        ({"full_clusters": [0, 3, 5]}, "leave 0,4 out with --clusters"),
    ],
)
def test_unsupported_detector_is_refused_before_anything_is_written(golden_run, tmp_path, changes, message):
    update_metadata(golden_run / "detector", **changes)

    with pytest.raises(InputError, match=message):
        export_run(CompletedRun.load(golden_run), tmp_path / "export", ["coco", "detector", "onnx"], list(THRESHOLDS))

    assert not (tmp_path / "export").exists()


def test_missing_packages_are_named(run_path, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)

    with pytest.raises(InputError, match="pip install onnx onnxruntime"):
        export_run(CompletedRun.load(run_path), tmp_path, ["onnx"], None)


def test_model_that_disagrees_with_torch_is_not_written(exported, run_path, tmp_path, monkeypatch):
    monkeypatch.setattr(verification, "export_onnx", lambda _: exported.path.read_bytes())  # it reports other clusters

    with pytest.raises(InputError, match=r"only \d+ of \d+ detections agree"):
        export_run(CompletedRun.load(run_path), tmp_path, ["onnx"], [0, 3])

    assert not any(tmp_path.iterdir())

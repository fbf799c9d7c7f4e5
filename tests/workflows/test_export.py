"""The files of `export`, as other tools and `predict` read them."""

import csv
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import supervision
import yaml
from pycocotools.coco import COCO

from objdisc import Detector, InputError
from objdisc.cli.options import parse_cluster_ids
from objdisc.data.formats.datasets import DATASET_WRITERS
from objdisc.data.formats.readers import read_annotations
from objdisc.data.formats.submission import DETECTION_COLUMNS, DISCOVERY_COLUMNS, read_submission_csv
from objdisc.inference.metadata import DetectorMetadata
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.regions import RegionReader
from objdisc.workflows.export import export_run
from support.backbones import TINY_BACKBONE_NAME, write_tiny_backbone
from support.builders import save_image
from support.cli import invoke_cli
from support.detectors import (
    TINY_EMBEDDING_DIM,
    load_float32_detector,
    make_random_weights,
    update_metadata,
    write_detector,
)
from support.golden import extract_golden

# The golden run's review named cluster 4, merged 5 into it, and rejected 2.
CLUSTERS_OPTION = "4-6, 0-2"
EXPORTED_NAMES = {0: "cluster-0", 1: "cluster-1", 4: "=nut", 6: "cluster-6"}


@pytest.fixture(scope="module")
def run_path(golden_images, tmp_path_factory):
    return extract_golden("run-2", tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def export_directory(run_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    invoke_cli("export", run_path, "--out", directory, "--clusters", CLUSTERS_OPTION)
    return directory


def list_file_names(coco_path):
    return [image["file_name"] for image in json.loads(coco_path.read_text())["images"]]


def disable_hub(monkeypatch):
    monkeypatch.setattr("objdisc.models.weights.fetch_model_file", Mock(side_effect=AssertionError("the hub was used")))


@pytest.mark.parametrize(
    ("dataset_format", "paths"),
    [("coco", ["coco.json"]), ("yolo", ["labels", "data.yaml"]), ("pascal_voc", ["Annotations"])],
)
def test_supervision_loads_the_exported_regions(run_path, export_directory, dataset_format, paths):
    table = read_submission_csv(run_path / "discovery.csv", DISCOVERY_COLUMNS)
    table = table[np.isin(table.cluster_ids, list(EXPORTED_NAMES))]
    load_dataset = getattr(supervision.DetectionDataset, f"from_{dataset_format}")

    dataset = load_dataset(*(str(export_directory / path) for path in ("images", *paths)))

    assert len(dataset) == len(set(table.image_ids))
    for image_id in set(table.image_ids):
        expected = table[table.image_ids == image_id]
        actual = dataset.annotations[str(export_directory / f"images/{image_id}.jpg")]
        assert [dataset.classes[index] for index in actual.class_id] == [*map(EXPORTED_NAMES.get, expected.cluster_ids)]
        np.testing.assert_allclose(actual.xyxy, expected.boxes, atol=1.5 if dataset_format == "pascal_voc" else 0.6)


@pytest.mark.parametrize("source", [".", "coco.json", "data.yaml", "Annotations"])
def test_exported_dataset_can_be_the_labels_of_another_run(export_directory, source):
    images = read_annotations(export_directory / source).images

    assert sum(len(image.annotations) for image in images) == len(COCO(export_directory / "coco.json").anns) > 0


def test_formats_have_the_same_disjoint_splits(export_directory):
    config = yaml.safe_load((export_directory / "data.yaml").read_text())
    names_by_split = {}
    for split in ("train", "val"):
        names = names_by_split[split] = list_file_names(export_directory / f"{split}.json")
        assert (export_directory / config[split]).read_text().split() == [f"./images/{name}" for name in names]
        assert (export_directory / f"ImageSets/Main/{split}.txt").read_text().split() == [name[:-4] for name in names]

    all_names = list_file_names(export_directory / "coco.json")
    assert sorted(names_by_split["train"] + names_by_split["val"]) == sorted(all_names)
    assert len(names_by_split["val"]) == round(0.2 * len(all_names)) > 0


def test_export_without_a_validation_split_validates_on_its_training_images(run_path, tmp_path):
    invoke_cli("export", run_path, "--out", tmp_path, "--format", "coco,yolo", "--val-fraction", 0)

    assert yaml.safe_load((tmp_path / "data.yaml").read_text())["val"] == "train.txt"
    assert list_file_names(tmp_path / "train.json") == list_file_names(tmp_path / "coco.json")


def test_scores_are_those_of_the_extracted_regions(run_path, export_directory):
    run = CompletedRun.load(run_path)
    regions = RegionReader(run.stage_directories["extract"]).select_top(None).sample(10**6)
    image_ids = np.array([int(run.manifest[index].id) for index in regions.image_indices])

    for annotation in COCO(export_directory / "coco.json").anns.values():
        distances = np.abs(
            np.hstack([regions.boxes[:, :2], regions.boxes[:, 2:] - regions.boxes[:, :2]]) - annotation["bbox"]
        )
        (score,) = regions.scores[(image_ids == annotation["image_id"]) & (distances.max(axis=1) < 0.02)]
        assert annotation["score"] == pytest.approx(score, abs=1e-6)


def test_min_score_filters_every_format(run_path, export_directory, tmp_path):
    scores = sorted(annotation["score"] for annotation in COCO(export_directory / "coco.json").anns.values())
    expected = scores[len(scores) // 2 :]
    options = ["--clusters", CLUSTERS_OPTION, "--format", "coco,yolo,voc", "--min-score", expected[0]]

    invoke_cli("export", run_path, "--out", tmp_path, *options)

    assert sorted(annotation["score"] for annotation in COCO(tmp_path / "coco.json").anns.values()) == expected
    assert sum(len(path.read_text().splitlines()) for path in tmp_path.glob("labels/*")) == len(expected)
    assert sum(path.read_text().count("<object>") for path in tmp_path.glob("Annotations/*")) == len(expected)


def test_run_without_its_region_shards_is_exported_without_scores(golden_run, tmp_path):
    shutil.rmtree(golden_run / "stages")

    result = invoke_cli("export", golden_run, "--format", "coco", "--min-score", 0.1, expect_success=False)
    invoke_cli("export", golden_run, "--format", "coco")

    assert "--min-score needs every region's score" in result.stderr
    assert {"score" in annotation for annotation in COCO(golden_run / "export/coco.json").anns.values()} == {False}


def test_class_order_fixes_the_ids_of_every_format(run_path, tmp_path):
    names = ["=NUT", "absent", "cluster-0"]
    cluster_ids = CompletedRun.load(run_path).discovery_table.cluster_ids
    expected = [0] * (cluster_ids == 4).sum() + [2] * (cluster_ids == 0).sum()

    result = invoke_cli("export", run_path, "--out", tmp_path, "--format", "coco,yolo", "--classes", ", ".join(names))

    coco = COCO(tmp_path / "coco.json")
    assert coco.dataset["categories"] == [{"id": index + 1, "name": name} for index, name in enumerate(names)]
    assert sorted(annotation["category_id"] - 1 for annotation in coco.anns.values()) == expected
    assert yaml.safe_load((tmp_path / "data.yaml").read_text())["names"] == names
    lines = [line for path in tmp_path.glob("labels/*") for line in path.read_text().splitlines()]
    assert sorted(int(line.split()[0]) for line in lines) == expected
    assert "No cluster is named 'absent'" in result.stderr


def test_predict_writes_names_and_a_yolo_dataset_of_its_confident_detections(golden_run, golden_images, tmp_path):
    update_metadata(golden_run / "detector", thresholds={0: 0, 1: 0, 4: 0.4})
    image_directory = shutil.copytree(golden_images / "heldout", tmp_path / "images")
    save_image(image_directory / "3.jpg", size=(320, 240))
    (image_directory / "4.jpg").write_text("not an image")
    names = ["=nut", "cluster-0"]
    outputs = ["--out", tmp_path / "new.csv", "--yolo", tmp_path / "yolo", "--classes", ",".join(names)]

    invoke_cli("predict", golden_run, image_directory, *outputs)

    header, *rows = csv.reader((tmp_path / "new.csv").read_text().splitlines())
    assert header == [*DETECTION_COLUMNS, "name"]
    assert {(row[5], row[7]) for row in rows} >= {("0", "cluster-0"), ("4", "'=nut")}
    dataset = supervision.DetectionDataset.from_yolo(
        *(str(tmp_path / "yolo" / name) for name in ("images", "labels", "data.yaml"))
    )
    assert (dataset.classes, len(dataset)) == (names, 4)
    assert (tmp_path / "yolo/labels/3.txt").read_text() == ""
    expected = Detector.load(golden_run)(image_directory / "2.jpg")
    is_selected = np.isin(expected.names, names)
    actual = dataset.annotations[str(tmp_path / "yolo/images/2.jpg")]
    assert [names[index] for index in actual.class_id] == np.array(expected.names)[is_selected].tolist() != []
    np.testing.assert_allclose(actual.xyxy, expected.boxes[is_selected], atol=2)


def test_default_export_has_every_reported_cluster(golden_run):
    invoke_cli("export", golden_run, "--format", "coco")

    dataset = COCO(golden_run / "export/coco.json")
    assert sorted(dataset.cats) == [cluster_id + 1 for cluster_id in (0, 1, 3, 4, 6, 7, 8)]
    assert len(dataset.anns) == len(read_submission_csv(golden_run / "discovery.csv", DISCOVERY_COLUMNS))
    assert not (golden_run / "export/detector").exists()


def test_exported_detector_predicts_the_selected_clusters_without_the_hub(
    run_path, export_directory, golden_images, tmp_path, monkeypatch
):
    expected = read_submission_csv(run_path / "detection.csv", DETECTION_COLUMNS)
    expected = expected[np.isin(expected.cluster_ids, list(EXPORTED_NAMES))]
    directory = shutil.copytree(export_directory / "detector", tmp_path / "moved")
    disable_hub(monkeypatch)
    monkeypatch.setattr("objdisc.backends.eager.prefers_bf16", lambda device: False)  # as in the golden run
    outputs = ["--out", tmp_path / "new.csv", "--coco", tmp_path / "new.json", "--draw", tmp_path / "drawn"]

    invoke_cli("predict", directory, golden_images / "heldout", *outputs)

    actual = read_submission_csv(tmp_path / "new.csv", DETECTION_COLUMNS)
    rows = list(zip(actual.image_ids, actual.cluster_ids, strict=True))
    assert rows == list(zip(expected.image_ids, expected.cluster_ids, strict=True))
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.5)
    results = COCO(golden_images / "truth/heldout.json").loadRes(json.loads((tmp_path / "new.json").read_text()))
    assert [(str(result["image_id"]), result["category_id"] - 1) for result in results.anns.values()] == rows
    assert sorted(path.name for path in tmp_path.glob("drawn/*.jpg")) == ["0.jpg", "1.jpg", "2.jpg"]
    assert "Apache-2.0" in (directory / "LICENCES.md").read_text()


def test_exported_thresholds_can_be_edited_per_cluster(export_directory, golden_images, tmp_path):
    directory = shutil.copytree(export_directory / "detector", tmp_path / "edited")
    path = directory / "detector.json"
    content = json.loads(path.read_text()) | {"thresholds": {0: 0, 4: 1}}
    path.write_text(json.dumps(content), encoding="utf-8-sig")  # as some Windows editors save it

    # In this image, the run detected cluster 0 with a score of 0.24, and cluster 4 with 0.44.
    assert load_float32_detector(directory)(golden_images / "heldout/2.jpg").clusters.tolist() == [0]


def test_exported_detector_with_a_separate_embedder_backbone_is_self_contained(
    golden_run, golden_images, tiny_backbone, tmp_path, monkeypatch
):
    embedder_name = f"{TINY_BACKBONE_NAME}.other"
    write_tiny_backbone(tmp_path / "other.safetensors", seed=1)
    shutil.copyfile(tiny_backbone["weights"], tmp_path / "tiny.safetensors")
    hub_files = {
        f"timm/{TINY_BACKBONE_NAME}": tmp_path / "tiny.safetensors",
        f"timm/{embedder_name}": tmp_path / "other.safetensors",
    }
    monkeypatch.setattr("objdisc.models.weights.fetch_model_file", lambda repo_id, file_name: hub_files[repo_id])
    monkeypatch.setattr("objdisc.models.spec.validate_backbone", lambda *_: None)  # of the real hub's tiny ViT
    setting_values = {
        "trunk": {"name": TINY_BACKBONE_NAME, "grid": 8},
        "embedder": {"trunk": {"name": embedder_name, "grid": 10}},
        "detect": {"min_score": 0},
    }
    write_detector(golden_run / "detector", setting_values, *make_random_weights(TINY_EMBEDDING_DIM, cluster_count=9))
    image_path = golden_images / "heldout/0.jpg"
    expected = Detector.load(golden_run, "cpu")(image_path, threshold=0)

    invoke_cli("export", golden_run, "--format", "detector", "--out", tmp_path / "export")

    shutil.rmtree(golden_run)
    disable_hub(monkeypatch)
    directory = (tmp_path / "export/detector").rename(tmp_path / "moved")
    assert len(expected)
    np.testing.assert_equal(vars(Detector.load(directory, "cpu")(image_path, threshold=0)), vars(expected))
    assert DetectorMetadata.read(directory).embedder.backbone.backbone_file == "embedder.safetensors"
    assert f"| `embedder.safetensors` | {embedder_name} |" in (directory / "LICENCES.md").read_text()


def test_non_empty_output_directory_is_refused(run_path, tmp_path):
    (tmp_path / "coco.json").write_text("user data")

    with pytest.raises(InputError, match="is in use"):
        export_run(CompletedRun.load(run_path), tmp_path, ["coco"], None)

    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]


def test_run_without_any_image_exports_only_its_detector(golden_run, tmp_path):
    record = json.loads((golden_run / "run.json").read_text())
    record["inputs"]["images"] = "/nonexistent/images"
    (golden_run / "run.json").write_text(json.dumps(record))

    with pytest.raises(InputError, match="is at /nonexistent/images; give their new path with --images"):
        export_run(CompletedRun.load(golden_run), tmp_path / "export", ["coco"], None)
    assert not (tmp_path / "export").exists()
    assert export_run(CompletedRun.load(golden_run), tmp_path / "export", ["detector"], None).missing_image_ids == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--clusters", "2,5"], "a review has rejected those clusters"),
        (["--clusters", "9"], "from 0 to 8"),
        (["--format", "coco,tfrecord"], "--format takes"),
        (["--format", ""], "--format takes"),
        (["--classes", "zebra"], "--classes must name a reported cluster"),
        (["--classes", "=nut,=nut"], "--classes must be distinct names"),
        (["--classes", "=nut", "--clusters", "0"], "--classes must name a reported cluster"),
        (["--min-score", "1"], "no region reaches --min-score 1.0"),
        (["--min-score", "nan"], "--min-score must be from 0 to 1"),
        (["--val-fraction", "1"], "--val-fraction must be at least 0 and below 1"),
    ],
)
def test_invalid_option_is_refused_before_anything_is_written(run_path, tmp_path, options, message):
    result = invoke_cli("export", run_path, "--out", tmp_path, *options, expect_success=False)

    assert message in result.stderr
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("option", ["", "70", "3-", "5-4", "-1", "zebra", "0-99999999999"])
def test_parse_cluster_ids_refuses_malformed_or_unknown_ids(option):
    with pytest.raises(InputError, match="from 0 to 69"):
        parse_cluster_ids(option, cluster_count=70)


def test_export_has_no_absolute_path(run_path, export_directory, golden_images):
    for path in filter(Path.is_file, export_directory.rglob("*")):
        content = path.read_bytes()
        for directory in (run_path, export_directory.parent, golden_images, Path.home() / ".cache"):
            assert bytes(directory) not in content, path


def test_licenses_name_a_local_teacher_without_its_path(run_path, tmp_path):
    run = CompletedRun.load(run_path)
    run.cluster_result.teacher = Mock(model_name="/home/user/models/owl")

    export_run(run, tmp_path, ["detector"], None)

    assert "| The heads' labels | owl |" in (tmp_path / "detector/LICENCES.md").read_text()


def test_full_disk_leaves_no_export(run_path, tmp_path, monkeypatch):
    monkeypatch.setitem(DATASET_WRITERS, "voc", Mock(side_effect=OSError("No space left on device")))

    with pytest.raises(OSError, match="No space"):
        export_run(CompletedRun.load(run_path), tmp_path / "export", ["coco", "voc"], None)

    assert not any(tmp_path.iterdir())


def test_predict_refuses_an_absent_device(run_path, golden_images, tmp_path):
    options = ["--out", tmp_path / "new.csv", "--device", "cuda:99"]

    result = invoke_cli("predict", run_path, golden_images / "heldout", *options, expect_success=False)

    assert "cuda:99 is not available" in result.stderr

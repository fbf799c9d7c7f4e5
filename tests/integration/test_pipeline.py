"""The whole pipeline through the command line, with the in-process executor."""

import json
import re
import shutil
import sys
import zipfile

import numpy as np
import pytest
import torch

from objdisc.backends.eager import build_backend
from objdisc.data.formats.submission import DETECTION_COLUMNS, DISCOVERY_COLUMNS, read_submission_csv
from objdisc.data.synthetic import write_synthetic_dataset
from objdisc.models.backbone import load_frozen_backbone
from objdisc.models.feature_cache import FeatureCache
from objdisc.models.proposal_generators.build import build_trainable_generator, load_fine_tuned_generator, read_weights
from objdisc.run_store.completed_run import CompletedRun
from objdisc.training.samples import group_boxes_by_image, load_pseudo_labeled_sample
from support.builders import save_json
from support.cli import invoke_cli, run_cli
from support.runs import CSV_NAMES, STAGE_NAMES, get_stage_path, list_reused_stages, read_csvs, read_record

CPU_BACKEND = build_backend(torch.device("cpu"))


@pytest.fixture
def run_path(completed_run, tmp_path):
    return shutil.copytree(completed_run.path, tmp_path / "run")


def read_detections(path):
    return read_submission_csv(path, DETECTION_COLUMNS)


def compute_mean_loss(generator, images):
    """Return the loss on pseudo-labeled `images`, with the same random draws for every generator."""
    samples = [load_pseudo_labeled_sample(image, generator.backbone, FeatureCache()) for image in images]
    torch.manual_seed(0)
    with torch.no_grad():
        return float(sum(generator.network(samples * 3).values()))


def load_generator(run, weights_path):
    spec = run.record.get_extractor_spec()
    return build_trainable_generator(spec, read_weights(weights_path), load_frozen_backbone(spec.backbone, CPU_BACKEND))


def test_submission_has_the_challenge_format(completed_run):
    with zipfile.ZipFile(completed_run.path / "submission.zip") as archive:
        assert archive.namelist() == list(CSV_NAMES)
        assert [archive.read(name) for name in CSV_NAMES] == read_csvs(completed_run.path)
    discovered = read_submission_csv(completed_run.path / "discovery.csv", DISCOVERY_COLUMNS)
    detected = read_detections(completed_run.path / "detection.csv")
    assert set() < set(detected.cluster_ids) <= set(discovered.cluster_ids) == set(range(70))
    assert ((detected.scores >= 0) & (detected.scores <= 1)).all()
    for table in (discovered, detected):
        assert ((table.boxes >= 0) & (table.boxes <= [320, 240, 320, 240])).all()


def test_record_has_the_documented_keys(completed_run):
    record = read_record(completed_run.path)
    stages = record["stages"]
    assert list(stages) == STAGE_NAMES
    assert all({"folder", "seconds", "driver_gigabytes"} <= result.keys() for result in stages.values())
    assert (stages["base"]["classes"], stages["base"]["steps"]) == (["ball", "cog", "tile"], 16)
    assert (stages["extract"]["images"], stages["extract"]["rows"], stages["extract"]["shards"]) == (35, 34 * 8, 2)
    assert (
        stages["reduce"]["discovery_rows"]
        == stages["cluster"]["rows"]
        == len(read_csvs(completed_run.path)[0].split()) - 1
    )
    assert record["decisions"] == {"names": {}, "merged": {}, "rejected": [], "parts": {}, "dropped": []}
    assert (record["format"], record["leaderboard_eligible"], record["settings"]["trunk"]["grid"]) == (4, False, 8)
    assert "Found 70 clusters" in completed_run.output.stdout
    assert f"faiss: {stages['cluster']['faiss']}" in completed_run.output.stderr


def test_unreadable_images_are_skipped_and_listed(completed_run):
    _, labeled_row, unlabeled_row = (completed_run.path / "skipped.csv").read_text().splitlines()
    assert re.search(r"labeled/empty.jpg: .*empty", labeled_row)
    assert unlabeled_row.startswith("999,")
    assert "Skipped or corrected 2 inputs" in completed_run.output.stdout


def test_rerun_restores_deleted_outputs_without_heavy_imports(completed_run, run_path):
    (run_path / "discovery.csv").unlink()
    script = "import sys; sys.modules.update(ray=None, torch=None, faiss=None, sklearn=None); import objdisc.__main__"
    output = run_cli("run", *completed_run.options, "--out", run_path, launcher=(sys.executable, "-c", script))
    assert list_reused_stages(output) == STAGE_NAMES
    assert read_csvs(run_path) == read_csvs(completed_run.path)
    assert len(list(run_path.glob("logs/*"))) == 1  # the first run's


def test_stage_commands_rerun_only_invalidated_stages(run_path):
    invoke_cli("cluster", "--out", run_path, "--clusters", 14)
    assert list(read_record(run_path)["stages"]) == STAGE_NAMES[:3]
    assert not (run_path / "discovery.csv").exists()  # it would belong to other clusters than run.json's
    assert not (run_path / "report/index.html").exists()

    heldout_directories = list(run_path.glob("stages/heldout-*"))
    assert list_reused_stages(invoke_cli("reduce", "--out", run_path)) == STAGE_NAMES[:3]
    assert list(run_path.glob("stages/heldout-*")) == heldout_directories
    assert len(list(run_path.glob("report/*/*-crops.jpg"))) == 14


def test_predict_reproduces_the_heldout_detections(completed_run, tmp_path):
    detector_path = shutil.copytree(completed_run.path / "detector", tmp_path / "moved")
    invoke_cli("predict", detector_path, completed_run.data_directory / "heldout", "--out", tmp_path / "predicted.csv")
    actual = read_detections(tmp_path / "predicted.csv")
    expected = read_detections(completed_run.path / "detection.csv")
    np.testing.assert_array_equal(actual.cluster_ids, expected.cluster_ids)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.05)


def test_too_many_clusters_leave_the_outputs_unchanged(completed_run, run_path):
    output = invoke_cli("reduce", "--clusters", 280, "--out", run_path, expect_success=False)
    assert "fewer than the 280 clusters" in output.stderr.splitlines()[-1]
    assert (read_csvs(run_path), read_record(run_path)) == (
        read_csvs(completed_run.path),
        read_record(completed_run.path),
    )


def test_added_unreadable_image_is_listed_with_the_earlier_ones(run_path, tmp_path):
    write_synthetic_dataset(tmp_path, labeled_count=0, discovery_count=1, heldout_count=0, seed=1)
    (tmp_path / "discovery/1.jpg").write_text("not an image either")
    invoke_cli("add", run_path, tmp_path / "discovery")
    assert [row.partition(",")[0] for row in (run_path / "skipped.csv").read_text().splitlines()[2:]] == [
        "999",
        "discovery/1.jpg",
    ]


@pytest.mark.slow
def test_full_cluster_gets_a_network_that_fits_its_regions(completed_run, run_path, tmp_path):
    previous = read_detections(completed_run.path / "detection.csv")
    cluster_id = int(np.bincount(previous.cluster_ids).argmax())
    config = save_json(tmp_path / "full.json", {"train": {"full_clusters": [cluster_id], "full_steps": 15}})
    invoke_cli("reduce", "--out", run_path, "--config", config)

    run = CompletedRun.load(run_path)
    assignments = run.open_cluster_store().read_assignments()
    images = group_boxes_by_image(assignments[assignments.cluster_ids == cluster_id], run.manifest)
    shared = load_generator(run, run_path / "detector/base.safetensors")
    weights_path = run_path / f"detector/full-{cluster_id}.safetensors"
    fine_tuned = load_fine_tuned_generator(run.record.get_extractor_spec(), weights_path, CPU_BACKEND)
    assert compute_mean_loss(fine_tuned, images) < 0.95 * compute_mean_loss(shared, images)
    pretrained_weight = read_weights(run_path / "detector/trunk.safetensors")["blocks.0.attn.qkv.weight"]
    assert not torch.equal(read_weights(weights_path)["trunk.network.blocks.0.attn.qkv.weight"], pretrained_weight)

    current = read_detections(run_path / "detection.csv")
    previous_boxes, current_boxes = (
        table[table.cluster_ids == cluster_id].boxes.tolist() for table in (previous, current)
    )
    assert current_boxes not in ([], previous_boxes)
    assert set(current.cluster_ids) - {cluster_id} == set(previous.cluster_ids) - {cluster_id}
    assert read_csvs(run_path)[0] == read_csvs(completed_run.path)[0]


@pytest.mark.slow
def test_self_training_fits_its_pseudo_labels(completed_run, run_path, tmp_path, monkeypatch):
    pseudo_labels = []

    def record_pseudo_labels(*arguments):
        pseudo_labels.extend(group_boxes_by_image(*arguments))
        return pseudo_labels

    monkeypatch.setattr("objdisc.training.self_training.group_boxes_by_image", record_pseudo_labels)
    config = save_json(tmp_path / "tune.json", {"self_training": {"rounds": 1, "images": 10, "steps": 20}})
    invoke_cli("extract", "--out", run_path, "--config", config)

    run = CompletedRun.load(completed_run.path)
    initial = load_generator(run, get_stage_path(run_path, "base") / "base.safetensors")
    tuned = load_generator(run, get_stage_path(run_path, "extract") / "round-1.safetensors")
    assert compute_mean_loss(tuned, pseudo_labels) < 0.95 * compute_mean_loss(initial, pseudo_labels)


def test_separate_embedder_backbone_is_stored_with_the_detector(completed_run, run_path, tiny_backbone, tmp_path):
    weights_path = shutil.copy(tiny_backbone["weights"], tmp_path / "embedder.safetensors")
    settings = {
        "embedder": {"trunk": tiny_backbone | {"weights": str(weights_path), "grid": 9}},
        "cluster": {"count": 5},
    }
    images_path = completed_run.data_directory / "heldout"
    write_synthetic_dataset(tmp_path, labeled_count=0, discovery_count=4, heldout_count=0, seed=1)
    config = save_json(tmp_path / "embedder.json", settings)
    output = invoke_cli("reduce", "--out", run_path, "--images", tmp_path / "discovery", "--config", config)
    weights_path.unlink()

    assert list_reused_stages(output) == ["base"]
    embedder = json.loads((run_path / "detector/detector.json").read_text())["embedder"]
    assert (embedder["type"], embedder["backbone"]["grid"]) == ("roi_pooling", 9)
    invoke_cli("predict", run_path, images_path, "--out", tmp_path / "predicted.csv")
    actual, expected = (read_detections(path) for path in (tmp_path / "predicted.csv", run_path / "detection.csv"))
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)

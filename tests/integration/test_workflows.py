"""Whole workflows on real weights, and the installed wheel."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
import torchvision

from objdisc.config import DINO_RESNET
from objdisc.data.download import ARCHIVES
from objdisc.data.formats.readers import read_annotations
from objdisc.data.formats.submission import DETECTION_COLUMNS, read_submission_csv
from objdisc.data.synthetic import LABELED_SHAPES, write_synthetic_dataset
from support.builders import save_json
from support.cli import invoke_cli, run_cli
from support.runs import IN_PROCESS, PROJECT_DIRECTORY, read_csvs, read_record, write_run_inputs
from support.servers import serve_challenge_archives

pytestmark = pytest.mark.slow


def make_settings(step_count, **settings):
    return (
        {"trunk": {"grid": 12}, "base": {"mosaics": [1], "min_steps": step_count, "epochs": 1}} | IN_PROCESS | settings
    )


def score_run(run_path, data_directory, *options):
    files = ["--discovery", run_path / "discovery.csv", "--truth", data_directory / "truth/discovery.json"]
    return json.loads(invoke_cli("score", *files, *options, "--json").stdout)


def test_labeled_run_discovers_and_detects_the_unlabeled_shapes(tmp_path):
    options = write_run_inputs(tmp_path, make_settings(120), labeled_count=30, discovery_count=64, heldout_count=12)
    invoke_cli("run", *options, "--clusters", 14, "--out", tmp_path / "run")

    heldout = ["--detection", tmp_path / "run/detection.csv", "--heldout-truth", tmp_path / "truth/heldout.json"]
    scores = score_run(tmp_path / "run", tmp_path, *heldout, "--known", ",".join(LABELED_SHAPES))
    assert (scores["clusters"], scores["overlapping_pairs"]) == (14, 0)
    assert scores["well_found_objects"] >= 4
    assert min(scores["map50_known"], scores["map50_novel"]) > 0.6
    assert set(json.loads((tmp_path / "run/detector/detector.json").read_text())["cluster_names"][:3]) == set(
        LABELED_SHAPES
    )
    assert "LVD-142M" in read_record(tmp_path / "run")["leaderboard_reasons"][0]


def test_unlabeled_run_uses_the_packaged_generator(tmp_path):
    settings = {"trunk": {"grid": 18}} | IN_PROCESS
    options = write_run_inputs(tmp_path, settings, labeled_count=0, discovery_count=48, heldout_count=0)
    invoke_cli("run", *options, "--out", tmp_path / "run")
    assert read_record(tmp_path / "run")["stages"]["base"]["shipped"] == "general"
    assert score_run(tmp_path / "run", tmp_path)["well_found_objects"] >= 6  # of 8 shapes


def test_selfcheck_recovers_a_hidden_class(tmp_path):
    write_synthetic_dataset(tmp_path, labeled_count=0, discovery_count=60, heldout_count=0)
    shutil.copy(tmp_path / "truth/discovery.json", tmp_path / "discovery")  # labels of all eight shapes
    options = [
        "--labeled",
        tmp_path / "discovery",
        "--config",
        save_json(tmp_path / "settings.json", make_settings(60)),
    ]
    printed = invoke_cli("selfcheck", *options, "--hide", "star", "--out", tmp_path / "run").stdout
    assert re.search(r"star .* yes *\n1 of 1 hidden classes came back", printed)
    stages = read_record(tmp_path / "run")["stages"]
    assert (len(stages["base"]["classes"]), stages["extract"]["images"]) == (7, 30)
    assert "star" not in stages["base"]["classes"]


def test_baseline_detector_does_not_depend_on_the_resnet_file(tmp_path):
    """The weights are random, so this tests the code path and not its accuracy."""
    weights_path = tmp_path / "dino_resnet50_pretrain.pth"
    state_dict = torchvision.models.resnet50(zero_init_residual=True).state_dict()
    torch.save({key: tensor for key, tensor in state_dict.items() if not key.startswith("fc.")}, weights_path)
    settings = make_settings(
        10,
        trunk={"name": DINO_RESNET, "weights": str(weights_path), "grid": 8},
        extract={"crop_size": 32, "min_score": 0},
        detect={"min_score": 0},
    )
    options = write_run_inputs(tmp_path, settings, labeled_count=6, discovery_count=6, heldout_count=0)
    invoke_cli("run", *options, "--preset", "baseline", "--clusters", 10, "--out", tmp_path / "run")
    assert read_record(tmp_path / "run")["stages"]["reduce"]["discovery_rows"] == 60
    assert read_csvs(tmp_path / "run")[1].decode().strip() == ",".join(DETECTION_COLUMNS)
    weights_path.unlink()
    invoke_cli("predict", tmp_path / "run", tmp_path / "discovery/0.jpg", "--out", tmp_path / "predicted.csv")
    assert len(read_submission_csv(tmp_path / "predicted.csv", DETECTION_COLUMNS)) == 10


def write_challenge_layout(source_directory, output_directory):
    """Arrange a synthetic data set as the official archives unpack."""
    voc_directory = shutil.copytree(
        source_directory / "labeled", output_directory / "VOCdevkit/VOC2007/JPEGImages"
    ).parent
    (voc_directory / "Annotations").mkdir()
    template = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    )
    for image in read_annotations(source_directory / "labeled").images:
        objects = "".join(template.format(annotation.name, *annotation.box) for annotation in image.annotations)
        (voc_directory / f"Annotations/{image.record.id}.xml").write_text(f"<annotation>{objects}</annotation>")
    (output_directory / "annotations").mkdir()
    for role, split in (("discovery", "train2014"), ("heldout", "val2017")):
        shutil.copytree(source_directory / role, output_directory / split)
        shutil.copy(source_directory / f"truth/{role}.json", output_directory / f"annotations/instances_{split}.json")


def test_challenge_downloads_runs_and_scores(tmp_path, monkeypatch):
    write_synthetic_dataset(tmp_path, labeled_count=10, discovery_count=64, heldout_count=2)
    write_challenge_layout(tmp_path, tmp_path / "unpacked")
    config = save_json(tmp_path / "settings.json", make_settings(40, extract={"crop_size": 32, "min_score": 0.1}))
    monkeypatch.setitem(sys.modules, "objdisc.models.open_vocabulary", None)  # importing it would fail
    with serve_challenge_archives(tmp_path / "unpacked", tmp_path / "archives") as archives:
        for role, archive in archives.items():
            monkeypatch.setitem(ARCHIVES, role, archive)
        output = invoke_cli(
            "challenge", "--data", tmp_path / "data", "--out", tmp_path / "run", "--config", config, "--limit", 16
        )

    scores = dict(line.split() for line in output.stdout.splitlines() if len(line.split()) == 2)
    assert float(scores["corloc"].rstrip("%")) > 100 * 16 / 64  # the maximum, if unused images counted as missed
    record = read_record(tmp_path / "run")
    assert record["weights"]["name"].endswith(".dino")
    assert "are eligible for the leaderboard" in output.stdout
    assert (record["leaderboard_eligible"], record["stages"]["extract"]["images"]) == (True, 16)


def test_wheel_runs_outside_the_checkout(golden_run, golden_images, tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "tests", "*.egg-info")
    source_directory = shutil.copytree(PROJECT_DIRECTORY, tmp_path / "source", ignore=ignored)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, "--wheel-dir", tmp_path, source_directory], check=True)
    subprocess.run([*pip, "install", *offline, "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    suffixes = (".py", ".safetensors", ".html", ".css", ".js", ".txt")
    installed_files, source_files = (
        {path.relative_to(root) for path in (root / "objdisc").rglob("*") if path.suffix in suffixes}
        for root in (tmp_path / "site", PROJECT_DIRECTORY / "lib")
    )
    assert installed_files == source_files
    arguments = ["predict", golden_run, golden_images / "heldout/0.jpg", "--out", tmp_path / "predicted.csv"]
    run_cli(*arguments, launcher=(tmp_path / "site/bin/objdisc",), PYTHONPATH=str(tmp_path / "site"))
    assert len(read_submission_csv(tmp_path / "predicted.csv", DETECTION_COLUMNS)) > 0

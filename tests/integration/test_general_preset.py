"""The default preset through every stage and command. Tiny models have random weights, so only slow tests score."""

import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

from objdisc import Detector, InputError
from objdisc.data.synthetic import LABELED_SHAPES, write_synthetic_dataset
from objdisc.inference.onnx.verification import export_and_verify
from objdisc.models.open_vocabulary.prompts import load_default_vocabulary
from objdisc.review.schema import read_review
from support.builders import save_json
from support.cli import invoke_cli, run_cli
from support.open_vocabulary import isolate_vocabulary_cache, tiny_owl_vit  # noqa: F401
from support.runs import IN_PROCESS, STAGE_NAMES, list_reused_stages, read_record, write_run_inputs


@pytest.fixture
def run_options(tmp_path, tiny_backbone, tiny_owl_vit):  # noqa: F811
    settings = {
        "preset": "general",
        "trunk": tiny_backbone,
        "proposals": {"model": shutil.copytree(tiny_owl_vit, tmp_path / "owl").as_posix()},
        "extract": {"crop_size": 28, "regions_per_image": 12, "min_score": 0},
        "detect": {"regions_per_image": 12, "min_score": 0},
    }
    options = write_run_inputs(tmp_path, settings | IN_PROCESS, labeled_count=0, discovery_count=10, heldout_count=2)
    return [*options, "--out", tmp_path / "run"]


@pytest.fixture
def labels(tmp_path):
    write_synthetic_dataset(tmp_path / "more", labeled_count=4, discovery_count=3, heldout_count=0, seed=1)
    return tmp_path / "more/labeled"


def read_suggestions(run_path):
    return json.loads((run_path / "suggestions.json").read_text())["clusters"]


def test_run_without_labels_knows_no_class_and_suggests_names(run_options, tmp_path):
    invoke_cli("run", *run_options)

    record = read_record(tmp_path / "run")
    cluster_count = record["stages"]["cluster"]["clusters"]
    assert record["stages"]["cluster"]["known_clusters"] == 0
    assert not record["leaderboard_eligible"]
    owl_config = json.loads((tmp_path / "owl/config.json").read_text())
    assert record["stages"]["extract"]["semantic_dim"] == owl_config["projection_dim"]
    assert Detector.load(tmp_path / "run").metadata.known_classes == []
    suggestions = read_suggestions(tmp_path / "run")
    assert list(suggestions) == list(map(str, range(cluster_count)))
    vocabulary = {line.split("|")[0].strip() for line in load_default_vocabulary()}
    assert {suggestion["name"] for suggestion in suggestions.values()} <= vocabulary
    assert suggestions["0"]["name"] in (tmp_path / "run/report/index.html").read_text()
    assert read_review(tmp_path / "run/suggested-review.yaml").run == record["stages"]["cluster"]["digest"]
    assert list_reused_stages(invoke_cli("run", *run_options)) == STAGE_NAMES


def test_review_and_add_update_the_suggestions(run_options, labels, tmp_path):
    run_path = tmp_path / "run"
    invoke_cli("run", *run_options, "--labeled", labels)
    cluster_count = len(read_suggestions(run_path))

    invoke_cli("review", run_path, save_json(tmp_path / "review.json", {"split": {0: 2}}))
    assert len(read_suggestions(run_path)) == cluster_count + 1
    assert not list(run_path.glob("stages/kept-*"))

    (run_path / "suggested-review.yaml").write_text("edited")
    invoke_cli("add", run_path, tmp_path / "more/discovery")
    assert "discovery/" in (run_path / "discovery.csv").read_text()
    assert [path.read_text() for path in run_path.glob("stages/kept-*/*")] == ["edited"]
    assert Detector.load(run_path).metadata.known_classes == sorted(LABELED_SHAPES)


def test_exported_detector_needs_neither_the_run_nor_the_model(run_options, labels, tmp_path):
    invoke_cli("run", *run_options, "--labeled", labels)
    image_path = tmp_path / "heldout" / min(path.name for path in (tmp_path / "heldout").iterdir())
    expected = Detector.load(tmp_path / "run")(image_path, threshold=0)

    invoke_cli("export", tmp_path / "run", "--format", "detector", "--out", tmp_path / "export")
    shutil.rmtree(tmp_path / "owl")
    actual = Detector.load(tmp_path / "export/detector")(image_path, threshold=0)

    assert len(expected)
    np.testing.assert_array_equal(actual.boxes, expected.boxes)
    np.testing.assert_array_equal(actual.scores, expected.scores)
    assert str(tmp_path) not in (tmp_path / "export/detector/detector.json").read_text()
    assert "`proposals/`" in (tmp_path / "export/detector/LICENCES.md").read_text()


def test_detector_refuses_a_changed_model(run_options, tmp_path):
    invoke_cli("run", *run_options)
    with (tmp_path / "owl/model.safetensors").open("ab") as file:
        file.write(b" ")

    with pytest.raises(InputError, match="other weights"):
        Detector.load(tmp_path / "run")


@pytest.mark.parametrize(("max_small_fraction", "is_labeled"), [(0, False), (1, True)], ids=["one pass", "quadrants"])
def test_onnx_matches_torch(run_options, labels, tmp_path, monkeypatch, max_small_fraction, is_labeled):
    module_name = "objdisc.models.proposal_generators.open_vocabulary"
    monkeypatch.setattr(f"{module_name}.MIN_CONFIDENT_SCORE", 0)
    monkeypatch.setattr(f"{module_name}.MAX_SMALL_OBJECT_FRACTION", max_small_fraction)
    invoke_cli("run", *run_options, *(["--labeled", labels] if is_labeled else []))
    images = [Image.open(path) for path in sorted((tmp_path / "discovery").glob("*.jpg"))[:4]]

    # It raises an error unless they agree, also on two panoramas.
    assert export_and_verify(tmp_path / "run/detector", Detector.load(tmp_path / "run").metadata, images)


def test_image_without_regions_gives_no_detections(run_options, labels, tmp_path):
    invoke_cli("run", *run_options, "--labeled", labels)

    assert not Detector.load(tmp_path / "run")(Image.new("RGB", (1, 1)), threshold=0)


def test_estimate_covers_the_known_classes(run_options, labels):
    assert "base" in invoke_cli("run", *run_options, "--labeled", labels, "--estimate").stdout


def test_challenge_never_imports_the_open_vocabulary_model(tmp_path):
    settings = {"preset": "challenge", "trunk": {"grid": 8}, "extract": {"crop_size": 16, "min_score": 0}} | IN_PROCESS
    options = write_run_inputs(tmp_path, settings, labeled_count=0, discovery_count=3, heldout_count=1)
    script = "import sys; sys.modules['transformers'] = None; from objdisc.cli import main; main()"

    run_cli("run", *options, "--out", tmp_path / "run", launcher=(sys.executable, "-c", script))

    assert read_record(tmp_path / "run")["leaderboard_eligible"]


@pytest.mark.slow
def test_real_models_learn_the_labeled_shapes_and_discover_the_others_on_ray(tmp_path):
    settings = {"preset": "general", "trunk": {"grid": 16}}
    options = write_run_inputs(tmp_path, settings, labeled_count=5, discovery_count=20, heldout_count=0)

    run_cli("run", *options, "--out", tmp_path / "run")

    score_options = ["--discovery", tmp_path / "run/discovery.csv", "--truth", tmp_path / "truth/discovery.json"]
    scores = json.loads(invoke_cli("score", *score_options, "--known", ",".join(LABELED_SHAPES), "--json").stdout)
    assert read_record(tmp_path / "run")["stages"]["cluster"]["known_clusters"] == len(LABELED_SHAPES)
    assert scores["well_found_objects"] >= 3  # of 5 shapes
    assert scores["overlapping_pairs"] == 0

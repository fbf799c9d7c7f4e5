"""A generator without optional columns and an embedder without a backbone, through every stage and command."""

import json

import pyarrow.parquet as pq
import pytest

from objdisc.data.synthetic import write_synthetic_dataset
from support.builders import save_json
from support.cli import invoke_cli
from support.components import install_color_components
from support.runs import IN_PROCESS, get_stage_path, read_record, write_run_inputs


@pytest.fixture
def run_path(tmp_path, monkeypatch):
    install_color_components(monkeypatch)
    options = write_run_inputs(tmp_path, IN_PROCESS, labeled_count=0, discovery_count=40, heldout_count=10)
    invoke_cli("run", *options, "--clusters", 12, "--out", tmp_path / "run")
    return tmp_path / "run"


def test_run_discovers_and_detects_the_shapes(run_path, tmp_path):
    options = ["--discovery", run_path / "discovery.csv", "--truth", tmp_path / "truth/discovery.json"]
    options += ["--detection", run_path / "detection.csv", "--heldout-truth", tmp_path / "truth/heldout.json"]
    scores = json.loads(invoke_cli("score", *options, "--json").stdout)
    assert scores["well_found_objects"] == 8
    assert scores["map50"] > 0.8
    assert read_record(run_path)["stages"]["cluster"]["known_clusters"] == 0
    column_names = pq.read_schema(get_stage_path(run_path, "extract") / "000000.parquet").names
    assert column_names == ["images", "boxes", "scores", "cut_sides", "embeddings"]


def test_run_accepts_reviews_and_added_images(run_path, tmp_path):
    write_synthetic_dataset(tmp_path / "more", labeled_count=0, discovery_count=3, heldout_count=0, seed=1)
    invoke_cli("review", run_path, save_json(tmp_path / "review.json", {"split": {0: 2}, "reject": [1]}))
    invoke_cli("add", run_path, tmp_path / "more/discovery")
    rows = [row.split(",") for row in (run_path / "discovery.csv").read_text().splitlines()[1:]]
    assert {row[-1] for row in rows} >= {"0", "12"}
    assert "1" not in {row[-1] for row in rows}
    assert {row[0] for row in rows} >= {"discovery/0.jpg", "discovery/2.jpg"}

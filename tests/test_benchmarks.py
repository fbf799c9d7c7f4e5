import json

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from benchmarks import experiment, scale
from objdisc.clustering.region_statistics import ClusteringParameters
from objdisc.config import ClusterSettings
from objdisc.data.formats.submission import DISCOVERY_COLUMNS, read_submission_csv
from objdisc.data.synthetic import LABELED_SHAPES
from objdisc.evaluation.evaluator import score_files
from objdisc.run_store.record import RunRecord
from support.cli import invoke_cli


def invoke_benchmark(module, *arguments):
    """Run a benchmark's command in this process, and return the lines that it prints."""
    app = typer.Typer()
    app.command()(module.main)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout.splitlines()


def test_scale_benchmark_clusters_reduces_and_scores_two_shards(tmp_path, monkeypatch):
    # `cluster` writes one shard per batch, which is 2,048 images by default. A new process would not see this patch.
    monkeypatch.setattr("objdisc.run_store.regions.SHARDS_PER_BATCH", 1)
    monkeypatch.setattr(scale, "run_in_new_process", lambda function, *arguments: function(*arguments))

    lines = invoke_benchmark(scale, tmp_path, "cluster", "reduce", "score", "--images", 64, "--clusters", 80)

    results = {part: json.loads(result) for part, _, result in (line.partition(" ") for line in lines)}
    assert list(results) == ["cluster", "reduce", "score"]
    assert (results["cluster"]["clusters"], results["cluster"]["shards"]) == (80, 2)
    assert results["reduce"]["discovery_rows"] == results["cluster"]["rows"]
    (discovery_path,) = tmp_path.glob("64/stages/reduce-*/discovery.csv")
    image_ids = read_submission_csv(discovery_path, DISCOVERY_COLUMNS).image_ids
    assert set(image_ids) == {str(index) for index in range(64)}

    submission = read_submission_csv(tmp_path / scale.SUBMISSION_FILE_NAME, DISCOVERY_COLUMNS)
    assert results["score"]["clusters"] == len(np.unique(submission.cluster_ids))
    # An image has about 12 rows, and each has an object's box with probability 0.5.
    assert results["score"]["corloc"] > 0.95


def test_experiment_reproduces_run_scores_and_applies_variant(golden_run, golden_images):
    invoke_cli("undo", golden_run)
    truth_path = golden_images / "truth/discovery.json"
    known_class_names = list(LABELED_SHAPES)
    expected = score_files(golden_run / "discovery.csv", truth_path, known_class_names=known_class_names)
    options = ["--truth", truth_path, "--known", ",".join(known_class_names), "--seeds", 1]

    header, baseline, variant, objects, rows = invoke_benchmark(experiment, golden_run, "trim: 0, count: 14", *options)

    means = [float(mean) for mean in baseline.removeprefix("as run").split()[::3]]
    actual = dict(zip(header.split()[-len(means) :], means, strict=True))
    assert expected["novel_auc"] > 0
    assert actual == pytest.approx(
        {name: expected[name] * factor for name, factor in experiment.SCORE_FACTORS.items()}, abs=0.01
    )
    assert actual["clusters"] == 8
    assert variant.endswith("14.00 ± 0.00")
    assert "missed_small 0.0%" in objects
    assert rows.startswith("rows, as run with seed 0: right ")


def test_parse_variant_separates_parameters_from_settings():
    record = RunRecord(setting_values={"cluster": {"count": 8, "rows_per_image": 5}})
    variant = "whitening: 1, smoothing: 2, vote_power: 3, cut_discount: 4, agreement: 5, trim: 6, count: 14"

    parameters, settings = experiment.parse_variant(variant, record)

    assert parameters == ClusteringParameters(
        whitening=1, smoothing=2, vote_power=3, cut_discount=4, agreement=5, trim=6
    )
    assert settings == ClusterSettings(count=14, rows_per_image=5)

"""Options, and the errors that are known before any work starts."""

import pytest

import objdisc
from objdisc.cli.options import parse_cluster_ids
from objdisc.errors import InputError
from support.cli import invoke_cli
from support.runs import write_run_inputs


@pytest.fixture
def run_expecting_error(tmp_path, monkeypatch):
    """Run a command that must print one line, exit with 1 and create no run directory, and return that line."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        output = invoke_cli(*arguments, expect_success=False)
        (line,) = output.stderr.splitlines()
        assert output.returncode == 1
        assert not (tmp_path / "run").exists()
        return line

    return run_command


def test_version_is_printed():
    assert invoke_cli("--version").stdout == f"objdisc {objdisc.__version__}\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--images", "[no]where"], "[no]where does not exist"),
        (["--heldout", "truth"], "truth contains no images"),
        (["--images", "bad.json"], "is not an image"),
        (["--labeled", "bad.json"], "bad.json is not COCO JSON"),
        (["--labeled", "discovery"], "must contain VOC XML files, one COCO JSON"),
        (["--config", "missing.yaml"], "missing.yaml"),
        (["--clusters", 0], "cluster.count"),
        (["--clusters", 500, "--limit", 3], "fewer than 500 clusters"),
        (["--preset", "challenge", "--config", "dinov2.yaml"], "refuses these weights"),
        (["--preset", "challenge", "--config", "dinov2-embedder.yaml"], "refuses these weights"),
        (["--preset", "challenge", "--config", "owl.yaml"], "absent/model learnt from text"),
        (["--config", "full.yaml"], "train.full_clusters needs a trainable proposal generator"),
        (["--config", "resnet.yaml"], "needs trunk.weights"),
        (["--out", "other"], "would overwrite its discovery.csv"),
        (["--out", "bad.json"], "is a file"),
    ],
)
def test_run_refuses_invalid_option(tmp_path, run_expecting_error, options, message):
    valid_options = write_run_inputs(tmp_path, {}, labeled_count=1, discovery_count=1, heldout_count=1)
    dinov2 = "trunk: {name: vit_small_patch14_reg4_dinov2.lvd142m}"
    (tmp_path / "bad.json").write_text('{"images": [')
    (tmp_path / "dinov2.yaml").write_text(dinov2)
    (tmp_path / "dinov2-embedder.yaml").write_text(f"embedder:\n  {dinov2}")
    (tmp_path / "owl.yaml").write_text("proposals: {type: open_vocabulary, model: absent/model}")
    (tmp_path / "full.yaml").write_text("train: {full_clusters: [1]}")
    (tmp_path / "resnet.yaml").write_text("trunk: {name: resnet50.dino}")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/discovery.csv").write_text("a user's file")
    assert message in run_expecting_error("run", *valid_options, "--out", "run", *options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cluster", "--out", "run"], "needs --images"),
        (["extract", "--labeled", ".", "--out", "run"], "needs --images"),
        (["run", "--images", ".", "--out", "run"], "contains no images"),
        (["predict", ".", ".", "--out", "run"], "neither a finished run nor a detector"),
        (["predict", ".", "."], "no output was requested"),
        (["evaluate", ".", "."], "neither a finished run nor a detector"),
        (["report", "."], "not a finished run"),
        (["report", ".", "--compare", "."], "need --truth"),
        (["export", ".", "--out", "run"], "not a finished run"),
        (["undo", "run"], "not a finished run"),
        (["status", "run"], "not a run directory"),
        (["score", "--discovery", "a.csv", "--truth", "b.json"], "a.csv"),
        (["score", "--discovery", "a.csv", "--truth", "b.json", "--detection", "c.csv"], "must be given together"),
    ],
)
def test_command_refuses_invalid_arguments(run_expecting_error, arguments, message):
    assert message in run_expecting_error(*arguments)


def test_backbone_without_packaged_checkpoint_needs_labels(tmp_path, run_expecting_error):
    (tmp_path / "custom.safetensors").write_text("other weights")
    (tmp_path / "custom.yaml").write_text("trunk: {weights: custom.safetensors}")
    assert "give --labeled" in run_expecting_error(
        "base", "--out", "run", "--config", "custom.yaml", "--preset", "self_supervised"
    )


def test_cluster_ids_are_parsed_from_ranges():
    assert parse_cluster_ids("67-69, 0,68", 70) == [0, 67, 68, 69]


@pytest.mark.parametrize("option", ["", "70", "3-", "5-4", "-1", "zebra", "0-99999999999"])
def test_invalid_cluster_ids_are_refused(option):
    with pytest.raises(InputError, match="from 0 to 69"):
        parse_cluster_ids(option, 70)

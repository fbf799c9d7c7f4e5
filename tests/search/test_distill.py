import json
import sys

import pytest

from objdisc import Detector
from objdisc.data.synthetic import write_synthetic_dataset
from objdisc.run_store.completed_run import CompletedRun
from support.builders import save_json
from support.cli import invoke_cli, run_cli


def test_teach_refuses_reviewed_run(golden_run, golden_images, tiny_owlv2):
    options = ["--text", "cat", "--model", tiny_owlv2, "--out", golden_run]

    result = invoke_cli("teach", golden_images / "discovery", *options, expect_success=False)

    assert "would discard the review" in result.stderr
    assert not list(golden_run.glob("stages/teacher-*"))


@pytest.mark.slow
def test_teach_on_ray_trains_ineligible_detector(tmp_path):
    write_synthetic_dataset(tmp_path, labeled_count=0, discovery_count=12, heldout_count=1)
    run_path = tmp_path / "run"
    config_path = save_json(tmp_path / "settings.json", {"trunk": {"grid": 16}})
    prompts = ["--text", "red circle", "--text", "giraffe", "--text", "yellow star"]
    command = ["teach", tmp_path / "discovery", *prompts, "--preset", "challenge", "--config", config_path]
    script = (
        "from objdisc.search import batch; batch.MAX_IN_PROCESS_IMAGE_COUNT = 0; from objdisc.cli import main; main()"
    )

    result = run_cli(*command, "--out", run_path, launcher=(sys.executable, "-c", script))

    assert "no confident region of: giraffe" in result.stdout
    (marker_path,) = run_path.glob("stages/teacher-*/done.json")
    assert json.loads(marker_path.read_text())["workers"] == 1
    run = CompletedRun.load(run_path)
    assert run.record.to_json()["leaderboard_eligible"] is False
    assert run.detector_metadata.cluster_names == ["red circle", "yellow star"]
    detector = Detector.load(run_path)
    star_image_ids = set(run.discovery_table.image_ids[run.discovery_table.cluster_ids == 1])
    assert star_image_ids
    for image_id in star_image_ids:
        assert "yellow star" in detector(tmp_path / f"discovery/{image_id}.jpg", threshold=0.3).names
    assert invoke_cli(*command, "--out", run_path).stderr.count("already done") == 6
    assert "objdisc teach" in invoke_cli("reduce", "--out", run_path, expect_success=False).stderr

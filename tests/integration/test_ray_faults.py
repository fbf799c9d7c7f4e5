"""Runs on a local Ray. After any fault, a run gives the reference run's CSVs, and redoes only the work in flight."""

import ipaddress
import json
import os
import re
import shutil
import signal
import sys
from collections import Counter

import pytest

from support.builders import save_json
from support.cli import OBJDISC, invoke_cli, run_cli
from support.processes import get_process_tree, kill_processes, start_process, wait_for_exit
from support.runs import get_stage_path, read_csvs, read_record

pytestmark = pytest.mark.slow
ARTIFACT_MARKERS = r"/((?:extract|train|heldout)-)\w+/((?:heads-)?\d+)\.json"


@pytest.fixture
def command(reference_run, tmp_path):
    return ["run", *reference_run.options, "--out", tmp_path / "run"]


@pytest.fixture
def run_path(reference_run, tmp_path):
    """A copy of the reference run, at the output path of `command`."""
    return shutil.copytree(reference_run.path, tmp_path / "run")


def delete_stages(run_path, *stage_names):
    """Delete the stages' directories, and the held-out regions."""
    for path in (*(get_stage_path(run_path, name) for name in stage_names), *run_path.glob("stages/heldout-*")):
        shutil.rmtree(path)


def read_logs(run_path):
    return "".join(path.read_text() for path in sorted(run_path.glob("logs/*.log")))


def test_stages_use_every_worker(reference_run):
    stages = read_record(reference_run.path)["stages"]
    assert {stages[name]["workers"] for name in ("base", "extract", "train")} == {min(2, os.process_cpu_count())}


def test_actors_can_restart_without_the_object_store(reference_run):
    assert "restart will fail" not in reference_run.output.stderr


def test_local_run_listens_on_loopback_only(reference_run):
    listeners = json.loads((reference_run.data_directory / "listeners.json").read_text())

    for name in ("gcs_server", "raylet", "ray::RayTrainWorker", "ShardWriterActor"):
        assert any(name in command for command, _ in listeners), f"{name} was not observed"
    assert [(command, ip) for command, ip in listeners if not ipaddress.ip_address(ip).is_loopback] == []


def test_no_stage_opens_the_discovery_or_heldout_annotations(reference_run):
    directory = reference_run.data_directory
    opened_paths = (directory / "opened").read_text().splitlines()
    assert opened_paths.count(str(directory / "heldout/0.jpg")) >= 2  # by the driver and a worker, so both were traced
    input_paths = {
        path
        for path in opened_paths
        if path.startswith(str(directory)) and not path.startswith(str(reference_run.path))
    }
    expected = {str(directory / "labeled/labels.json"), str(directory / "settings.json")}
    assert {path for path in input_paths if ".json" in path} == expected


def test_no_stage_imports_an_open_vocabulary_model(reference_run):
    opened_paths = (reference_run.data_directory / "opened").read_text()
    assert "objdisc/models/embedders/" in opened_paths  # imports are traced
    assert not re.search("/transformers/|owlvit", opened_paths)
    # Planning imports these modules, which load no model.
    opened_names = set(re.findall(r"objdisc/models/open_vocabulary/(?:__pycache__/)?(\w+)", opened_paths))
    assert opened_names <= {"__init__", "checkpoint", "prompts"}


def test_run_resumes_after_the_driver_is_killed_in_each_stage(reference_run, command, faults, tmp_path):
    run_path = tmp_path / "run"
    patterns = {
        "base": r"commit .*/base-\w+/base.safetensors",
        "extract": r"commit .*/extract-\w+/000001.parquet",
        "cluster": r"commit .*/clusters.parquet",
        "train": r"commit .*/heads-000001.safetensors",
        "detect": r"commit .*/heldout-\w+/000000.parquet",
        "reduce": r"commit .*/reduce-\w+/detection.csv",
        "publishing": r"commit .*/run/detection.csv",
    }
    for step_name, pattern in patterns.items():
        faults.set_faults((pattern, "hang", 1))
        with start_process(*OBJDISC, *command, **faults.environment) as driver:
            faults.wait_until_triggered(driver)
            if step_name == "extract":
                assert "another run is using" in invoke_cli(*command, expect_success=False).stderr
                assert "extract  running at" in invoke_cli("status", run_path).stdout
            processes = get_process_tree(driver)
            agents = [process for process in processes if "Agent" in process.name()]  # they take a minute to exit
            driver.kill()
            assert not wait_for_exit(set(processes) - set(agents))
            kill_processes(agents)
        if step_name != "publishing":
            assert f"{step_name:8} stopped at" in invoke_cli("status", run_path).stdout
    invoke_cli(*command)
    assert read_csvs(run_path) == read_csvs(reference_run.path)
    assert read_record(run_path)["stages"]["base"]["resumed_at_step"] == 30
    assert set(Counter(faults.find_commits(ARTIFACT_MARKERS)).values()) == {1}
    assert invoke_cli("status", run_path).stdout.count("done in") == 6


def test_run_survives_worker_crashes_and_a_crashing_image(reference_run, command, faults, tmp_path):
    run_path = tmp_path / "run"
    faults.set_faults(
        (r"open .*/discovery/45.jpg", "kill", 99),
        (r"commit .*/base-\w+/base.safetensors", "kill", 1),
        (r"commit .*/extract-\w+/000000.parquet", "kill", 1),
        (r"commit .*/heads-000001.safetensors", "kill", 1),
        (r"open .*/heldout/5.jpg", "kill", 1),
    )
    run_cli(*command, **faults.environment)
    assert [len(faults.get_triggered_pids(index)) for index in range(5)] == [3, 1, 1, 1, 1]
    assert read_csvs(run_path) == read_csvs(reference_run.path)
    assert "45.jpg crashed its worker 2 times" in (run_path / "skipped.csv").read_text()
    assert len(faults.find_commits("checkpoint.json")) == 3  # no step was taken twice
    assert set(Counter(faults.find_commits(ARTIFACT_MARKERS)).values()) == {1}
    for message in ("training failed on", "after worker crash 1", "45.jpg crashed its worker"):
        assert message in read_logs(run_path)


def test_self_training_survives_worker_crashes(reference_run, run_path, faults, tmp_path):
    config = save_json(tmp_path / "tune.json", {"self_training": {"images": 8, "steps": 4}})
    faults.set_faults((r"open .*/discovery/0.jpg", "kill", 99), (r"commit .*/round-2.safetensors", "kill", 1))
    images_path = reference_run.data_directory / "discovery"
    options = ["--config", config, "--clusters", 14, "--images", images_path]
    run_cli("reduce", "--out", run_path, *options, **faults.environment)

    assert faults.find_commits(r"round-(\d).json") == ["1", "2"]
    assert "0.jpg crashed its worker" in (run_path / "skipped.csv").read_text()
    last_round = (get_stage_path(run_path, "extract") / "round-2.safetensors").read_bytes()
    initial, tuned = ((path / "detector/base.safetensors").read_bytes() for path in (reference_run.path, run_path))
    assert initial != tuned == last_round


def test_only_damaged_artifacts_are_rebuilt(reference_run, command, faults, run_path):
    os.truncate(get_stage_path(run_path, "extract") / "000001.parquet", 1000)
    (get_stage_path(run_path, "cluster") / "group-000000.parquet").unlink()
    os.truncate(get_stage_path(run_path, "train") / "heads-000000.safetensors", 0)
    (get_stage_path(run_path, "reduce") / "discovery.csv").unlink()
    assert invoke_cli("status", run_path).stdout.count(" damaged\n") == 4
    run_cli(*command, **faults.environment)
    assert read_csvs(run_path) == read_csvs(reference_run.path)
    assert faults.find_commits(ARTIFACT_MARKERS) == [("extract-", "000001"), ("train-", "heads-000000")]


def test_full_disk_gives_one_line_and_loses_nothing(reference_run, command, faults, run_path):
    delete_stages(run_path, "detect", "reduce")
    for pattern in (r"commit .*/heldout-\w+/000000", r"commit .*/submission.zip"):  # on a worker, then on the driver
        faults.set_faults((pattern, "disk_full", 99))
        output = run_cli(*command, expect_success=False, **faults.environment)
        assert "No space left" in output.stderr.splitlines()[-1]
        assert "Traceback" not in output.stderr
        assert "No space left" in invoke_cli("status", run_path).stdout
        assert read_csvs(run_path) == read_csvs(reference_run.path)
    assert re.search(r"a worker on node \w+ failed\nTraceback.*in write_shard", read_logs(run_path), re.DOTALL)
    assert not list(run_path.rglob("*.draft"))
    invoke_cli(*command)
    assert read_csvs(run_path) == read_csvs(reference_run.path)


@pytest.mark.parametrize(
    ("stage_name", "send_signal", "signal_number"),
    [("train", os.killpg, signal.SIGINT), ("detect", os.kill, signal.SIGTERM)],
)
def test_interrupt_exits_quietly_and_stops_ray(command, faults, run_path, stage_name, send_signal, signal_number):
    delete_stages(run_path, stage_name)
    faults.set_faults((r"commit .*/(train|heldout)-\w+/(heads-)?000000", "hang", 1))
    with start_process(*OBJDISC, *command, **faults.environment) as driver:
        faults.wait_until_triggered(driver)
        processes = get_process_tree(driver)
        send_signal(driver.pid, signal_number)
        assert not re.search("Traceback|SIGTERM", driver.communicate(timeout=120)[1])
        assert driver.returncode == 130
        assert not wait_for_exit(processes)


def test_input_error_on_a_worker_gives_one_line(command, tmp_path):
    (tmp_path / "wrong.safetensors").write_text("not weights")
    config = save_json(tmp_path / "wrong.json", {"trunk": {"weights": str(tmp_path / "wrong.safetensors")}})
    output = run_cli(*command, "--config", config, expect_success=False)
    assert "does not contain a vit_small" in output.stderr.splitlines()[-1]
    assert "Traceback" not in output.stderr


def test_run_completes_on_one_core(command, run_path):
    """Ray Data and Ray Train can deadlock when their workers hold every CPU."""
    delete_stages(run_path, "train", "detect", "reduce")
    script = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); import objdisc.__main__"
    run_cli(*command, launcher=(sys.executable, "-c", script))
    stages = read_record(run_path)["stages"]
    assert stages["train"]["workers"] == stages["detect"]["workers"] == 1
    assert stages["reduce"]["detection_rows"] > 0

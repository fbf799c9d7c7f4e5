"""Jobs that are submitted to a head node without CPUs for workers, with all files in S3."""

import json
import re
import shutil
import subprocess
import threading
from contextlib import chdir

import pytest

from objdisc.storage.files import copy_path, write_bytes
from objdisc.storage.paths import parse_path
from support.cli import invoke_cli
from support.ray_cluster import start_ray_cluster
from support.runbooks import find_cloud_commands, get_option_value
from support.runs import PROJECT_DIRECTORY, STAGE_NAMES, get_stage_path, read_csvs, read_record

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ray_cluster(s3_server):
    with start_ray_cluster() as ray_cluster:
        yield ray_cluster


@pytest.fixture
def options(reference_run, bucket):
    directory = reference_run.data_directory
    for name in ("labeled", "discovery", "heldout", "settings.json"):
        copy_path(directory / name, bucket / name)
    return [str(option).replace(str(directory), str(bucket)) for option in reference_run.options]


@pytest.fixture
def runbook_clone(reference_run, bucket, tmp_path):
    """The user's directory after the runbook's first step, which is run with the reference run's data and settings."""
    data_names = {
        "labeled": "VOCdevkit/VOC2007",
        "discovery": "train2014",
        "heldout": "val2017",
        "truth/discovery.json": "annotations/instances_train2014.json",
        "truth/heldout.json": "annotations/instances_val2017.json",
    }
    for name, official_name in data_names.items():
        copy_path(reference_run.data_directory / name, tmp_path / "data" / official_name)
    for *_, source, target in find_cloud_commands("aws s3 sync data/", bucket):
        copy_path(tmp_path / source, parse_path(target))
    ((*_, settings_uri),) = find_cloud_commands("aws s3 cp -", bucket)
    copy_path(reference_run.data_directory / "settings.json", parse_path(settings_uri))
    return tmp_path


def wait_for_job(job, expect_success=True):
    log = job.communicate(timeout=600)[0]
    assert (job.returncode == 0) == expect_success, log
    return log


def test_nodes_do_not_have_the_package(ray_cluster):
    output = subprocess.run(["python", "-c", "import ray, objdisc"], env=ray_cluster.environment, capture_output=True)
    assert b"No module named 'objdisc'" in output.stderr


def test_runbook_waits_for_nodes_and_survives_their_loss(ray_cluster, reference_run, runbook_clone, bucket, s3_server):
    (command,) = find_cloud_commands("jobs/run.py", bucket)
    run_path = parse_path(get_option_value(command, "--out"))
    job = ray_cluster.start_command(*command, "--preset", "self_supervised")  # the reference run's
    metrics = []

    def wait_for_request(pattern):
        was_requested = threading.Event()

        def watch_request(method, path):
            if re.search(pattern, f"{method} {path}"):
                was_requested.set()

        s3_server.should_fail = watch_request
        while not was_requested.wait(1):
            assert job.poll() is None, job.communicate()[0]
            metrics.append(ray_cluster.read_metrics())

    wait_for_request("stages/status.json")
    first_node = ray_cluster.add_node(cpus=1)
    second_node = ray_cluster.add_node(cpus=1)
    wait_for_request("P.* .*/checkpoint.json")
    ray_cluster.kill_node(first_node)  # permanently, during `base`
    wait_for_request("GET .*/train2014/40.jpg")
    ray_cluster.kill_node(second_node)  # the last node, during `extract`
    third_node = ray_cluster.add_node(cpus=2)
    wait_for_request("submission.zip")
    log = wait_for_job(job)
    ray_cluster.kill_node(third_node)

    assert "restart will fail" not in log
    assert read_csvs(run_path) == read_csvs(reference_run.path)
    assert invoke_cli("status", run_path).stdout.count("done in") == 6
    for *_, source, _ in find_cloud_commands(f"aws s3 cp {run_path}", bucket):
        assert parse_path(source).is_file()
    for *_, source, _ in find_cloud_commands(f"aws s3 sync {run_path}", bucket):
        assert (parse_path(source) / "index.html").is_file()
    ((_, *score_arguments),) = find_cloud_commands("objdisc score", bucket)
    with chdir(runbook_clone):
        assert "map50" in json.loads(invoke_cli(*score_arguments, "--json").stdout)
    metric_names = set(re.findall(r"^ray_objdisc_(\w+)\{", "".join(metrics), re.MULTILINE))
    assert metric_names >= {"progress", "images_per_second", "regions", "skipped_images", "training_loss"}
    assert re.search(r'^ray_objdisc_progress\{.*stage="extract".*\} 1', "".join(metrics), re.MULTILINE)


def test_stage_jobs_resume_after_a_storage_outage(ray_cluster, reference_run, options, bucket, s3_server):
    node = ray_cluster.add_node(cpus=2)
    run_path = bucket / "run"
    wait_for_job(ray_cluster.submit_job("base", *options, "--out", run_path))
    s3_server.should_fail = lambda method, path: path.endswith("/discovery/40.jpg")
    log = wait_for_job(ray_cluster.submit_job("extract", "--out", run_path), expect_success=False)
    assert re.search(r"^objdisc: .*40.jpg.*AWS Error", log, re.MULTILINE)
    s3_server.should_fail = lambda method, path: False
    (first_shard,) = run_path.rglob("extract-*/000000.parquet")
    for reused_count, stage_name in enumerate(STAGE_NAMES[1:], start=1):
        assert wait_for_job(ray_cluster.submit_job(stage_name, "--out", run_path)).count("already done") == reused_count
    ray_cluster.kill_node(node)

    assert read_csvs(run_path) == read_csvs(reference_run.path)
    assert (first_shard.parent / first_shard.name).stat() == first_shard.stat()
    stages = read_record(run_path)["stages"]
    assert stages["train"]["workers"] == 2
    assert stages["cluster"]["threads"] == read_record(reference_run.path)["stages"]["cluster"]["threads"]


def test_missing_gpu_times_out(ray_cluster, options, bucket):
    node = ray_cluster.add_node(cpus=2)
    write_bytes(bucket / "gpu.yaml", b"preset: self_supervised\nresources: {gpus: 1, wait_minutes: 0.05}")
    job = ray_cluster.submit_job("run", *options, "--config", bucket / "gpu.yaml", "--out", bucket / "run")
    log = wait_for_job(job, expect_success=False)
    ray_cluster.kill_node(node)
    assert "objdisc: no GPU became available within 0.05 minutes" in log


def test_output_in_the_job_directory_is_refused(ray_cluster, options):
    job = ray_cluster.submit_job("run", *options, "--out", "runs/a")
    assert "which it deletes" in wait_for_job(job, expect_success=False)


def test_work_is_placed_on_logical_gpus(ray_cluster, reference_run, tmp_path):
    run_path = shutil.copytree(reference_run.path, tmp_path / "run")
    shutil.rmtree(get_stage_path(run_path, "cluster"))
    node = ray_cluster.add_node(cpus=4, gpus=2)
    output = ray_cluster.run_driver(PROJECT_DIRECTORY / "tests/support/gpu_placement.py", run_path)
    ray_cluster.kill_node(node)

    assert output.returncode == 0, output.stderr
    results = json.loads(re.search("results: (.*)", output.stdout)[1])
    assert results["pool"] == [2, 2, 1]
    assert len(results["actor_gpus"]) == 2
    assert results["max_requested_gpus"] <= 2  # it requests none until it has measured busy nodes
    assert "restart will fail" not in output.stderr
    assert "a GPU that torch cannot use" in results["unusable_gpu"]
    assert "a worker cannot see /no/such/path" in results["missing_path"]
    assert results["task_gpu_count"] == 1
    assert results["task_error"] == "the task's error"
    cluster_result = read_record(run_path)["stages"]["cluster"]
    assert cluster_result["worker_gigabytes"] > 0
    assert cluster_result["clusters"] == read_record(reference_run.path)["stages"]["cluster"]["clusters"]

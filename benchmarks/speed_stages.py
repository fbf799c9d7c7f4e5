"""The cost of a completed run's stages: the parts `overhead`, `train` and `rerun`."""

import shutil
import tempfile
from pathlib import Path

from benchmarks.timing import OBJDISC_COMMAND, Measurement, measure_command, print_comparison
from objdisc.errors import InputError
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.directory import RunDirectory


def compute_ray_overhead(run_path: Path) -> float:
    """Return the fraction by which the recorded time of `extract` exceeds a worker's mean inference time."""
    from objdisc.execution.shards import InferenceShardMetadata  # imports torch

    run = CompletedRun.load(run_path)
    result = run.extract_result
    if not result.worker_count:
        raise InputError(f"overhead needs a run whose `extract` ran on Ray, but {run_path} records 0 workers")
    shards = map(run.stage_directories["extract"].get_shard, range(result.shard_count))
    inference_seconds = sum(shard.read_metadata(InferenceShardMetadata).seconds for shard in shards)
    return result.seconds / (inference_seconds / result.worker_count) - 1


def print_training_time(run_path: Path, round_count: int) -> None:
    """Print the time per cluster of `objdisc train`, on a copy of the run without that stage's output."""
    cluster_count = CompletedRun.load(run_path).cluster_result.cluster_count

    def measure_training() -> Measurement:
        with tempfile.TemporaryDirectory() as temporary_directory:
            copy_directory = Path(temporary_directory, "run")
            shutil.copytree(run_path, copy_directory, ignore=shutil.ignore_patterns("train-*", "report"))
            seconds = measure_command(*OBJDISC_COMMAND, "train", "--out", copy_directory).seconds
            result = RunDirectory(copy_directory).read_record().stages.train
        assert result is not None
        # With a single group of clusters, the driver trains and there is no worker.
        return Measurement(seconds, result.worker_gigabytes or result.driver_gigabytes).divide_time(cluster_count)

    print_comparison(f"train, per cluster of {cluster_count}", {}, {"objdisc train": measure_training}, round_count)


def print_rerun_time(run_path: Path, round_count: int) -> None:
    """Print the time of a command that finds every stage complete."""

    def measure_rerun() -> Measurement:
        return measure_command(*OBJDISC_COMMAND, "reduce", "--out", run_path)

    print_comparison("Rerun of a completed run", {}, {"objdisc reduce": measure_rerun}, round_count)

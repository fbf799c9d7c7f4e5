"""A driver for a Ray cluster with two logical GPUs. It prints where work ran, and reclusters the run in `argv[1]`."""

import json
import os
import sys
import time
from pathlib import Path

os.environ["RAY_DATA_MIN_GAP_BETWEEN_AUTOSCALING_REQUESTS"] = "1"  # read at import

import ray
from ray.data._internal.cluster_autoscaler import DefaultAutoscalingCoordinator

from objdisc.cli.app import app
from objdisc.config import ResourceSettings
from objdisc.errors import InputError
from objdisc.execution.base import GpuTask
from objdisc.execution.ray import resources
from objdisc.execution.ray.actor_pool import map_on_actors
from objdisc.execution.ray.gpu_task import run_gpu_task
from objdisc.progress import ignore_progress


class GpuReporter:
    def __call__(self, row):
        time.sleep(1)
        return {"gpu": str(ray.get_gpu_ids())}


def raise_input_error():
    raise InputError("the task's error")


def get_error_message(function, *arguments):
    try:
        function(*arguments)
    except InputError as error:
        return str(error)


def record_requested_gpu_counts():
    """Return a list that gets the GPU count of each request that Ray Data sends to the autoscaler."""
    gpu_counts = []
    request_resources = DefaultAutoscalingCoordinator.request_resources

    def record_request(coordinator, resources, **options):
        gpu_counts.append(sum(bundle.get("GPU", 0) for bundle in resources))
        request_resources(coordinator, resources, **options)

    DefaultAutoscalingCoordinator.request_resources = record_request
    return gpu_counts


def observe_placement():
    two_gpus = ResourceSettings(gpus=2)
    resources.wait_for_gpus(two_gpus, 2)
    pool = resources.fit_pool(resources.list_live_nodes(), 100)
    requested_gpu_counts = record_requested_gpu_counts()
    rows = map_on_actors("test", GpuReporter, (), 16, pool, two_gpus)
    results = {
        "pool": list(vars(pool).values()),
        "actor_gpus": sorted({row["gpu"] for row in rows}),
        "max_requested_gpus": max(requested_gpu_counts, default=0),
        "unusable_gpu": get_error_message(resources.wait_for_pool, ResourceSettings(), 100, []),
        "missing_path": get_error_message(
            resources.wait_for_pool, ResourceSettings(gpus=0), 100, [Path("/no/such/path")]
        ),
    }

    resources._check_worker_environment = lambda pool, required_paths: None  # torch cannot use a logical GPU
    counting_task = GpuTask(name="count", function=lambda: len(ray.get_gpu_ids()))
    results["task_gpu_count"] = run_gpu_task(counting_task, ResourceSettings(), ignore_progress)
    failing_task = GpuTask(name="fail", function=raise_input_error)
    results["task_error"] = get_error_message(run_gpu_task, failing_task, two_gpus, ignore_progress)
    return results


if __name__ == "__main__":
    with ray.init():
        print("results:", json.dumps(observe_placement()))
    app(["cluster", "--out", sys.argv[1]])

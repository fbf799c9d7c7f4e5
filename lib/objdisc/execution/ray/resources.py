"""Dividing a Ray cluster's processors among workers, and waiting for nodes."""

import logging
import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from objdisc.config import ResourceSettings
from objdisc.errors import InputError
from objdisc.execution.base import WorkerPoolSpec
from objdisc.storage.paths import StoragePath

if TYPE_CHECKING:
    import torch  # importing it would slow the probe task by seconds

logger = logging.getLogger(__name__)

MAX_CPU_WORKERS_PER_NODE = 8  # each holds its own torch and model, about 1 GB
MAX_SCALE_UP_MINUTES = 10  # how long present GPUs idle while the other requested ones start

type NodeResources = dict[str, float]


def list_live_nodes() -> list[NodeResources]:
    """Return the resources of each node that is alive."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def fit_pool(nodes: Sequence[NodeResources], max_workers: int, use_gpus: bool | None = None) -> WorkerPoolSpec:
    """Return the largest pool that fits on `nodes`: one worker per GPU, or else a few per node.

    Args:
        use_gpus: None uses GPUs if a node that can run workers has any.
    """
    if use_gpus is None:
        use_gpus = any(node.get("GPU") and node.get("CPU") for node in nodes)
    worker_count = 0
    cpu_shares = []
    for node in nodes:
        cpu_count = int(node.get("CPU", 0))
        node_workers = int(min(cpu_count, node.get("GPU", 0) if use_gpus else MAX_CPU_WORKERS_PER_NODE, max_workers))
        if node_workers:
            worker_count += node_workers
            cpu_shares.append(cpu_count // node_workers)
    return WorkerPoolSpec(min(max_workers, worker_count), min(cpu_shares, default=1), int(use_gpus))


def count_worker_slots(pool: WorkerPoolSpec, nodes: Sequence[NodeResources]) -> int:
    """Return how many workers of the pool's size fit on `nodes`."""
    return sum(
        int(min(node.get("CPU", 0) // pool.cpus_per_worker, node.get("GPU", 0) if pool.gpus_per_worker else math.inf))
        for node in nodes
    )


def make_timeout_error(pool: WorkerPoolSpec, resources: ResourceSettings) -> InputError:
    """Return the error for a pool whose nodes did not come within `resources.wait_minutes`."""
    return InputError(
        f"no {'GPU' if pool.gpus_per_worker else 'CPU'} became available within {resources.wait_minutes:g} minutes; "
        "check the Ray cluster's nodes and quota, or raise resources.wait_minutes"
    )


def initialize_worker(pool: WorkerPoolSpec) -> torch.device:
    """Set this worker's thread count and allocator, and return its device."""
    import torch

    from objdisc.backends.devices import configure_malloc

    configure_malloc()
    torch.set_num_threads(pool.cpus_per_worker)
    return torch.device("cuda" if pool.gpus_per_worker else "cpu")


def wait_for_gpus(resources: ResourceSettings, gpu_count: int) -> None:
    """Request `gpu_count` GPUs from the autoscaler, and return once the Ray cluster has them.

    If it has only some of them for `MAX_SCALE_UP_MINUTES`, or after `resources.wait_minutes`, return with a warning.

    Raises:
        InputError: if it has none after `resources.wait_minutes`.
    """
    # One group for each GPU, because an autoscaler adds no node for a group that exceeds its limits.
    requests = [placement_group([{"CPU": 1, "GPU": 1}]) for _ in range(gpu_count)]
    deadline = time.monotonic() + 60 * resources.wait_minutes
    try:
        while (pool := fit_pool(list_live_nodes(), gpu_count, use_gpus=True)).worker_count < gpu_count:
            if pool.worker_count:
                deadline = min(deadline, time.monotonic() + 60 * MAX_SCALE_UP_MINUTES)
            if time.monotonic() > deadline:
                if not pool.worker_count:
                    raise make_timeout_error(pool, resources)
                logger.warning("continuing with %d of the %d requested GPUs", pool.worker_count, gpu_count)
                return
            time.sleep(1)
    finally:
        for request in requests:
            remove_placement_group(request)


def wait_for_pool(
    resources: ResourceSettings, task_count: int, required_paths: Sequence[StoragePath]
) -> WorkerPoolSpec:
    """Return the pool for the current nodes, once a worker can start and can read `required_paths`."""
    max_workers = resources.get_max_workers(task_count)
    use_gpus = None if resources.gpus is None else resources.gpus > 0
    deadline = time.monotonic() + 60 * resources.wait_minutes
    while True:
        pool = fit_pool(list_live_nodes(), max_workers, use_gpus)
        # A pending task is also what makes an autoscaler add a node.
        probe = ray.remote(_check_worker_environment).options(
            num_cpus=pool.cpus_per_worker, num_gpus=pool.gpus_per_worker, name="wait for a worker"
        )
        probe_result = probe.remote(pool, required_paths)
        while True:
            is_ready = bool(ray.wait([probe_result], timeout=1)[0])
            if fit_pool(list_live_nodes(), max_workers, use_gpus) != pool:  # a node joined or left
                ray.cancel(probe_result)
                break
            if is_ready:
                error_message = ray.get(probe_result)
                if error_message:
                    raise InputError(error_message)
                return pool
            if time.monotonic() > deadline:
                raise make_timeout_error(pool, resources)


def _check_worker_environment(pool: WorkerPoolSpec, required_paths: Sequence[StoragePath]) -> str | None:
    """Return the reason why this worker cannot run a job, if there is one."""
    for path in required_paths:
        if not path.exists():
            return f"a worker cannot see {path}; use s3:// or a disk that every node mounts"
    if pool.gpus_per_worker:
        import torch

        if not torch.cuda.is_available():
            return "Ray gave a worker a GPU that torch cannot use; check the driver, or set resources.gpus to 0"
    return None

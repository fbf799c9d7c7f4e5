"""Running a `TrainingJob` on Ray Train, and again on the remaining workers after a failure."""

import functools
import logging
import os
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import ray.train
import ray.train.torch
import torch
from ray.train.v2.api.config import FailureConfig, RunConfig  # mypy resolves `ray.train`'s to those of Train v1

from objdisc.backends.gpu_visibility import HIDDEN_GPUS_ENVIRONMENT
from objdisc.config import ResourceSettings
from objdisc.data.images import ImageRecord
from objdisc.execution.base import TrainingJob, WorkerContext, WorkerPoolSpec, get_peak_gigabytes
from objdisc.execution.ray.loopback import LoopbackTorchConfig
from objdisc.execution.ray.monitor import WorkerMonitor
from objdisc.execution.ray.resources import initialize_worker, wait_for_gpus, wait_for_pool
from objdisc.execution.ray.session import is_on_ray_cluster
from objdisc.progress import ProgressCallback
from objdisc.storage.paths import StoragePath, to_arrow_path

logger = logging.getLogger(__name__)

MAX_CONSECUTIVE_FAILURES = 6  # with no progress between them


@dataclass(frozen=True)
class _ProgressReport:
    completed: int
    total: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class _RayWorkerContext:
    rank: int
    world_size: int
    device: torch.device
    monitor: WorkerMonitor[_ProgressReport]

    def report_progress(self, completed: int, total: int, /, **metrics: float) -> None:
        self.monitor.send_report(
            _ProgressReport(completed, total, {"worker_gigabytes": get_peak_gigabytes(), **metrics})
        )

    def distribute_module(self, module: torch.nn.Module) -> torch.nn.Module:
        replica: torch.nn.Module = ray.train.torch.prepare_model(module)
        return replica

    def find_crashing_images(
        self, images: Sequence[ImageRecord], process_image: Callable[[ImageRecord], object]
    ) -> dict[str, str]:
        return self.monitor.find_crashing_images(images, process_image)


def run_training(job: TrainingJob, resources: ResourceSettings, progress: ProgressCallback) -> int:
    """Run the job on the largest allowed number of workers that fits, and return that number."""
    if resources.gpus and is_on_ray_cluster():  # a node that joins after the start cannot take part
        max_workers = resources.get_max_workers(max(job.allowed_world_sizes))
        wait_for_gpus(resources, _select_world_size(job, max_workers))
    monitor = WorkerMonitor[_ProgressReport]()
    reported_values: set[int] = set()
    failure_count = 0

    def handle_report(report: _ProgressReport) -> None:
        nonlocal failure_count
        if report.completed not in reported_values:
            reported_values.add(report.completed)
            failure_count = 0
        progress(report.completed, report.total, **report.metrics)

    cpus_per_worker = None
    while True:
        pool = wait_for_pool(resources, max(job.allowed_world_sizes), job.required_paths)
        # A retry never gets more threads, which would round differently.
        cpus_per_worker = min(cpus_per_worker or pool.cpus_per_worker, pool.cpus_per_worker)
        # Repeated failures halve the pool, because other jobs may hold some of its slots.
        max_world_size = max(1, pool.worker_count >> max(0, failure_count - 1))
        world_size = _select_world_size(job, max_world_size)
        pool = replace(pool, worker_count=world_size, cpus_per_worker=cpus_per_worker)
        run_worker = functools.partial(_run_worker, job.function, pool, monitor)
        trainer = _build_trainer(run_worker, pool, job.output_directory.path)
        try:
            monitor.supervise(trainer.fit, pool, resources, handle_report)
        except ray.train.TrainingFailedError as error:
            failure_count += 1
            logger.warning(
                "training failed on %d workers (consecutive failure %d): %s", world_size, failure_count, error
            )
            if failure_count == MAX_CONSECUTIVE_FAILURES:
                raise
        else:
            return world_size


def _select_world_size(job: TrainingJob, max_world_size: int) -> int:
    return max(size for size in job.allowed_world_sizes if size <= max_world_size)


def _run_worker(
    function: Callable[[WorkerContext], None], pool: WorkerPoolSpec, monitor: WorkerMonitor[_ProgressReport]
) -> None:
    initialize_worker(pool)
    rank = ray.train.get_context().get_world_rank()
    with monitor.forward_errors_to_driver():
        function(_RayWorkerContext(rank, pool.worker_count, ray.train.torch.get_device(), monitor))


def _build_trainer(
    run_worker: Callable[[], None], pool: WorkerPoolSpec, directory: StoragePath
) -> ray.train.torch.TorchTrainer:
    os.environ["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"  # an extra process, for warnings that no job reads
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.5"  # also the delay until the end of a job is noticed
    filesystem, storage_path = to_arrow_path(directory)
    return ray.train.torch.TorchTrainer(
        lambda: run_worker(),
        torch_config=None if is_on_ray_cluster() else LoopbackTorchConfig(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=pool.worker_count,
            use_gpu=bool(pool.gpus_per_worker),
            resources_per_worker={"CPU": pool.cpus_per_worker, "GPU": pool.gpus_per_worker},
        ),
        run_config=RunConfig(  # type: ignore[arg-type]
            name=f".{directory.name}-{uuid.uuid4().hex[:6]}",  # Ray would resume a run whose name it has seen
            storage_path=storage_path,
            storage_filesystem=filesystem,
            # Ray leaves a node's GPUs visible to a worker that requested none.
            worker_runtime_env=None if pool.gpus_per_worker else {"env_vars": HIDDEN_GPUS_ENVIRONMENT},
            # Ray would retry with the same number of workers, whether or not their nodes return.
            failure_config=FailureConfig(controller_failure_limit=0, max_preemption_failures=0),
        ),
    )

"""Running a `BatchInferenceJob` on a pool of Ray Data actors."""

import functools
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from objdisc.config import ResourceSettings
from objdisc.errors import InputError
from objdisc.execution.base import BatchInferenceJob, InferenceResult, WorkerPoolSpec, get_peak_gigabytes
from objdisc.execution.ray.actor_pool import map_on_actors
from objdisc.execution.ray.monitor import WorkerMonitor
from objdisc.execution.ray.resources import initialize_worker, wait_for_pool
from objdisc.execution.shards import (
    InferenceShardMetadata,
    ShardWriter,
    TaskResult,
    group_shards_into_tasks,
    summarize_shards,
)
from objdisc.progress import ProgressCallback
from objdisc.storage.artifacts import find_incomplete_indices
from objdisc.storage.files import map_in_threads

logger = logging.getLogger(__name__)

MAX_CRASHES_PER_TASK = 21


@dataclass(frozen=True)
class _TaskReport:
    task_index: int
    result: TaskResult
    peak_gigabytes: float


def run_batch_inference(
    job: BatchInferenceJob, resources: ResourceSettings, progress: ProgressCallback
) -> InferenceResult:
    """Write the job's missing or damaged shards, and return the totals over all shards."""
    shards = job.list_shards()
    incomplete_indices = find_incomplete_indices(shards)
    if not incomplete_indices:
        return summarize_shards(job, worker_count=0)
    complete_shards = [shards[index] for index in set(range(len(shards))) - set(incomplete_indices)]
    complete_metadata = map_in_threads(lambda shard: shard.read_metadata(InferenceShardMetadata), complete_shards)
    aggregator = _ProgressAggregator(complete_metadata, len(job.images), progress)
    monitor = WorkerMonitor[_TaskReport]()

    # Sized for the whole job, because a resumed shard would round differently with another thread count.
    pool = wait_for_pool(resources, len(shards), job.required_paths)
    gpu_count = (resources.gpus or pool.worker_count) if pool.gpus_per_worker else 0
    tasks = group_shards_into_tasks(incomplete_indices, gpu_count)
    pool = replace(pool, worker_count=min(pool.worker_count, len(tasks)))
    monitor.share_value((job, tasks))  # too large for constructor arguments
    actor_arguments = (pool, resources, monitor)
    run_job = functools.partial(map_on_actors, job.name, ShardWriterActor, actor_arguments, len(tasks), pool, resources)
    monitor.supervise(run_job, pool, resources, aggregator.add_report)
    return summarize_shards(job, pool.worker_count)


@dataclass
class ShardWriterActor:
    """Writes shards. It decodes its own images, so no other task needs a CPU and no pixels cross the network."""

    pool: WorkerPoolSpec
    resources: ResourceSettings
    monitor: WorkerMonitor[_TaskReport]

    def __post_init__(self) -> None:
        self.job, self.tasks = self.monitor.get_shared_value()

    def __call__(self, row: dict[str, int]) -> dict[str, int]:
        with self.monitor.forward_errors_to_driver():
            self._run_task(row["task"])
        return row

    @functools.cached_property
    def _writer(self) -> ShardWriter:
        # Built within a task, where its errors reach the driver and its crashes are counted.
        return ShardWriter(self.job, initialize_worker(self.pool), self.resources, self.pool.worker_count)

    def _run_task(self, task_index: int) -> None:
        images = self.job.get_shard_images(self.tasks[task_index])
        crash_count = self.monitor.start_attempt(task_index)
        if crash_count > MAX_CRASHES_PER_TASK:
            raise InputError(
                f"{crash_count} workers crashed on the task that starts at {images[0].path}; see their logs"
            )
        writer = self._writer
        skip_reasons = {}
        if crash_count:
            logger.warning("retrying the task that starts at %s after worker crash %d", images[0].path, crash_count)
            skip_reasons = self.monitor.find_crashing_images(images, lambda image: writer.predict([image], {}))
        result = writer.write_shards(self.tasks[task_index], skip_reasons)
        self.monitor.send_report(_TaskReport(task_index, result, get_peak_gigabytes()))


class _ProgressAggregator:
    """Sums the actors' reports into the job's progress."""

    def __init__(
        self, complete_shards: Sequence[InferenceShardMetadata], total_image_count: int, progress: ProgressCallback
    ) -> None:
        self._total_image_count = total_image_count
        self._progress = progress
        self._resumed_image_count = sum(shard.image_count for shard in complete_shards)
        self._new_image_count = 0
        self._row_count = sum(shard.row_count for shard in complete_shards)
        self._skipped_image_count = sum(len(shard.skip_reasons) for shard in complete_shards)
        self._counted_tasks: set[int] = set()
        self._start_time = math.inf

    def add_report(self, report: _TaskReport) -> None:
        if report.task_index not in self._counted_tasks:  # an actor can die just after it reports
            self._counted_tasks.add(report.task_index)
            self._new_image_count += report.result.image_count
            self._row_count += report.result.row_count
            self._skipped_image_count += report.result.skipped_image_count
        self._start_time = min(self._start_time, time.monotonic() - report.result.seconds)
        self._progress(
            self._resumed_image_count + self._new_image_count,
            self._total_image_count,
            images_per_second=self._new_image_count / (time.monotonic() - self._start_time),
            regions=self._row_count,
            skipped_images=self._skipped_image_count,
            worker_gigabytes=report.peak_gigabytes,
        )

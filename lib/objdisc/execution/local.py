"""The in-process executor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from objdisc.config import ResourceSettings
from objdisc.data.images import ImageRecord
from objdisc.errors import InputError
from objdisc.execution.base import (
    IMAGES_PER_SHARD,
    BatchInferenceJob,
    GpuTask,
    InferenceResult,
    TrainingJob,
    WorkerPoolSpec,
    get_peak_gigabytes,
)
from objdisc.progress import ProgressCallback, ignore_progress
from objdisc.storage.artifacts import find_incomplete_indices
from objdisc.storage.paths import StoragePath

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class LocalExecutor:
    """Runs jobs in this process, on one device. It resumes from stored work, but cannot survive a crashing image.

    Attributes:
        owns_process: true if this executor does all of a command's work. It then tunes the process-wide allocator, and
            insists on a GPU if `resources.gpus` does.
    """

    resources: ResourceSettings
    owns_process: bool = False

    def run_inference(self, job: BatchInferenceJob, progress: ProgressCallback) -> InferenceResult:
        from objdisc.execution.shards import ShardWriter, group_shards_into_tasks, summarize_shards  # imports torch

        incomplete_indices = find_incomplete_indices(job.list_shards())
        if incomplete_indices:
            device = self._initialize_device()
            writer = ShardWriter(job, device, self.resources, worker_count=1)
            for shard_indices in group_shards_into_tasks(incomplete_indices, gpu_count=int(device.type == "cuda")):
                progress(shard_indices[0] * IMAGES_PER_SHARD, len(job.images))
                writer.write_shards(shard_indices, {})
            progress(len(job.images), len(job.images), worker_gigabytes=get_peak_gigabytes())
        return summarize_shards(job, worker_count=0)

    def run_training(self, job: TrainingJob, progress: ProgressCallback) -> int:
        job.function(LocalWorkerContext(self._initialize_device(), progress))
        return 0

    def run_gpu_task[Result](self, task: GpuTask[Result], progress: ProgressCallback) -> Result:
        return task.function()

    def wait_for_workers(self, task_count: int, required_paths: Sequence[StoragePath]) -> WorkerPoolSpec:
        import torch

        return WorkerPoolSpec(1, torch.get_num_threads(), int(self._initialize_device().type == "cuda"))

    def create_metrics_callback(self, stage_name: str) -> ProgressCallback:
        return ignore_progress

    def _initialize_device(self) -> torch.device:
        import torch

        from objdisc.backends.devices import configure_malloc, get_default_device

        device = torch.device("cpu") if self.resources.gpus == 0 else get_default_device()
        if self.owns_process:
            if self.resources.gpus and device.type == "cpu":
                raise InputError(f"resources.gpus is {self.resources.gpus}, but torch finds no GPU on this machine")
            configure_malloc()
        return device


@dataclass(frozen=True)
class LocalWorkerContext:
    """The context of the only worker, which is this process."""

    device: torch.device
    progress: ProgressCallback = ignore_progress
    rank: int = 0
    world_size: int = 1

    def report_progress(self, completed: int, total: int, /, **metrics: float) -> None:
        self.progress(completed, total, **metrics)

    def distribute_module(self, module: torch.nn.Module) -> torch.nn.Module:
        return module

    def find_crashing_images(
        self, images: Sequence[ImageRecord], process_image: Callable[[ImageRecord], object]
    ) -> dict[str, str]:
        return {}  # a crash would end this process

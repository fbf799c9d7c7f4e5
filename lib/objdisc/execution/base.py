"""The executor interface and the jobs that it runs. Importing this module imports neither torch nor Ray."""

import math
import resource
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Protocol

from pydantic import Field

from objdisc.data.images import ImageRecord
from objdisc.progress import ProgressCallback
from objdisc.storage.artifacts import Artifact, ArtifactDirectory
from objdisc.storage.paths import StoragePath
from objdisc.storage.records import OpenRecord

if TYPE_CHECKING:
    import torch

    from objdisc.models.image_batch import ImagePredictor

IMAGES_PER_SHARD = 32


@dataclass(frozen=True, kw_only=True)
class BatchInferenceJob:
    """One pass of a model over images, written as one Parquet shard per `IMAGES_PER_SHARD` images.

    Attributes:
        build_predictor: called once on each worker. It must be picklable.
        required_paths: a sample of the paths that every worker must be able to read.
        first_image_index: the image index that the shards give to `images[0]`.
        previous_image_count: images that earlier jobs processed. They count when the failure rate is checked.
    """

    name: str
    images: Sequence[ImageRecord]
    build_predictor: Callable[[torch.device], ImagePredictor]
    output_directory: ArtifactDirectory
    required_paths: Sequence[StoragePath] = ()
    first_image_index: int = 0
    previous_image_count: int = 0

    def list_shards(self) -> list[Artifact]:
        """Return all of the job's shards, whether or not they have been written."""
        shard_count = math.ceil(len(self.images) / IMAGES_PER_SHARD)
        return [self.output_directory.get_shard(index) for index in range(shard_count)]

    def get_shard_images(self, shard_indices: Sequence[int]) -> list[ImageRecord]:
        """Return the images of the given shards, in order."""
        starts = (index * IMAGES_PER_SHARD for index in shard_indices)
        return [image for start in starts for image in self.images[start : start + IMAGES_PER_SHARD]]


class InferenceResult(OpenRecord):
    """The totals of a complete `BatchInferenceJob`."""

    image_count: Annotated[int, Field(alias="images")] = 0
    row_count: Annotated[int, Field(alias="rows")] = 0
    shard_count: Annotated[int, Field(alias="shards")] = 0
    skip_reasons: Annotated[dict[str, str], Field(alias="skipped")] = {}  # by image id
    device: str = ""
    worker_count: Annotated[int, Field(alias="workers")] = 0  # 0 if no separate worker ran


class WorkerContext(Protocol):
    """What a training function knows of its worker."""

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    def report_progress(self, completed: int, total: int, /, **metrics: float) -> None:
        """Send progress to the driver. A new value of `completed` resets the count of consecutive failures."""

    def distribute_module(self, module: torch.nn.Module) -> torch.nn.Module:
        """Wrap `module` so that its gradients are averaged over all workers."""

    def find_crashing_images(
        self, images: Sequence[ImageRecord], process_image: Callable[[ImageRecord], object]
    ) -> dict[str, str]:
        """Return a skip reason, by image id, for each image on which `process_image` keeps crashing the worker."""


@dataclass(frozen=True, kw_only=True)
class TrainingJob:
    """A function that runs on several workers at once.

    Attributes:
        function: called on each worker, and called again after a failure, so it must resume its own work. It must be
            picklable.
        allowed_world_sizes: the executor uses the largest that fits. It must include 1.
        required_paths: a sample of the paths that every worker must be able to read.
    """

    function: Callable[[WorkerContext], None]
    output_directory: ArtifactDirectory
    allowed_world_sizes: Sequence[int] = (1,)
    required_paths: Sequence[StoragePath] = ()


@dataclass(frozen=True, kw_only=True)
class GpuTask[Result]:
    """One call of a function that is faster on a machine with a GPU.

    Attributes:
        function: called again from the start if its worker dies. It and its result must be picklable.
        required_paths: a sample of the paths that the worker must be able to read.
    """

    name: str
    function: Callable[[], Result]
    required_paths: Sequence[StoragePath] = ()


@dataclass(frozen=True)
class WorkerPoolSpec:
    worker_count: int
    cpus_per_worker: int
    gpus_per_worker: int


class Executor(Protocol):
    """Runs jobs, in this process or on Ray's workers."""

    def run_inference(self, job: BatchInferenceJob, progress: ProgressCallback) -> InferenceResult:
        """Write the job's missing or damaged shards, and return the totals over all shards."""

    def run_training(self, job: TrainingJob, progress: ProgressCallback) -> int:
        """Run the job to completion. Return the number of separate workers, which is 0 in this process."""

    def run_gpu_task[Result](self, task: GpuTask[Result], progress: ProgressCallback) -> Result:
        """Return the task's result. It runs on a Ray cluster's GPU worker, or else in this process."""

    def wait_for_workers(self, task_count: int, required_paths: Sequence[StoragePath]) -> WorkerPoolSpec:
        """Return the workers that `task_count` tasks would get, once one of them can start."""

    def create_metrics_callback(self, stage_name: str) -> ProgressCallback:
        """Return a callback that exports a stage's progress to the executor's monitoring system, if it has one."""


def get_peak_gigabytes(process_group: int = resource.RUSAGE_SELF) -> float:
    """Return the peak resident memory of this process, or of its largest child for `RUSAGE_CHILDREN`."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return round(resource.getrusage(process_group).ru_maxrss * bytes_per_unit / 1e9, 2)

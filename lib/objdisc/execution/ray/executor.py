"""The executor that runs jobs on Ray.

Ray reads its environment variables at import, so the modules that import it are imported after the session starts.
"""

from collections.abc import Sequence
from contextlib import ExitStack

from objdisc.config import ResourceSettings
from objdisc.execution.base import BatchInferenceJob, GpuTask, InferenceResult, TrainingJob, WorkerPoolSpec
from objdisc.execution.ray.session import is_on_ray_cluster, open_ray_session
from objdisc.progress import ProgressCallback, ignore_progress
from objdisc.storage.paths import StoragePath


class RayExecutor:
    """Runs inference on Ray Data and training on Ray Train. It starts or joins Ray on first use."""

    def __init__(self, resources: ResourceSettings, uses_object_storage: bool) -> None:
        self._resources = resources
        self._uses_object_storage = uses_object_storage
        self._session: ExitStack | None = None

    def run_inference(self, job: BatchInferenceJob, progress: ProgressCallback) -> InferenceResult:
        self._start_session()
        from objdisc.execution.ray.batch_inference import run_batch_inference

        return run_batch_inference(job, self._resources, progress)

    def run_training(self, job: TrainingJob, progress: ProgressCallback) -> int:
        self._start_session()
        from objdisc.execution.ray.training import run_training

        return run_training(job, self._resources, progress)

    def run_gpu_task[Result](self, task: GpuTask[Result], progress: ProgressCallback) -> Result:
        if self._resources.gpus == 0 or not is_on_ray_cluster():  # a local Ray has no GPU that the driver lacks
            return task.function()
        self._start_session()
        from objdisc.execution.ray.gpu_task import run_gpu_task

        return run_gpu_task(task, self._resources, progress)

    def wait_for_workers(self, task_count: int, required_paths: Sequence[StoragePath]) -> WorkerPoolSpec:
        self._start_session()
        from objdisc.execution.ray.resources import wait_for_pool

        return wait_for_pool(self._resources, task_count, required_paths)

    def create_metrics_callback(self, stage_name: str) -> ProgressCallback:
        if not is_on_ray_cluster():  # a local Ray serves no metrics
            return ignore_progress
        self._start_session()
        from objdisc.execution.ray.metrics import create_gauge_callback

        return create_gauge_callback(stage_name)

    def close(self) -> None:
        """Disconnect from Ray, and stop it if this executor started it."""
        if self._session:
            self._session.close()

    def _start_session(self) -> None:
        if self._session is None:
            self._session = ExitStack()
            self._session.enter_context(open_ray_session(self._uses_object_storage))

"""Running a `GpuTask` on one of a Ray cluster's GPU workers."""

from collections.abc import Callable
from typing import Any

import ray

from objdisc.config import ResourceSettings
from objdisc.execution.base import GpuTask, get_peak_gigabytes
from objdisc.execution.ray.monitor import WorkerMonitor
from objdisc.execution.ray.resources import fit_pool, list_live_nodes, wait_for_pool
from objdisc.progress import ProgressCallback


def run_gpu_task[Result](task: GpuTask[Result], resources: ResourceSettings, progress: ProgressCallback) -> Result:
    """Run the task on a worker if a GPU is requested or present, and otherwise in this process."""
    if not (resources.gpus or fit_pool(list_live_nodes(), max_workers=1).gpus_per_worker):
        return task.function()
    pool = wait_for_pool(resources, 1, task.required_paths)
    monitor = WorkerMonitor[float]()
    # Ray runs the task again if its worker or its node dies.
    remote_task: Any = ray.remote(_run_on_worker).options(
        num_cpus=pool.cpus_per_worker, num_gpus=pool.gpus_per_worker, name=task.name
    )
    reference: ray.ObjectRef[Result] = remote_task.remote(task.function, monitor)
    return monitor.supervise(
        lambda: ray.get(reference), pool, resources, lambda gigabytes: progress(1, 1, worker_gigabytes=gigabytes)
    )


def _run_on_worker[Result](function: Callable[[], Result], monitor: WorkerMonitor[float]) -> Result:
    with monitor.forward_errors_to_driver():
        result = function()
    monitor.send_report(get_peak_gigabytes())
    return result

"""Choosing an executor from the settings."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext

from objdisc.backends.gpu_visibility import hide_gpus
from objdisc.config import ResourceSettings
from objdisc.execution.base import Executor
from objdisc.execution.local import LocalExecutor
from objdisc.execution.ray.executor import RayExecutor
from objdisc.storage.paths import StoragePath, is_remote


@contextmanager
def open_executor(resources: ResourceSettings, storage_paths: Sequence[StoragePath]) -> Iterator[Executor]:
    """Yield the executor that `resources.executor` selects. Ray starts with the first job that needs it.

    If `resources.gpus` is 0, the GPUs are hidden during the block, also from the work that is done outside of jobs.

    Args:
        storage_paths: a sample of the paths that jobs will use. Workers get credentials only if one is remote.
    """
    with hide_gpus() if resources.gpus == 0 else nullcontext():
        match resources.executor:
            case "local":
                yield LocalExecutor(resources, owns_process=True)
            case "ray":
                with closing(RayExecutor(resources, any(map(is_remote, storage_paths)))) as executor:
                    yield executor

"""Starting or joining Ray. Importing this module imports neither Ray nor numpy."""

import logging
import os
import secrets
import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import objdisc
from objdisc.errors import InputError
from objdisc.storage.paths import StoragePath

logger = logging.getLogger(__name__)

OBJECT_STORE_BYTES = 2**29  # jobs pass paths, not pixels

_OFFLINE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name: stay on loopback, and look up no route
}
# Ray would store a token in the temporary home directory, and then cache it for the whole process.
_AUTH_TOKEN = secrets.token_hex()


def is_on_ray_cluster() -> bool:
    """Return whether this process was given a Ray cluster to join, as `ray job submit` does."""
    return bool(os.environ.get("RAY_ADDRESS"))


def remove_driver_thread_limit() -> None:
    """Undo Ray's one-thread limit on a job's driver. Call it before importing numpy, Faiss or torch."""
    if is_on_ray_cluster() and os.environ.get("OMP_NUM_THREADS") == "1":
        del os.environ["OMP_NUM_THREADS"]


def validate_persistent_path(path: StoragePath) -> None:
    """Raise `InputError` if `path` is in a Ray job's working directory, which Ray deletes."""
    if "runtime_resources" in path.parts and "working_dir_files" in path.parts:
        raise InputError(
            f"{path} is in Ray's copy of the working directory, which it deletes; make --out absolute or a URI"
        )


@contextmanager
def use_offline_environment(uses_object_storage: bool = False) -> Iterator[None]:
    """Disable a local Ray's network requests during a block. Ray reads some switches at import, so import it inside."""
    from huggingface_hub.constants import HF_HOME

    original_environment = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="objdisc-home-") as home:
        # A head node probes cloud metadata addresses unless this file is in its home directory.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        if uses_object_storage:  # workers need the driver's credentials
            for name in (".aws", ".config"):
                Path(home, name).symlink_to(Path.home() / name)
        else:
            os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        user_base = os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local"))
        os.environ.update(_OFFLINE_ENVIRONMENT, HOME=home, HF_HOME=HF_HOME, PYTHONUSERBASE=user_base)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(original_environment)


@contextmanager
def open_ray_session(uses_object_storage: bool = False) -> Iterator[None]:
    """Join the Ray cluster that this job was submitted to, or else run a local Ray for the duration of a block."""
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # or a thread that outlives an interrupted session starts a new Ray
    if is_on_ray_cluster():
        with _connect():
            yield
        return
    # Workers import the package from the same path as the driver, whether or not it is installed.
    import_paths = filter(None, [str(Path(objdisc.__file__).parents[1]), os.environ.get("PYTHONPATH")])
    with use_offline_environment(uses_object_storage):
        os.environ["PYTHONPATH"] = os.pathsep.join(import_paths)
        os.environ.setdefault("RAY_AUTH_TOKEN", _AUTH_TOKEN)
        cpu_count = _count_usable_cpus()
        with _connect(
            address="local", num_cpus=cpu_count, include_dashboard=False, object_store_memory=OBJECT_STORE_BYTES
        ):
            yield


@contextmanager
def _connect(**init_options: Any) -> Iterator[None]:
    import ray

    context: Any = ray.init(logging_level=logging.ERROR, log_to_driver=False, **init_options)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # treat `ray job stop` as Ctrl-C, not as a crash
    try:
        logger.info("Ray's own logs are in %s/logs on each node", context.address_info["session_dir"])
        yield
    finally:
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)  # an interrupted job would report that Ray is gone
        ray.shutdown()


def _count_usable_cpus() -> int:
    from ray._private.utils import get_num_cpus

    # Ray sees a container's quota, but not `taskset`; Python sees the reverse.
    return max(1, min(int(get_num_cpus()), os.process_cpu_count() or 1))

"""A torch process group for a local Ray, whose workers listen on loopback only.

Ray Train's own rendezvous uses torch's `TCPStore`, which binds every interface whatever address it is given, and has no
authentication. Workers on one machine can use a file instead.
"""

import os
import sys
import uuid
from pathlib import Path
from typing import Any

import ray
from ray.train.torch.config import (
    TorchConfig,
    _set_torch_distributed_env_vars,
    _setup_torch_process_group,
    _TorchBackend,
)

_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
# Gloo would listen on the address of the host name, and NCCL on the first interface that is not loopback.
_WORKER_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": f"={_LOOPBACK_INTERFACE}",  # without "=", a prefix
    "NCCL_NET": "Socket",  # no InfiniBand or network plugin
}


class LoopbackTorchConfig(TorchConfig):
    """Replaces Ray Train's default `torch_config` where all workers are on this machine."""

    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _LoopbackBackend


class _LoopbackBackend(_TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        # A local Ray's home directory is private, and is deleted with the session.
        store_path = Path.home() / f"rendezvous-{uuid.uuid4().hex}"
        world_size = len(worker_group)
        ray.get(
            [
                worker_group.execute_single_async(
                    rank, _join_process_group, backend_config, rank, world_size, store_path
                )
                for rank in range(world_size)
            ]
        )


def _join_process_group(config: Any, rank: int, world_size: int, store_path: Path) -> None:
    os.environ.update(_WORKER_ENVIRONMENT)
    _set_torch_distributed_env_vars()
    _setup_torch_process_group(config.backend, rank, world_size, f"file://{store_path}", config.timeout_s)

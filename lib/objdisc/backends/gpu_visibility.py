"""Hiding the GPUs from a process, and sharing them between libraries. This module does not import torch.

Computing on CPU tensors is not enough to leave a GPU alone: `Adam.step` creates a CUDA context on any that is visible.
"""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"
HIDDEN_GPUS_ENVIRONMENT = {_VISIBLE_DEVICES_VARIABLE: ""}


@contextmanager
def hide_gpus() -> Iterator[None]:
    """Hide the GPUs from this process and its children during a block. CUDA reads the setting once, on first use."""
    original_value = os.environ.get(_VISIBLE_DEVICES_VARIABLE)
    os.environ.update(HIDDEN_GPUS_ENVIRONMENT)
    try:
        yield
    finally:
        if original_value is None:
            del os.environ[_VISIBLE_DEVICES_VARIABLE]
        else:
            os.environ[_VISIBLE_DEVICES_VARIABLE] = original_value


def are_gpus_hidden() -> bool:
    """Return whether this process must stay off the GPUs, even if CUDA was initialized while they were visible."""
    return os.environ.get(_VISIBLE_DEVICES_VARIABLE) == ""


def release_torch_gpu_memory() -> None:
    """Return the GPU memory that torch has cached but does not use, so that another library can allocate it."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        gc.collect()  # an earlier stage's model may be in a reference cycle
        torch.cuda.empty_cache()

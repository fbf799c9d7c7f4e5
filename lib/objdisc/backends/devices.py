"""Device and precision selection, and the threading and allocator settings that keep a device busy."""

import ctypes
import math
import platform
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from objdisc.errors import InputError

AMD_CPU_FEATURE = "sse4a"  # only AMD's CPUs have it
MAX_CONCURRENCY_BY_DEVICE_TYPE = {"cpu": 8, "cuda": 3}

# Parameters of glibc's mallopt.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def get_default_device() -> torch.device:
    """Return the GPU if there is one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def select_device(name: str | torch.device | None) -> torch.device:
    """Return the device called `name`: "cpu", "cuda" or "cuda:N". None selects the default device.

    Raises:
        InputError: if `name` is none of these, or this machine has no such GPU.
    """
    if not name:
        return get_default_device()
    match = re.fullmatch(r"(cpu|cuda)(?::(0|[1-9][0-9]*))?", str(name))
    if not match:
        raise InputError(f"unknown device {str(name)!r}; expected cpu, cuda or cuda:N")
    if match[1] == "cpu":
        return torch.device("cpu")
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(match[2] or 0) >= gpu_count:
        choices = " or ".join(["cpu", *(f"cuda:{index}" for index in range(gpu_count))])
        raise InputError(f"device {name} is not available to torch on this machine; use {choices}")
    return torch.device(name)


def has_cpu_features(*features: str) -> bool:
    """Return whether the CPU has all of `features`, which are keys of `torch.cpu.get_capabilities()`."""
    return all(map(torch.cpu.get_capabilities().get, features))


def prefers_bf16(device: torch.device) -> bool:
    """Return whether bf16 is faster than float32 on `device`. On Intel's CPUs it is faster only with AMX."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return has_cpu_features("amx_bf16") or has_cpu_features("avx512_bf16", AMD_CPU_FEATURE)


def pin_memory(tensor: Tensor, device: torch.device) -> Tensor:
    """Pin `tensor` if `device` is a GPU, so that copying it there does not wait for queued kernels."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def configure_malloc() -> None:
    """Make glibc reuse freed memory. This affects the whole process, so call it only in one that objdisc started.

    By default, glibc returns each large tensor's pages to the kernel, and the next tensor causes page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in {_M_TRIM_THRESHOLD: 2**30, _M_MMAP_THRESHOLD: 2**30, _M_ARENA_MAX: 1}.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], item_count: int, device: torch.device
) -> Iterator[Result]:
    """Apply `function` to `items` in as many threads as suit `device`, and yield the results in order.

    A CPU is fastest with one item per core, and a GPU with the next batch already queued.

    Args:
        item_count: An estimate of the number of items. It only limits the number of threads.
    """
    thread_count = torch.get_num_threads()
    max_concurrency = min(max(1, item_count), MAX_CONCURRENCY_BY_DEVICE_TYPE[device.type])
    threads_per_item = math.ceil(thread_count / max_concurrency)
    concurrency = max_concurrency if device.type == "cuda" else thread_count // threads_per_item
    if concurrency == 1:
        yield from map(function, items)
        return

    caller_stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def initialize_thread() -> None:
        torch.set_num_threads(threads_per_item)
        if caller_stream is not None:
            # torch has a small pool of streams per priority, and `BatchRunner` captures on those of default priority.
            stream = torch.cuda.Stream(device, priority=-1)
            stream.wait_stream(caller_stream)  # which may still be converting the model's weights
            torch.cuda.set_stream(stream)

    pool = ThreadPoolExecutor(concurrency, initializer=initialize_thread)
    try:
        yield from pool.map(function, items, buffersize=concurrency)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)

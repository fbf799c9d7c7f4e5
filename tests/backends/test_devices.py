import itertools
import threading

import pytest
import torch

from objdisc.backends.devices import map_concurrently, prefers_bf16, select_device
from objdisc.errors import InputError
from support.devices import mock_gpus

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("name", "gpu_count", "expected"),
    [
        (None, 0, "cpu"),
        (None, 1, "cuda"),
        ("cpu", 1, "cpu"),
        (CPU, 1, "cpu"),
        ("cuda", 1, "cuda"),
        ("cuda:1", 2, "cuda:1"),
    ],
)
def test_select_device_accepts_available_devices(name, gpu_count, expected, monkeypatch):
    mock_gpus(monkeypatch, gpu_count)
    assert select_device(name) == torch.device(expected)


@pytest.mark.parametrize(
    ("name", "gpu_count", "message"),
    [
        *((name, 1, "expected cpu, cuda or cuda:N") for name in ["gpu", "mps", "0", "cuda:", "cuda:-1", "cuda:00"]),
        ("cuda", 0, "device cuda is not available .*; use cpu$"),
        ("cuda:2", 2, "device cuda:2 is not available .*; use cpu or cuda:0 or cuda:1$"),
    ],
)
def test_select_device_rejects_unknown_and_absent_devices(name, gpu_count, message, monkeypatch):
    mock_gpus(monkeypatch, gpu_count)
    with pytest.raises(InputError, match=message):
        select_device(name)


@pytest.mark.parametrize(
    ("features", "expected"),
    [("avx2 sse4a", False), ("avx512_bf16", False), ("avx512_bf16 sse4a", True), ("avx512_bf16 amx_bf16", True)],
)
def test_prefers_bf16_depends_on_cpu_features(features, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features.split(), True))
    assert prefers_bf16(CPU) == expected


def test_map_concurrently_runs_one_item_per_thread(four_torch_threads):
    barrier = threading.Barrier(4, timeout=60)

    def get_thread_count(item):
        barrier.wait()
        return item, torch.get_num_threads()

    assert list(map_concurrently(get_thread_count, range(8), 8, CPU)) == [(item, 1) for item in range(8)]
    assert torch.get_num_threads() == 4


def test_map_concurrently_stops_at_first_error(four_torch_threads):
    results = map_concurrently(lambda item: 1 / (4 - item), itertools.count(), 100, CPU)

    assert list(itertools.islice(results, 4)) == [1 / 4, 1 / 3, 1 / 2, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert torch.get_num_threads() == 4

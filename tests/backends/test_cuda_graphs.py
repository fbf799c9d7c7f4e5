import random
from contextlib import nullcontext
from unittest.mock import MagicMock, Mock

import pytest
import torch

from objdisc.backends.cuda_graphs import BatchRunner
from objdisc.backends.devices import map_concurrently, pin_memory
from support.devices import on_each_device, requires_gpu


def test_batch_runner_groups_by_shape_up_to_max_batch_size():
    runner = BatchRunner(lambda batch: {"sums": batch.sum(dim=1)}, torch.device("cpu"), max_batch_size=3)

    results = runner([torch.full((length,), index) for index, length in enumerate([1, 2, 1, 1, 2, 1])])

    actual = [(indices, outputs["sums"].tolist()) for indices, outputs in results]
    assert actual == [([0, 2, 3], [0, 2, 3]), ([5], [5]), ([1, 4], [2, 8])]


@on_each_device
def test_batch_runner_is_thread_safe(device, four_torch_threads):
    device = torch.device(device)
    rng = random.Random(0)
    runner = BatchRunner(lambda batch: {"products": batch @ batch.mT}, device, max_batch_size=4)
    requests = [[torch.full((5, rng.randint(1, 12)), rng.random()).T for _ in range(30)] for _ in range(40)]

    def compute_products(tensors):
        return {
            index: product.cpu()
            for indices, outputs in runner([pin_memory(tensor, device) for tensor in tensors])
            for index, product in zip(indices, outputs["products"], strict=True)
        }

    responses = map_concurrently(compute_products, requests, len(requests), device)
    for tensors, products in zip(requests, responses, strict=True):
        torch.testing.assert_close(products, {index: tensor @ tensor.T for index, tensor in enumerate(tensors)})


@requires_gpu
def test_graph_replay_preserves_previous_outputs():
    calls = []

    def double_batch(batch):
        calls.append(batch)
        return {"doubled": 2 * batch}

    runner = BatchRunner(double_batch, torch.device("cuda"))

    results = [runner([torch.tensor([number])]) for number in range(20)]

    assert [outputs["doubled"].item() for ((_, outputs),) in results] == list(range(0, 40, 2))
    assert len(calls) < 5


@pytest.fixture
def events(monkeypatch):
    """A mock that records the order of operations on CUDA's streams. The tensors stay on the CPU."""
    events = Mock()
    monkeypatch.setattr(torch, "cuda", MagicMock())
    torch.cuda.current_stream.return_value = events.caller_stream
    torch.cuda.Stream.return_value = events.side_stream
    torch.cuda.mem_get_info.return_value = (1, 1)
    monkeypatch.setattr(BatchRunner, "_stack_on_device", lambda self, tensors: torch.stack(tensors))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: events.record_stream(id(tensor), stream))
    return events


def test_batch_runner_records_caller_stream_on_outputs(events):
    runner = BatchRunner(lambda batch: {"doubled": 2 * batch}, torch.device("cuda"))

    results = [runner([torch.ones(1)]) for _ in range(4)]  # eager calls, then replays

    expected = [(id(outputs["doubled"]), events.caller_stream) for ((_, outputs),) in results]
    assert [call.args for call in events.record_stream.call_args_list] == expected
    assert torch.cuda.CUDAGraph.return_value.replay.call_count == 2


@pytest.mark.parametrize("error", [None, torch.OutOfMemoryError()])
def test_caller_stream_waits_before_inputs_are_freed(events, error):
    events.function.configure_mock(return_value={}, side_effect=error)

    with pytest.raises(torch.OutOfMemoryError) if error else nullcontext():
        BatchRunner(events.function, torch.device("cuda"))([torch.ones(1)])

    expected = ["side_stream.wait_stream", "function", "caller_stream.wait_stream"]
    assert [name for name, _, _ in events.mock_calls] == expected


def test_streams_of_concurrent_threads_wait_for_the_caller_stream(events):
    assert list(map_concurrently(str, [1, 2], 2, torch.device("cuda"))) == ["1", "2"]
    events.side_stream.wait_stream.assert_called_with(events.caller_stream)

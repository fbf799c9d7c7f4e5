from types import SimpleNamespace

import pytest

from objdisc.config import ResourceSettings
from objdisc.errors import InputError
from objdisc.execution.base import WorkerPoolSpec
from objdisc.execution.ray import resources
from objdisc.execution.ray.resources import count_worker_slots, fit_pool, wait_for_gpus


class FakeAutoscaler:
    """Adds a one-GPU node for each pending request, at the given minutes of a simulated clock."""

    def __init__(self, monkeypatch, start_minutes):
        self.seconds = 0
        self.requests = []
        self._start_minutes = start_minutes
        monkeypatch.setattr(resources, "time", SimpleNamespace(monotonic=lambda: self.seconds, sleep=self._sleep))
        monkeypatch.setattr(resources, "placement_group", self._add_request)
        monkeypatch.setattr(resources, "remove_placement_group", self.requests.remove)
        monkeypatch.setattr(resources, "list_live_nodes", self._list_nodes)

    def _sleep(self, seconds):
        self.seconds += seconds

    def _add_request(self, bundles):
        self.requests.append(bundles)
        return bundles

    def _list_nodes(self):
        start_minutes = self._start_minutes[: len(self.requests)]
        return [{}, *({"CPU": 8, "GPU": 1} for minute in start_minutes if 60 * minute <= self.seconds)]


@pytest.mark.parametrize(
    ("nodes", "max_workers", "use_gpus", "expected"),
    [
        ([{}], 100, None, WorkerPoolSpec(0, 1, 0)),
        ([{"CPU": 1}], 100, None, WorkerPoolSpec(1, 1, 0)),
        ([{"CPU": 2}], 100, None, WorkerPoolSpec(2, 1, 0)),
        ([{"CPU": 2}], 1, None, WorkerPoolSpec(1, 2, 0)),
        ([{"CPU": 64}], 100, None, WorkerPoolSpec(8, 8, 0)),
        ([{}, {"CPU": 16}, {"CPU": 2}], 2, None, WorkerPoolSpec(2, 1, 0)),
        ([{"CPU": 4}, {"CPU": 16, "GPU": 2}], 100, None, WorkerPoolSpec(2, 8, 1)),
        ([{"CPU": 2, "GPU": 8}], 100, None, WorkerPoolSpec(2, 1, 1)),
        ([{"CPU": 2, "GPU": 8}], 100, False, WorkerPoolSpec(2, 1, 0)),
        ([{"CPU": 16}], 100, True, WorkerPoolSpec(0, 1, 1)),
    ],
)
def test_pool_fits_on_the_nodes(nodes, max_workers, use_gpus, expected):
    assert fit_pool(nodes, max_workers, use_gpus) == expected
    assert count_worker_slots(expected, nodes) >= expected.worker_count


@pytest.mark.parametrize(
    ("start_minutes", "expected_minutes", "expected_warnings"),
    [
        ([0, 0, 0], 0, []),
        ([12, 13, 20], 20, []),
        ([5, 6], 15, ["continuing with 2 of the 3 requested GPUs"]),
        ([25], 30, ["continuing with 1 of the 3 requested GPUs"]),
    ],
)
def test_requested_gpus_are_waited_for(monkeypatch, caplog, start_minutes, expected_minutes, expected_warnings):
    autoscaler = FakeAutoscaler(monkeypatch, start_minutes)

    wait_for_gpus(ResourceSettings(wait_minutes=30), 3)

    assert (autoscaler.seconds // 60, caplog.messages) == (expected_minutes, expected_warnings)
    assert autoscaler.requests == []


def test_requests_are_withdrawn_if_no_gpu_starts(monkeypatch):
    autoscaler = FakeAutoscaler(monkeypatch, start_minutes=[])

    with pytest.raises(InputError, match="no GPU became available within 30 minutes"):
        wait_for_gpus(ResourceSettings(wait_minutes=30), 3)

    assert autoscaler.requests == []

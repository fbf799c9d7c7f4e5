"""The options that Ray Train gets. These tests start no Ray."""

import os
from unittest.mock import patch

import pytest

from objdisc.config import ResourceSettings
from objdisc.execution.base import TrainingJob, WorkerPoolSpec
from objdisc.execution.ray.session import use_offline_environment
from objdisc.progress import ignore_progress


def get_trainer_options(gpus_per_worker, directory):
    with use_offline_environment():  # Ray reads its switches at import
        from objdisc.execution.ray import training

        with patch.object(training.ray.train.torch, "TorchTrainer") as trainer_class:
            training._build_trainer(lambda: None, WorkerPoolSpec(2, 1, gpus_per_worker), directory)
    return trainer_class.call_args.kwargs


@pytest.mark.slow
@pytest.mark.parametrize(("gpu_count", "expected"), [(0, {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}}), (1, {})])
def test_gpus_are_hidden_from_workers_that_request_none(gpu_count, expected, tmp_path):
    assert get_trainer_options(gpu_count, tmp_path)["run_config"].worker_runtime_env == expected


@pytest.mark.slow
@pytest.mark.parametrize(("address", "expected"), [("", "LoopbackTorchConfig"), ("auto", "NoneType")])
def test_only_a_local_ray_gets_the_loopback_process_group(address, expected, tmp_path):
    with patch.dict(os.environ, RAY_ADDRESS=address):
        assert type(get_trainer_options(0, tmp_path)["torch_config"]).__name__ == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("address", "gpu_count", "allowed_world_sizes", "expected_counts"),
    [("auto", 8, range(1, 51), [8]), ("auto", 3, [1, 2, 4], [2]), ("auto", None, [1, 2], []), ("", 8, [1, 2], [])],
)
def test_training_requests_the_gpus_that_it_can_use(address, gpu_count, allowed_world_sizes, expected_counts):
    job = TrainingJob(function=print, output_directory=None, allowed_world_sizes=allowed_world_sizes)
    with use_offline_environment():
        from objdisc.execution.ray import training

        with (
            patch.dict(os.environ, RAY_ADDRESS=address),
            patch.object(training, "WorkerMonitor"),
            patch.object(training, "wait_for_gpus") as wait_for_gpus,
            patch.object(training, "wait_for_pool", side_effect=InterruptedError),
            pytest.raises(InterruptedError),
        ):
            training.run_training(job, ResourceSettings(gpus=gpu_count), ignore_progress)
    assert [call.args[1] for call in wait_for_gpus.call_args_list] == expected_counts

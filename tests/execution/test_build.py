"""`resources.gpus: 0` on a machine whose GPU is mocked."""

import functools
import os
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from objdisc.clustering import faiss_index
from objdisc.config import ResourceSettings
from objdisc.execution.build import open_executor
from support.builders import save_json
from support.cli import invoke_cli
from support.runs import read_record, write_run_inputs


@pytest.fixture(autouse=True)
def faiss(monkeypatch):
    """Make torch and Faiss report a GPU. Like CUDA, torch's mock reads the environment on first use only."""
    monkeypatch.setattr(torch.cuda, "is_available", functools.cache(lambda: bool(os.environ["CUDA_VISIBLE_DEVICES"])))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    faiss = Mock(wraps=faiss_index._import_faiss(), METRIC_INNER_PRODUCT=0, get_num_gpus=lambda: 1)
    monkeypatch.setattr(faiss_index, "_import_faiss", lambda: faiss)
    return faiss


@pytest.mark.parametrize("executor", ["local", "ray"])
@pytest.mark.parametrize(("gpus", "expected"), [(0, ("", "CPU")), (None, ("0", "GPU")), (1, ("0", "GPU"))])
def test_gpus_are_hidden_only_while_an_executor_without_gpus_is_open(executor, gpus, expected):
    with open_executor(ResourceSettings(executor=executor, gpus=gpus), []):
        assert (os.environ["CUDA_VISIBLE_DEVICES"], faiss_index.get_faiss_device()) == expected
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "0"


@pytest.mark.parametrize(("is_cuda_initialized", "expected_calls"), [(True, ["empty_cache"]), (False, [])])
def test_torch_releases_its_cache_before_faiss_uses_the_gpu(faiss, monkeypatch, is_cuda_initialized, expected_calls):
    calls = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: is_cuda_initialized)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append("empty_cache"))
    faiss.index_cpu_to_all_gpus = lambda index: calls.append("faiss") or index

    faiss_index.NearestNeighborIndex(np.eye(2, dtype=np.float32), np.arange(2))

    assert calls == [*expected_calls, "faiss"]


@pytest.mark.slow
def test_run_and_review_without_gpus_never_use_one(faiss, tiny_backbone, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "_lazy_init", Mock(side_effect=AssertionError("CUDA was initialized")))
    settings = {
        "trunk": tiny_backbone,
        "base": {"mosaics": [1], "min_steps": 2, "epochs": 1, "batch_size": 8},
        "self_training": {"rounds": 1, "images": 4, "steps": 1},
        "extract": {"regions_per_image": 8, "min_score": 0},
        "cluster": {"count": 2},
        "resources": {"executor": "local", "gpus": 0},
    }
    options = write_run_inputs(tmp_path, settings, labeled_count=2, discovery_count=4, heldout_count=0)

    invoke_cli("run", *options, "--out", tmp_path / "run")
    invoke_cli("review", tmp_path / "run", save_json(tmp_path / "review.json", {"split": {1: 2}}))

    assert [call.kwargs["gpu"] for call in faiss.Kmeans.call_args_list] == [False] * 3  # self-training, cluster, split
    faiss.index_cpu_to_all_gpus.assert_not_called()
    assert read_record(tmp_path / "run")["stages"]["cluster"]["faiss"] == "CPU"

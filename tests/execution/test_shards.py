from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from objdisc.config import ResourceSettings
from objdisc.data.sources import list_images
from objdisc.errors import InputError
from objdisc.execution.base import BatchInferenceJob
from objdisc.execution.local import LocalExecutor
from objdisc.execution.shards import InferenceShardMetadata, ShardWriter, group_shards_into_tasks
from objdisc.models.image_batch import InputSpec
from objdisc.progress import ignore_progress
from objdisc.storage.artifacts import ArtifactDirectory, find_incomplete_indices
from objdisc.storage.files import write_bytes
from objdisc.storage.parquet import read_table
from objdisc.structures.table import ImageBoxes
from support.builders import save_image

CPU = torch.device("cpu")


class IdPredictor:
    """Predicts two boxes per image, whose coordinates are all the image's id."""

    def __init__(self, device):
        self.input_spec = InputSpec(device=device, batch_size=5)

    def predict(self, batch):
        image_indices = np.repeat([item.index for item in batch.items], 2)
        image_ids = np.repeat([float(item.record.id) for item in batch.items], 2)
        return ImageBoxes(image_indices=image_indices, boxes=np.tile(image_ids[:, None], 4))


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """100 images, of which the third shard's do not decode."""
    directory = tmp_path_factory.mktemp("images")
    for index in range(100):
        path = save_image(directory / f"{index:03}.png", size=(2, 2))
        if 64 <= index < 96:
            path.write_text("not an image")
    return list_images(directory)


@pytest.fixture
def job(images, tmp_path):
    return BatchInferenceJob(
        name="test", images=images, build_predictor=IdPredictor, output_directory=ArtifactDirectory(tmp_path)
    )


@given(st.lists(st.integers(0, 5000), min_size=1, max_size=300, unique=True), st.integers(0, 8))
def test_tasks_cover_each_shard_once_and_occupy_every_gpu(shard_indices, gpu_count):
    tasks = group_shards_into_tasks(shard_indices, gpu_count)
    assert [index for task in tasks for index in task] == shard_indices
    assert len(tasks) >= min(gpu_count or len(shard_indices), len(shard_indices))


@pytest.mark.parametrize("tasks", [[[0], [2], [3]], [[0, 2, 3]]])
@pytest.mark.parametrize("first_image_index", [0, 65])
def test_shards_do_not_depend_on_task_grouping(job, tasks, first_image_index):
    writer = ShardWriter(replace(job, first_image_index=first_image_index), CPU, ResourceSettings(), worker_count=1)
    for shard_indices in tasks:
        writer.write_shards(shard_indices, {})

    shards = job.list_shards()
    assert find_incomplete_indices(shards) == [1]
    metadata = [shards[index].read_metadata(InferenceShardMetadata) for index in (0, 2, 3)]
    counts = [(shard.image_count, shard.row_count, len(shard.skip_reasons)) for shard in metadata]
    assert counts == [(32, 64, 0), (32, 0, 32), (4, 8, 0)]
    last_table = read_table(shards[3].path, ImageBoxes)
    expected_ids = [96, 96, 97, 97, 98, 98, 99, 99]
    assert (last_table.image_indices - first_image_index).tolist() == last_table.boxes[:, 0].tolist() == expected_ids


def test_local_executor_rewrites_only_damaged_shards(job):
    executor = LocalExecutor(ResourceSettings(gpus=0))
    expected = executor.run_inference(job, ignore_progress)
    shards = job.list_shards()
    inodes = [shard.path.stat().st_ino for shard in shards]
    shards[1].path.write_bytes(b"truncated")

    assert executor.run_inference(job, ignore_progress) == expected
    assert (expected.image_count, expected.row_count, len(expected.skip_reasons)) == (100, 136, 32)
    assert [shard.path.stat().st_ino == inode for shard, inode in zip(shards, inodes, strict=True)] == [1, 0, 1, 1]


def test_job_fails_if_most_images_are_unreadable(job):
    job = replace(job, images=job.images[60:])
    executor = LocalExecutor(ResourceSettings(gpus=0))
    with pytest.raises(InputError, match="32 of 40 images"):
        executor.run_inference(job, ignore_progress)
    assert executor.run_inference(replace(job, previous_image_count=60), ignore_progress).row_count == 16


def test_shard_in_object_storage_takes_few_requests(job, s3_server, bucket, tmp_path):
    write_bytes(bucket / "images/0.png", save_image(tmp_path / "0.png", size=(2, 2)).read_bytes())
    job = replace(job, images=list_images(bucket / "images"), output_directory=ArtifactDirectory(bucket / "shards"))

    def count_requests():
        s3_server.requests.clear()
        LocalExecutor(ResourceSettings(gpus=0)).run_inference(job, ignore_progress)
        return Counter(f"{method} {path.rpartition('/')[2]}" for method, path in s3_server.requests)

    image_requests = {"HEAD 0.png": 1, "GET 0.png": 1}
    marker_requests = {"HEAD 000000.json": 2, "PUT 000000.json": 1, "GET 000000.json": 1}
    assert count_requests() == image_requests | marker_requests | {"PUT 000000.parquet": 1}
    assert count_requests() == {"HEAD 000000.json": 2, "GET 000000.json": 2, "HEAD 000000.parquet": 1}  # resumed

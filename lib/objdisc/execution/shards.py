"""Writing the shards of a `BatchInferenceJob`, for every executor."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from objdisc.backends.devices import prefers_bf16
from objdisc.config import ResourceSettings
from objdisc.data.images import ImageRecord, check_decode_failure_rate
from objdisc.execution.base import IMAGES_PER_SHARD, BatchInferenceJob, InferenceResult
from objdisc.models.feature_cache import open_persistent_cache
from objdisc.models.image_batch import ImageLoader
from objdisc.storage.artifacts import ShardMetadata
from objdisc.storage.files import map_in_threads
from objdisc.storage.parquet import serialize_table
from objdisc.structures.table import ImageBoxes

MAX_SHARDS_PER_GPU_TASK = 32
MIN_TASKS_PER_GPU = 2


class InferenceShardMetadata(ShardMetadata):
    image_count: Annotated[int, Field(alias="images")]
    seconds: float  # the shard's share of the model's time
    device: str  # such as "cuda bf16"
    skip_reasons: Annotated[dict[str, str], Field(alias="skipped")]


@dataclass(frozen=True)
class TaskResult:
    """The totals of the shards that a worker wrote at once."""

    image_count: int
    row_count: int
    skipped_image_count: int
    seconds: float


class ShardWriter:
    """Holds a job's model on one device, and writes shards with it."""

    def __init__(
        self, job: BatchInferenceJob, device: torch.device, resources: ResourceSettings, worker_count: int
    ) -> None:
        self._job = job
        self._predictor = job.build_predictor(device)
        self._feature_cache = open_persistent_cache(resources, worker_count)
        self._device_description = f"{device.type} {'bf16' if prefers_bf16(device) else 'fp32'}"

    def predict(
        self, images: Sequence[ImageRecord], skip_reasons: Mapping[str, str]
    ) -> tuple[ImageBoxes | None, dict[str, str]]:
        """Run the model on the images whose id is not in `skip_reasons`.

        Returns:
            The predictions, or None if no image was decoded, and `skip_reasons` extended by the decode failures.
        """
        loader = ImageLoader(images, self._predictor.input_spec, self._feature_cache, skip_reasons)
        tables = list(loader.map_batches(self._predictor.predict))
        return (type(tables[0]).concatenate(tables) if tables else None), loader.skip_reasons

    def write_shards(self, shard_indices: Sequence[int], skip_reasons: Mapping[str, str]) -> TaskResult:
        """Write the shards with these ascending indices, without the images whose id is in `skip_reasons`."""
        images = self._job.get_shard_images(shard_indices)
        start_time = time.monotonic()
        predictions, skip_reasons = self.predict(images, skip_reasons)
        seconds = time.monotonic() - start_time
        image_indices = np.empty(0, int) if predictions is None else predictions.image_indices
        shard_offsets, indices_in_shard = np.divmod(image_indices, IMAGES_PER_SHARD)

        def write_shard(shard_offset: int) -> None:
            shard_index = shard_indices[shard_offset]
            rows = np.flatnonzero(shard_offsets == shard_offset)
            first_index = self._job.first_image_index + shard_index * IMAGES_PER_SHARD
            table = None
            if predictions is not None:
                table = replace(predictions[rows], image_indices=first_index + indices_in_shard[rows])
            image_ids = [image.id for image in self._job.get_shard_images([shard_index])]
            metadata = InferenceShardMetadata(
                image_count=len(image_ids),
                row_count=len(rows),
                seconds=seconds / len(shard_indices),
                device=self._device_description,
                skip_reasons={image_id: skip_reasons[image_id] for image_id in image_ids if image_id in skip_reasons},
            )
            self._job.output_directory.get_shard(shard_index).write(serialize_table(table), metadata)

        map_in_threads(write_shard, range(len(shard_indices)))
        return TaskResult(len(images), len(image_indices), len(skip_reasons), seconds)


def group_shards_into_tasks(shard_indices: list[int], gpu_count: int) -> list[list[int]]:
    """Split shards into tasks. A CPU task is one shard; a GPU needs several to stay busy."""
    task_size = 1
    if gpu_count:
        task_size = min(MAX_SHARDS_PER_GPU_TASK, math.ceil(len(shard_indices) / (MIN_TASKS_PER_GPU * gpu_count)))
    return [shard_indices[start : start + task_size] for start in range(0, len(shard_indices), task_size)]


def summarize_shards(job: BatchInferenceJob, worker_count: int) -> InferenceResult:
    """Return the totals of a job whose shards are all written, or raise `InputError` if most images were skipped."""
    shards = map_in_threads(lambda shard: shard.read_metadata(InferenceShardMetadata), job.list_shards())
    skip_reasons = {image_id: reason for shard in shards for image_id, reason in shard.skip_reasons.items()}
    check_decode_failure_rate(job.previous_image_count + len(job.images), skip_reasons)
    return InferenceResult(
        image_count=len(job.images),
        row_count=sum(shard.row_count for shard in shards),
        shard_count=len(shards),
        skip_reasons=skip_reasons,
        device=", ".join(sorted({shard.device for shard in shards})) or "none",
        worker_count=worker_count,
    )

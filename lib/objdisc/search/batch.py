"""Running an open-vocabulary model over image files, as a `BatchInferenceJob`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from objdisc.backends.eager import build_backend
from objdisc.config import ResourceSettings
from objdisc.data.images import ImageRecord
from objdisc.execution.base import BatchInferenceJob, InferenceResult
from objdisc.execution.build import open_executor
from objdisc.execution.local import LocalExecutor
from objdisc.execution.ray.session import is_on_ray_cluster, validate_persistent_path
from objdisc.models.image_batch import ImageBatch, ImagePredictor
from objdisc.models.open_vocabulary.base import Queries, make_input_spec
from objdisc.models.open_vocabulary.build import build_open_vocabulary_model
from objdisc.models.open_vocabulary.checkpoint import PretrainedCheckpoint
from objdisc.models.open_vocabulary.owl_encoders import OwlImageEncoder
from objdisc.models.open_vocabulary.queries import BoxEmbeddings
from objdisc.progress import ProgressCallback, ignore_progress
from objdisc.storage.artifacts import ArtifactDirectory
from objdisc.storage.parquet import read_table
from objdisc.storage.paths import parse_path
from objdisc.storage.records import write_json
from objdisc.structures.arrays import group_indices
from objdisc.structures.table import ImageBoxes

MAX_IN_PROCESS_IMAGE_COUNT = 256

# Converts one image's box embeddings to the table that is stored for it. It must be picklable.
type BoxScorer[TableType: ImageBoxes] = Callable[[ImageRecord, BoxEmbeddings], TableType]


class DetectionPredictor:
    """An `ImagePredictor` for the detections of any open-vocabulary model."""

    def __init__(self, checkpoint: PretrainedCheckpoint, queries: Queries, device: torch.device) -> None:
        self.input_spec = make_input_spec(device)
        self._model = build_open_vocabulary_model(checkpoint, device)
        self._queries = queries

    def predict(self, batch: ImageBatch) -> ImageBoxes:
        return _concatenate_batch(batch, self._model.detect([item.image.image for item in batch.items], self._queries))


class EmbeddingPredictor:
    """An `ImagePredictor` that applies a `BoxScorer` to OWL's box embeddings."""

    def __init__(self, checkpoint: PretrainedCheckpoint, scorer: BoxScorer[ImageBoxes], device: torch.device) -> None:
        self.input_spec = make_input_spec(device)
        self._encoder = OwlImageEncoder(checkpoint, build_backend(device))
        self._scorer = scorer

    def predict(self, batch: ImageBatch) -> ImageBoxes:
        records = [item.record for item in batch.items if item.record]  # a job's images all come from files
        box_embeddings = self._encoder.encode_images([item.image.image for item in batch.items])
        return _concatenate_batch(batch, list(map(self._scorer, records, box_embeddings, strict=True)))


@dataclass(frozen=True)
class JobRunner:
    """Runs a predictor in this process or, for many images or on a Ray cluster, with the configured executor.

    Attributes:
        resources: None always runs in this process.
        device: the device of this process. One with an index, such as cuda:1, always runs in this process. None selects
            it by `resources`.
    """

    resources: ResourceSettings | None = None
    progress: ProgressCallback = ignore_progress
    device: torch.device | None = None

    def run(
        self,
        images: Sequence[ImageRecord],
        build_predictor: Callable[[torch.device], ImagePredictor],
        output_directory: ArtifactDirectory,
        previous_image_count: int = 0,
    ) -> InferenceResult:
        """Write the shards that `output_directory` lacks, and mark it complete. See `BatchInferenceJob`."""
        if output_directory.is_complete():
            return output_directory.read_metadata(InferenceResult)
        probe_path = output_directory.path / "started.json"  # shows whether the workers can see the directory
        job = BatchInferenceJob(
            name="find",
            images=images,
            build_predictor=build_predictor,
            output_directory=output_directory,
            required_paths=[probe_path, parse_path(images[0].path)],
            previous_image_count=previous_image_count,
        )
        is_pinned = self.device is not None and self.device.index is not None
        if self.resources and not is_pinned and (is_on_ray_cluster() or len(images) > MAX_IN_PROCESS_IMAGE_COUNT):
            validate_persistent_path(output_directory.path)
            write_json(probe_path, {})
            with open_executor(self.resources, job.required_paths) as executor:
                result = executor.run_inference(job, self.progress)
        else:
            result = self._run_in_process(job)
        output_directory.mark_complete(result)
        return result

    def _run_in_process(self, job: BatchInferenceJob) -> InferenceResult:
        resources = self.resources or ResourceSettings()
        if self.device is None:
            return LocalExecutor(resources).run_inference(job, self.progress)
        device = self.device
        resources = resources.model_copy(update={"gpus": int(device.type == "cuda")})
        # The executor offers only the default GPU.
        pinned_job = replace(job, build_predictor=lambda _: job.build_predictor(device))
        return LocalExecutor(resources).run_inference(pinned_job, self.progress)


def read_image_tables[TableType: ImageBoxes](
    directory: ArtifactDirectory, table_type: type[TableType]
) -> Iterator[tuple[int, TableType]]:
    """Yield the index and the rows of each image that has rows in a complete job's shards, in order."""
    for shard_path in directory.list_shard_paths():
        table = read_table(shard_path, table_type)
        for image_index, rows in group_indices(table.image_indices):
            yield image_index, table[rows[0] : rows[-1] + 1]  # a slice is not copied


def with_image_index[TableType: ImageBoxes](table: TableType, image_index: int) -> TableType:
    """Return `table` with all of its rows assigned to one image."""
    return replace(table, image_indices=np.full(len(table), image_index))


def _concatenate_batch(batch: ImageBatch, tables: Sequence[ImageBoxes]) -> ImageBoxes:
    indexed_tables = [with_image_index(table, item.index) for item, table in zip(batch.items, tables, strict=True)]
    return type(tables[0]).concatenate(indexed_tables)

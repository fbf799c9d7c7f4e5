"""Applying a `Finder` to many images, directly or through an index."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from objdisc.data.images import ImageRecord, check_decode_failure_rate
from objdisc.models.image_batch import ImagePredictor
from objdisc.search.batch import (
    BoxScorer,
    DetectionPredictor,
    EmbeddingPredictor,
    JobRunner,
    read_image_tables,
    with_image_index,
)
from objdisc.search.finder import Finder
from objdisc.search.index import EmbeddingIndex
from objdisc.storage.artifacts import ArtifactDirectory
from objdisc.storage.hashing import compute_cache_key
from objdisc.storage.paths import StoragePath
from objdisc.structures.detections import DetectionBatch
from objdisc.structures.table import ImageBoxes


@dataclass(frozen=True)
class SearchResult[TableType: ImageBoxes]:
    """The output of an `ImageSearch`."""

    tables: dict[int, TableType]  # by ascending image index, for the images that have rows
    skip_reasons: dict[str, str]  # by image id


@dataclass(frozen=True)
class ImageSearch:
    """A resumable pass of a finder over images.

    With an `index_path`, the box embeddings are stored there. Without one, the results are stored in the
    `work_directory` that each method takes.
    """

    finder: Finder
    images: Sequence[ImageRecord]
    index_path: StoragePath | None
    runner: JobRunner

    def compute_key(self) -> str:
        """Return a cache key of the model, the queries and the images."""
        return compute_cache_key(self.finder.model.digest, self.finder.queries.compute_key(), self.images)

    def detect_objects(self, work_directory: StoragePath) -> SearchResult[DetectionBatch]:
        """Return all detections, without a threshold."""
        if self.index_path:
            queries = self.finder.query_embeddings
            return self._score_index(self.index_path, lambda _, box_embeddings: queries.detect(box_embeddings))
        build_predictor = functools.partial(DetectionPredictor, self.finder.model.checkpoint, self.finder.queries)
        return self._run_predictor(build_predictor, DetectionBatch, work_directory)

    def score_boxes[TableType: ImageBoxes](
        self, scorer: BoxScorer[TableType], table_type: type[TableType], work_directory: StoragePath
    ) -> SearchResult[TableType]:
        """Apply `scorer`, which returns a `table_type`, to the box embeddings of each image."""
        if self.index_path:
            return self._score_index(self.index_path, scorer)
        build_predictor = functools.partial(EmbeddingPredictor, self.finder.owl_model.checkpoint, scorer)
        return self._run_predictor(build_predictor, table_type, work_directory)

    def _score_index[TableType: ImageBoxes](
        self, index_path: StoragePath, scorer: BoxScorer[TableType]
    ) -> SearchResult[TableType]:
        index = EmbeddingIndex(index_path.resolve(), self.finder.owl_model)
        lookup = index.add_images(self.images, self.runner)
        check_decode_failure_rate(len(self.images), lookup.skip_reasons)
        tables = {}
        for image_index, box_embeddings in lookup.read_embeddings():
            table = scorer(self.images[image_index], box_embeddings)
            if len(table):
                tables[image_index] = with_image_index(table, image_index)
        return SearchResult({image_index: tables[image_index] for image_index in sorted(tables)}, lookup.skip_reasons)

    def _run_predictor[TableType: ImageBoxes](
        self,
        build_predictor: Callable[[torch.device], ImagePredictor],
        table_type: type[TableType],
        work_directory: StoragePath,
    ) -> SearchResult[TableType]:
        directory = ArtifactDirectory(work_directory.resolve())
        result = self.runner.run(self.images, build_predictor, directory)
        return SearchResult(dict(read_image_tables(directory, table_type)), result.skip_reasons)

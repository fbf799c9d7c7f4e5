"""Reading the regions that `extract` stored."""

from collections.abc import Callable, Iterator

import numpy as np

from objdisc.clustering.incremental import RegionIndex
from objdisc.errors import InputError
from objdisc.run_store.record import ExtractResult
from objdisc.storage.artifacts import ArtifactDirectory
from objdisc.storage.files import map_in_threads
from objdisc.storage.parquet import read_table
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import Array
from objdisc.structures.regions import Regions, RegionStream, ScoredBoxes
from objdisc.structures.table import ImageBoxes

SHARDS_PER_BATCH = 64


def list_increments(extract_directory: ArtifactDirectory) -> list[ArtifactDirectory]:
    """Return a run's `extract` directories, oldest first: one for its first images, and one per `objdisc add`."""
    names = extract_directory.read_metadata(ExtractResult).previous_increments
    return [*(ArtifactDirectory(extract_directory.path.parent / name) for name in names), extract_directory]


class RegionReader:
    """Streams a selection of a run's regions, without holding them all in memory."""

    def __init__(self, extract_directory: ArtifactDirectory) -> None:
        increments = list_increments(extract_directory)
        self._shard_paths = [path for increment in increments for path in increment.list_shard_paths()]
        self._semantic_dim = extract_directory.read_metadata(ExtractResult).semantic_dim
        if not self._shard_paths:
            raise InputError("found no regions in the images; label more images, or lower extract.min_score")

    def compute_score_threshold(self, max_count: int | None) -> float:
        """Return the minimum score of the `max_count` highest-scoring regions. None means all regions."""
        scores = np.concatenate(map_in_threads(lambda path: read_table(path, ScoredBoxes).scores, self._shard_paths))
        excess_count = max(0, len(scores) - (max_count or len(scores)))
        scores.partition(excess_count)
        return float(scores[excess_count])

    def read_scores(self, boxes: ImageBoxes) -> Array:
        """Return the score of each of `boxes`, which must all be stored regions."""
        stored = ScoredBoxes.concatenate(map_in_threads(lambda path: read_table(path, ScoredBoxes), self._shard_paths))
        return np.asarray(stored.scores[RegionIndex(stored).find(boxes)])

    def select_top(self, max_count: int | None) -> RegionStream:
        """Stream the `max_count` highest-scoring regions, and any that tie with them. None means all regions."""
        min_score = self.compute_score_threshold(max_count)
        return self.select(lambda boxes: boxes.scores >= min_score)

    def select(self, compute_keep_mask: Callable[[ScoredBoxes], Array]) -> RegionStream:
        """Stream the regions for which `compute_keep_mask`, called once per shard, is true."""
        masks = map_in_threads(lambda path: compute_keep_mask(read_table(path, ScoredBoxes)), self._shard_paths)
        shards = list(zip(self._shard_paths, masks, strict=True))
        # Added images can have optional columns that an earlier release did not write for the first ones.
        column_names = read_table(self._shard_paths[0], Regions).to_columns().keys()

        def read_shard(shard: tuple[StoragePath, Array]) -> Regions:
            path, keep_mask = shard
            columns = read_table(path, Regions)[keep_mask].to_columns()
            return Regions.from_columns({name: columns[name] for name in column_names})

        def read_batches() -> Iterator[Regions]:
            for start in range(0, len(shards), SHARDS_PER_BATCH):
                yield Regions.concatenate(map_in_threads(read_shard, shards[start : start + SHARDS_PER_BATCH]))

        return RegionStream(int(sum(mask.sum() for mask in masks)), read_batches, self._semantic_dim)

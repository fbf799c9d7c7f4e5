"""The files of the `cluster` stage."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

import numpy as np

from objdisc.clustering.algorithm import Clustering
from objdisc.clustering.projection import EmbeddingProjection
from objdisc.review.state import get_known_class_names
from objdisc.run_store.record import ClusterResult
from objdisc.storage.artifacts import ArtifactDirectory, ShardMetadata
from objdisc.storage.files import atomic_write, map_in_threads
from objdisc.storage.hashing import KEY_LENGTH, compute_file_digest
from objdisc.storage.parquet import TableWriter, read_table, serialize_table, write_table
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import Array, group_indices, sample_evenly
from objdisc.structures.regions import (
    UNASSIGNED,
    UNKNOWN_CLASS,
    AssignedRegions,
    ClusterAssignments,
    Regions,
    RegionStream,
)
from objdisc.structures.table import Table, column

CLUSTERS_PER_GROUP = 64  # a group's examples share one file, and so do its heads
MAX_EXAMPLES_PER_CLUSTER = 4096
MAX_SAMPLE_SIZE = 20_000
MAX_BACKGROUND_SAMPLE_SIZE = 40_000


@dataclass(frozen=True, kw_only=True)
class ClusterSummary(Table):
    """One row per cluster."""

    centroids: Array = column("centroids")  # [K, D]
    known_classes: Array = column("known_classes")  # [K] or UNKNOWN_CLASS
    sizes: Array = column("sizes")  # [K]


def count_groups(cluster_count: int) -> int:
    """Return the number of groups that `cluster_count` clusters form."""
    return math.ceil(cluster_count / CLUSTERS_PER_GROUP)


@dataclass(frozen=True)
class ClusterStore:
    """Reads and writes one `cluster` directory."""

    directory: ArtifactDirectory

    @property
    def projection_path(self) -> StoragePath:
        return self.directory.path / "projection.safetensors"

    @property
    def summary_path(self) -> StoragePath:
        return self.directory.path / "clusters.parquet"

    @property
    def _sample_path(self) -> StoragePath:
        return self.directory.path / "sample.parquet"

    @property
    def _dropped_path(self) -> StoragePath:
        return self.directory.path / "dropped.parquet"

    @property
    def background_path(self) -> StoragePath:
        return self.directory.path / "background.parquet"

    def _get_group_path(self, group_index: int) -> StoragePath:
        return self.directory.path / f"group-{group_index:06}.parquet"

    def read_result(self) -> ClusterResult:
        """Read the stage's result."""
        return self.directory.read_metadata(ClusterResult)

    def read_summary(self) -> ClusterSummary:
        """Read each cluster's centroid, known class and size."""
        return read_table(self.summary_path, ClusterSummary)

    def read_projection(self) -> EmbeddingProjection:
        """Read the map from embeddings to the space of the centroids."""
        return EmbeddingProjection.load(self.projection_path)

    def read_assignments(self) -> ClusterAssignments:
        """Read the box and the cluster of every clustered region, in extraction order."""
        shards = map_in_threads(lambda path: read_table(path, ClusterAssignments), self.directory.list_shard_paths())
        return ClusterAssignments.concatenate(shards)

    def read_group_examples(self, group_index: int) -> AssignedRegions:
        """Read up to `MAX_EXAMPLES_PER_CLUSTER` regions of each cluster in one group."""
        return _read_assigned_regions(self._get_group_path(group_index))

    def read_sample(self) -> AssignedRegions:
        """Read a random sample of all clustered regions."""
        return _read_assigned_regions(self._sample_path)

    def read_dropped_regions(self) -> AssignedRegions | None:
        """Read the regions that reviews removed, if any, each with its former cluster."""
        return _read_assigned_regions(self._dropped_path) if self._dropped_path.is_file() else None

    def read_background(self) -> Regions:
        """Read a sample of the regions in which the teacher detected nothing. Only taught runs have one."""
        return read_table(self.background_path, Regions)

    def read_default_names(self, class_names: Sequence[str]) -> list[str | None]:
        """Return each cluster's name before any review: its known class, or the teacher's class."""
        known_classes = self.read_summary().known_classes
        teacher = self.read_result().teacher
        if teacher:
            return [*teacher.class_names, *[None] * (len(known_classes) - len(teacher.class_names))]
        return get_known_class_names(known_classes.tolist(), class_names)

    def write_clustering(self, regions: RegionStream, clustering: Clustering, seed: int) -> ClusterResult:
        """Write a clustering of `regions`. `seed` selects the sampled examples."""
        clustering.projection.save(self.projection_path)
        shard_count = self._write_members(regions, clustering.cluster_ids, np.random.default_rng(seed))
        sizes = np.bincount(clustering.cluster_ids[clustering.cluster_ids != UNASSIGNED])
        summary = ClusterSummary(centroids=clustering.centroids, known_classes=clustering.known_classes, sizes=sizes)
        write_table(self.summary_path, summary)
        return ClusterResult(
            cluster_count=len(summary),
            known_cluster_count=int((summary.known_classes != UNKNOWN_CLASS).sum()),
            row_count=int(sizes.sum()),
            shard_count=shard_count,
            digest=compute_file_digest(self.summary_path)[:KEY_LENGTH],
        )

    def write_dropped_regions(self, parts: Sequence[AssignedRegions | None]) -> None:
        """Write the regions that reviews removed, if `parts` has any."""
        present_parts = [part for part in parts if part is not None]
        if present_parts:
            write_table(self._dropped_path, AssignedRegions.concatenate(present_parts))

    def write_background(self, regions: RegionStream, is_background: Array) -> None:
        """Write an evenly spaced sample of the regions for which the [R] `is_background` is true."""
        indices = np.flatnonzero(is_background)
        sampled_indices = indices[sample_evenly(len(indices), MAX_BACKGROUND_SAMPLE_SIZE)]
        write_table(self.background_path, regions.select(np.isin(np.arange(regions.region_count), sampled_indices)))

    def _write_members(self, regions: RegionStream, cluster_ids: Array, rng: np.random.Generator) -> int:
        """Write the assignment shards, the sample and each group's examples. Return the number of shards."""
        member_indices = np.flatnonzero(cluster_ids != UNASSIGNED)
        is_in_sample = np.zeros(len(cluster_ids), dtype=bool)
        is_in_sample[rng.permutation(member_indices)[:MAX_SAMPLE_SIZE]] = True
        is_example = np.zeros(len(cluster_ids), dtype=bool)
        for _, cluster_rows in group_indices(cluster_ids[member_indices]):
            is_example[rng.permutation(member_indices[cluster_rows])[:MAX_EXAMPLES_PER_CLUSTER]] = True

        shard_count = 0
        with ExitStack() as open_files:
            writers: dict[StoragePath, TableWriter] = {}

            def append_rows(path: StoragePath, table: Table) -> None:
                if path not in writers:
                    temporary_path = open_files.enter_context(atomic_write(path))
                    writers[path] = open_files.enter_context(closing(TableWriter(temporary_path)))
                writers[path].append(table)

            for rows, unassigned_batch in regions.iterate_with_slices():
                batch = AssignedRegions.from_table(unassigned_batch, cluster_ids=cluster_ids[rows])
                members = ClusterAssignments.from_table(batch)[batch.cluster_ids != UNASSIGNED]
                shard = self.directory.get_shard(shard_count)
                shard.write(serialize_table(members), ShardMetadata(row_count=len(members)))
                shard_count += 1

                append_rows(self._sample_path, batch[is_in_sample[rows]])
                example_rows = np.flatnonzero(is_example[rows])
                for group_index, group_rows in group_indices(batch.cluster_ids[example_rows] // CLUSTERS_PER_GROUP):
                    append_rows(self._get_group_path(group_index), batch[example_rows[group_rows]])
        return shard_count


def _read_assigned_regions(path: StoragePath) -> AssignedRegions:
    regions = read_table(path, AssignedRegions)
    return AssignedRegions.from_table(regions, cluster_ids=regions.cluster_ids.astype(np.int64))

"""Updates of a clustering that keep its ids. Only a review moves a region from one cluster to another."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from objdisc.clustering.algorithm import Clustering, assign_clusters, compute_region_statistics
from objdisc.clustering.disk_matrix import DiskBackedMatrix
from objdisc.clustering.faiss_index import run_kmeans
from objdisc.clustering.region_statistics import ClusteringParameters, RegionStatistics
from objdisc.config import ClusterSettings
from objdisc.errors import InputError
from objdisc.structures.arrays import Array, group_indices, l2_normalize
from objdisc.structures.regions import UNASSIGNED, UNKNOWN_CLASS, AssignedRegions, RegionStream
from objdisc.structures.table import ImageBoxes

MIN_DUPLICATE_SIMILARITY = 0.7  # the cosine similarity of centroids at which two clusters count as one class
SAME_CLASS_BONUS = 2.0  # outweighs any difference in cosine similarity
SPLIT_INITIALIZATION_COUNT = 8


class RegionIndex:
    """Looks up regions by their image index and exact box. It needs at least one region."""

    def __init__(self, boxes: ImageBoxes) -> None:
        keys = _pack_keys(boxes)
        self._order = np.argsort(keys, kind="stable")
        self._sorted_keys = keys[self._order]

    def find(self, boxes: ImageBoxes) -> Array:
        """Return the index of each of `boxes` among the indexed regions, or -1 if it is absent."""
        keys = _pack_keys(boxes)
        sorted_indices = np.searchsorted(self._sorted_keys, keys).clip(max=len(self._sorted_keys) - 1)
        return np.where(self._sorted_keys[sorted_indices] == keys, self._order[sorted_indices], -1)


@dataclass(frozen=True)
class ClusterEdits:
    """The result of `edit_clusters`."""

    clustering: Clustering
    changed_cluster_ids: list[int]  # ascending; includes the clusters that splits created
    dropped_regions: AssignedRegions | None  # with the clusters that they were dropped from; None if there are none


def add_regions_to_clusters(
    stream: RegionStream,
    previous_cluster_ids: Array,
    previous_known_classes: Array,
    first_new_image_index: int,
    image_count: int,
    settings: ClusterSettings,
    seed: int,
) -> Clustering:
    """Assign the regions of added images to the previous clusters, and append clusters for new classes.

    All regions are first clustered from scratch. That determines the new clusters, and which regions get assigned.

    Args:
        stream: The regions of the previous and the added images. It includes every member of a previous cluster.
        previous_cluster_ids: [R], UNASSIGNED for a region that was in no cluster.
        previous_known_classes: [K] for the previous clusters.
        first_new_image_index: The images from this index on are the added ones.
    """
    statistics = compute_region_statistics(stream, settings)
    scratch_clustering = assign_clusters(statistics, image_count, settings, seed)
    vectors = statistics.vectors
    is_new = statistics.image_indices >= first_new_image_index
    cluster_ids, known_classes = _append_new_clusters(
        scratch_clustering, statistics, previous_cluster_ids, previous_known_classes, is_new
    )

    # Each remaining new region joins the nearest cluster, preferably one of the same known class.
    centroids = _compute_centroids(vectors, cluster_ids)
    scratch_ids = scratch_clustering.cluster_ids
    pending_indices = np.flatnonzero(is_new & (cluster_ids == UNASSIGNED) & (scratch_ids != UNASSIGNED))
    for known_class, indices in group_indices(scratch_clustering.known_classes[scratch_ids[pending_indices]]):
        bonuses = SAME_CLASS_BONUS * (known_classes == known_class)
        region_indices = pending_indices[indices]
        nearest_ids = [(block @ centroids.T + bonuses).argmax(axis=1) for block in vectors.read_blocks(region_indices)]
        cluster_ids[region_indices] = np.concatenate(nearest_ids)

    # Only new regions can be removed as outliers.
    min_score_ratio = ClusteringParameters.from_settings(settings).trim if settings.curate else 0
    for cluster_id, member_indices in group_indices(cluster_ids):
        if cluster_id != UNASSIGNED and known_classes[cluster_id] == UNKNOWN_CLASS:
            outlier_indices = np.setdiff1d(member_indices, statistics.remove_outliers(member_indices, min_score_ratio))
            cluster_ids[outlier_indices[is_new[outlier_indices]]] = UNASSIGNED
    centroids = statistics.remove_name_codes(_compute_centroids(vectors, cluster_ids))
    return Clustering(statistics.projection, cluster_ids, centroids, known_classes)


def edit_clusters(
    stream: RegionStream,
    clustering: Clustering,
    dropped_indices: list[int],
    part_counts: dict[int, int],
    seed: int,
    moves: Mapping[int, int] | None = None,
) -> ClusterEdits:
    """Drop and move regions, and then split clusters. The largest part of a split keeps the cluster's id.

    Args:
        stream: The regions that `clustering.cluster_ids` refers to.
        dropped_indices: Ascending indices into `stream`. Every cluster must keep a member.
        part_counts: The number of parts, by the id of each cluster to split.
        moves: The new cluster id, by the index into `stream` of each region to move.

    Raises:
        InputError: A cluster has too few distinct vectors for its number of parts.
    """
    previous_ids = clustering.cluster_ids
    moves = moves or {}
    edited_ids = sorted({*part_counts, *previous_ids[[*dropped_indices, *moves]].tolist(), *moves.values()})
    is_edited = np.isin(previous_ids, edited_ids)
    # `regions`, `vectors` and `is_dropped` cover only the edited clusters. `stream_indices` maps them to the stream.
    stream_indices = np.flatnonzero(is_edited)
    regions = stream.select(is_edited)
    vectors = clustering.projection.project_regions(regions)
    is_dropped = np.isin(stream_indices, dropped_indices)

    cluster_ids = previous_ids.copy()
    cluster_ids[list(moves)] = list(moves.values())
    moved_ids = cluster_ids[stream_indices]
    centroids = list(clustering.centroids)
    known_classes = list(clustering.known_classes)
    for cluster_id, member_indices in group_indices(previous_ids[stream_indices]):
        kept_indices = np.flatnonzero((moved_ids == cluster_id) & ~is_dropped)
        part_count = part_counts.get(cluster_id, 1)
        parts = split_cluster(vectors[kept_indices], regions.scores[kept_indices], part_count, seed)
        if len(parts) < part_count:
            raise InputError(
                f"cannot split cluster {cluster_id} into {part_count} parts: "
                f"its regions are too similar and form only {len(parts)}"
            )
        centroid = clustering.centroids[cluster_id]
        largest_part, *other_parts = (kept_indices[part] for part in parts)
        centroids[cluster_id] = _update_centroid(centroid, vectors[member_indices], vectors[largest_part])
        for part in other_parts:
            cluster_ids[stream_indices[part]] = len(centroids)
            centroids.append(_update_centroid(centroid, vectors[member_indices], vectors[part]))
            known_classes.append(known_classes[cluster_id])
    cluster_ids[dropped_indices] = UNASSIGNED

    dropped_regions = None
    if dropped_indices:
        dropped_regions = AssignedRegions.from_table(regions[is_dropped], cluster_ids=previous_ids[dropped_indices])
    return ClusterEdits(
        clustering=Clustering(clustering.projection, cluster_ids, np.stack(centroids), np.array(known_classes)),
        changed_cluster_ids=[*edited_ids, *range(len(clustering.centroids), len(centroids))],
        dropped_regions=dropped_regions,
    )


def split_cluster(vectors: Array, weights: Array, part_count: int, seed: int) -> list[Array]:
    """Return the indices of each part, by descending size. Duplicate vectors can give fewer than `part_count` parts."""
    matrix = DiskBackedMatrix()
    matrix.append_rows(vectors)
    labels = run_kmeans(matrix, np.arange(len(vectors)), part_count, seed, weights, SPLIT_INITIALIZATION_COUNT)
    return sorted((indices for _, indices in group_indices(labels)), key=len, reverse=True)


def _append_new_clusters(
    scratch_clustering: Clustering,
    statistics: RegionStatistics,
    previous_cluster_ids: Array,
    previous_known_classes: Array,
    is_new: Array,
) -> tuple[Array, Array]:
    """Append each cluster of `scratch_clustering` that has a majority of new regions and duplicates no previous one.

    Returns:
        The [R] cluster ids of the regions, and the [K] known classes of the clusters.
    """
    cluster_ids = previous_cluster_ids.copy()
    known_classes = previous_known_classes.tolist()
    previous_centroids = statistics.remove_name_codes(_compute_centroids(statistics.vectors, previous_cluster_ids))
    for scratch_id, member_indices in group_indices(scratch_clustering.cluster_ids):
        if scratch_id == UNASSIGNED or is_new[member_indices].mean() <= 0.5:
            continue
        known_class = scratch_clustering.known_classes[scratch_id]
        if known_class == UNKNOWN_CLASS:
            similarities = previous_centroids @ scratch_clustering.centroids[scratch_id]
            is_new_class = similarities.max() < MIN_DUPLICATE_SIMILARITY
        else:
            is_new_class = known_class not in known_classes
        if is_new_class:
            cluster_ids[member_indices[previous_cluster_ids[member_indices] == UNASSIGNED]] = len(known_classes)
            known_classes.append(known_class)
    return cluster_ids, np.array(known_classes)


def _update_centroid(centroid: Array, previous_vectors: Array, remaining_vectors: Array) -> Array:
    """Shift `centroid` by the change in its members' mean direction, which preserves the effect of smoothing."""
    return l2_normalize(
        centroid + l2_normalize(remaining_vectors.sum(axis=0)) - l2_normalize(previous_vectors.sum(axis=0))
    )


def _compute_centroids(vectors: DiskBackedMatrix, cluster_ids: Array) -> Array:
    clusters = (indices for cluster_id, indices in group_indices(cluster_ids) if cluster_id != UNASSIGNED)
    return l2_normalize(vectors.sum_groups(clusters))


def _pack_keys(boxes: ImageBoxes) -> Array:
    """Return each row's image index and box as one 20-byte string, which numpy can sort and search."""
    words = np.column_stack([boxes.image_indices.astype(np.int32), boxes.boxes.astype(np.float32).view(np.int32)])
    return np.ascontiguousarray(words).view("S20").ravel()

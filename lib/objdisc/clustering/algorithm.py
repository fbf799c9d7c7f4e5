"""Clustering regions from scratch: known classes, k-means on the other regions, outlier removal and ranking."""

import math
from dataclasses import dataclass

import numpy as np

from objdisc.clustering.agglomeration import absorb_local_clusters, merge_similar_clusters
from objdisc.clustering.faiss_index import run_kmeans
from objdisc.clustering.projection import EmbeddingProjection
from objdisc.clustering.region_statistics import ClusteringParameters, RegionStatistics
from objdisc.config import ClusterSettings
from objdisc.errors import InputError
from objdisc.structures.arrays import Array, group_indices, l2_normalize
from objdisc.structures.regions import UNASSIGNED, UNKNOWN_CLASS, Regions, RegionStream

CANDIDATE_REGIONS_PER_ROW = 2  # selection by quality needs more candidates than it keeps
MIN_USEFUL_CLUSTER_SIZE = 12
MIN_IMAGES_FOR_ABSORPTION = 30  # in fewer, most classes occur in only a few images
SIMILARITY_PENALTY = 0.5
PSEUDO_LABEL_MIN_SCORE_RATIO = 0.9


@dataclass(frozen=True)
class Clustering:
    """An assignment of a stream's R regions to K clusters, whose ids are `range(K)`."""

    projection: EmbeddingProjection
    cluster_ids: Array  # [R] UNASSIGNED for a region in no cluster
    centroids: Array  # [K, D] in the projection's output space
    known_classes: Array  # [K] UNKNOWN_CLASS for a discovered cluster


def compute_region_budget(settings: ClusterSettings, image_count: int) -> int | None:
    """Return how many of the highest-scoring regions `cluster_regions` needs, or None if it needs all."""
    return round(CANDIDATE_REGIONS_PER_ROW * _compute_row_budget(settings, image_count)) if settings.curate else None


def cluster_regions(stream: RegionStream, image_count: int, settings: ClusterSettings, seed: int) -> Clustering:
    """Cluster the regions of `image_count` images. Known classes get the first ids, and other clusters follow by rank.

    Raises:
        InputError: There are fewer regions than `settings.count`.
    """
    return assign_clusters(compute_region_statistics(stream, settings), image_count, settings, seed)


def compute_region_statistics(stream: RegionStream, settings: ClusterSettings) -> RegionStatistics:
    """Run the first step of `cluster_regions`, which does not depend on the seed."""
    min_region_count = settings.count or 1
    if stream.region_count < min_region_count:
        raise InputError(
            f"found {stream.region_count} regions, fewer than the {min_region_count} clusters requested (cluster.count)"
        )
    if settings.curate:
        return RegionStatistics.from_regions(stream, ClusteringParameters.from_settings(settings))
    return RegionStatistics.from_raw_embeddings(stream)


def assign_clusters(statistics: RegionStatistics, image_count: int, settings: ClusterSettings, seed: int) -> Clustering:
    """Run the second step of `cluster_regions`. Without `settings.curate`, it is plain k-means on all regions."""
    if settings.curate:
        return cluster_with_filtering(
            statistics, image_count, settings, seed, ClusteringParameters.from_settings(settings)
        )
    region_count = len(statistics.quality)
    cluster_count = settings.count or estimate_cluster_count(statistics.predicted_classes, region_count)
    labels = run_kmeans(statistics.vectors, np.arange(region_count), cluster_count, seed)
    clusters = [member_indices for _, member_indices in group_indices(labels)]
    return _build_clustering(statistics, {}, clusters, ClusteringParameters())


def cluster_with_filtering(
    statistics: RegionStatistics,
    image_count: int,
    settings: ClusterSettings,
    seed: int,
    parameters: ClusteringParameters,
) -> Clustering:
    """Make one cluster per verified known class, and run k-means on the highest-quality remaining regions."""
    verified_classes = statistics.verified_classes
    class_indices, class_sizes = np.unique(verified_classes[verified_classes != UNKNOWN_CLASS], return_counts=True)
    max_known_clusters = settings.count // 2 if settings.count else None  # at least half are for discovery
    largest_classes = class_indices[np.argsort(-class_sizes, kind="stable")][:max_known_clusters].tolist()
    members_by_class = {class_index: np.flatnonzero(verified_classes == class_index) for class_index in largest_classes}

    remaining_indices = np.flatnonzero(~np.isin(verified_classes, largest_classes)).astype(np.int32)
    quality_order = np.argsort(-statistics.quality[remaining_indices], kind="stable")
    candidate_indices = remaining_indices[quality_order[: _compute_row_budget(settings, image_count)]]
    cluster_count = estimate_cluster_count(
        statistics.predicted_classes, len(candidate_indices), parameters.count_factor
    )
    if settings.count:
        requested_count = settings.count - len(members_by_class)
        if len(candidate_indices) < requested_count:
            raise InputError(
                f"found {len(candidate_indices)} regions of unknown classes, fewer than the {requested_count} clusters "
                f"that remain of cluster.count={settings.count}"
            )
        # With too few clusters, each would mix several classes. So k-means makes more, and ranking keeps the best.
        cluster_count = max(requested_count, round(math.sqrt(requested_count * cluster_count)))
    discovered_members = []
    if len(candidate_indices):
        kmeans_count = min(len(candidate_indices), round((1 + parameters.extra_clusters) * cluster_count))
        labels = run_kmeans(statistics.vectors, candidate_indices, kmeans_count, seed, statistics.quality)
        clusters = [candidate_indices[indices] for _, indices in group_indices(labels)]
        if parameters.extra_clusters:
            clusters = merge_similar_clusters(statistics, clusters, cluster_count)
            if not settings.count and image_count >= MIN_IMAGES_FOR_ABSORPTION:
                clusters = absorb_local_clusters(statistics, clusters)
        discovered_members = [statistics.remove_outliers(indices, parameters.trim) for indices in clusters]
    return _build_clustering(statistics, members_by_class, discovered_members, parameters, settings.count)


def estimate_cluster_count(
    predicted_classes: Array, region_count: int, count_factor: float = ClusteringParameters.count_factor
) -> int:
    """Estimate how many clusters `region_count` regions should form, given the `predicted_classes` of all regions.

    A novel class is assumed to be about as frequent as the median known class. The target cluster size is the geometric
    mean of that class size and `MIN_USEFUL_CLUSTER_SIZE`.
    """
    _, class_sizes = np.unique(predicted_classes[predicted_classes != UNKNOWN_CLASS], return_counts=True)
    class_size = max(float(np.median(class_sizes)) if len(class_sizes) else 0, MIN_USEFUL_CLUSTER_SIZE)
    # This bounds the count if known classes are rare or absent.
    min_cluster_size = math.sqrt(region_count) / count_factor
    cluster_size = max(math.sqrt(class_size * MIN_USEFUL_CLUSTER_SIZE), min_cluster_size)
    return max(1, round(region_count / cluster_size))


def select_pseudo_labels(regions: Regions, image_count: int, seed: int) -> Array:
    """Return an [R] mask of the regions to train on: verified known objects, and the best members of other clusters."""
    parameters = ClusteringParameters(trim=PSEUDO_LABEL_MIN_SCORE_RATIO)
    statistics = RegionStatistics.from_regions(RegionStream.from_regions(regions), parameters)
    clustering = cluster_with_filtering(statistics, image_count, ClusterSettings(), seed, parameters)
    is_assigned = clustering.cluster_ids != UNASSIGNED
    has_high_quality = statistics.quality >= np.median(statistics.quality[is_assigned])
    return np.asarray(is_assigned & (has_high_quality | (statistics.verified_classes != UNKNOWN_CLASS)))


def _compute_row_budget(settings: ClusterSettings, image_count: int) -> int:
    """Return the maximum number of regions that k-means clusters."""
    return max(round(settings.rows_per_image * image_count), settings.count or 1)


def _build_clustering(
    statistics: RegionStatistics,
    members_by_class: dict[int, Array],
    discovered_members: list[Array],
    parameters: ClusteringParameters,
    max_cluster_count: int | None = None,
) -> Clustering:
    """Rank the clusters, each given by its member indices, and use the ranks as ids."""
    cluster_members = [*members_by_class.values(), *discovered_members]
    vector_sums = statistics.vectors.sum_groups(cluster_members)
    centroids = l2_normalize(vector_sums)
    scores = np.array(
        [
            statistics.compute_cluster_score(member_indices, vector_sum, parameters.frequency_power)
            for member_indices, vector_sum in zip(cluster_members, vector_sums, strict=True)
        ]
    )
    order = _rank_with_diversity(centroids, scores, fixed_count=len(members_by_class))[:max_cluster_count]
    cluster_ids = np.full(len(statistics.quality), UNASSIGNED, np.int32)
    for cluster_id, index in enumerate(order):
        cluster_ids[cluster_members[index]] = cluster_id
    known_classes = np.array([*members_by_class, *[UNKNOWN_CLASS] * len(discovered_members)])
    return Clustering(
        statistics.projection, cluster_ids, statistics.remove_name_codes(centroids[order]), known_classes[order]
    )


def _rank_with_diversity(centroids: Array, scores: Array, fixed_count: int) -> list[int]:
    """Order clusters greedily by score, with a penalty for similarity to those already ranked.

    The first `fixed_count` clusters keep their ranks.
    """
    order = []
    max_similarities = np.zeros(len(centroids))
    unranked_mask = np.ones(len(centroids), dtype=bool)
    for rank in range(len(centroids)):
        penalized_scores = np.where(unranked_mask, scores * (1 - SIMILARITY_PENALTY * max_similarities**2), -np.inf)
        index = rank if rank < fixed_count else int(penalized_scores.argmax())
        order.append(index)
        unranked_mask[index] = False
        max_similarities = np.maximum(max_similarities, centroids @ centroids[index])
    return order

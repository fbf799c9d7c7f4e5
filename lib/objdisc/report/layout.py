"""Grouping, ranking and 2-D layout of clusters, from their unit-length centroids."""

from collections.abc import Sequence

import numpy as np
from sklearn.cluster import AgglomerativeClustering
from sklearn.manifold import TSNE

from objdisc.structures.arrays import Array, group_indices

MIN_GROUP_SIMILARITY = 0.7  # the mean cosine similarity at which two groups are joined
SAME_NAME_BONUS = 0.2
OTHER_NAME_PENALTY = 0.3
SIMILAR_CLUSTER_COUNT = 6
MIN_TSNE_POINTS = 5


def group_similar_clusters(centroids: Array, priorities: Array, names: Sequence[str | None] = ()) -> list[list[int]]:
    """Group the indices of `centroids` by average linkage. Groups and their members are by descending priority.

    Args:
        names: a suggested name or None for each cluster. Equal names add to a similarity, and others lower it.
    """
    similarities = centroids @ centroids.T
    named_indices = [index for index, name in enumerate(names) if name]
    given_names = np.array([names[index] for index in named_indices], dtype=str)
    is_same_name = given_names[:, None] == given_names
    similarities[np.ix_(named_indices, named_indices)] += np.where(is_same_name, SAME_NAME_BONUS, -OTHER_NAME_PENALTY)
    linkage = AgglomerativeClustering(
        None, metric="precomputed", linkage="average", distance_threshold=1 - MIN_GROUP_SIMILARITY
    )
    labels = (
        linkage.fit_predict((1 - similarities).clip(min=0))
        if len(centroids) > 1
        else np.zeros(len(centroids), np.int64)
    )
    groups = [indices[np.argsort(-priorities[indices], kind="stable")] for _, indices in group_indices(labels)]
    # The nth member has weight 1 / n². Otherwise classes that split into many clusters would fill the first page.
    groups.sort(key=lambda indices: -(priorities[indices] / np.arange(1, len(indices) + 1) ** 2).sum())
    return [indices.tolist() for indices in groups]


def find_similar_clusters(centroids: Array) -> list[list[int]]:
    """Return each cluster's `SIMILAR_CLUSTER_COUNT` nearest neighbors, by descending cosine similarity."""
    neighbors = []
    for cluster_id, centroid in enumerate(centroids):
        nearest_ids = np.argsort(-(centroids @ centroid))[: SIMILAR_CLUSTER_COUNT + 1].tolist()
        neighbors.append([other_id for other_id in nearest_ids if other_id != cluster_id][:SIMILAR_CLUSTER_COUNT])
    return neighbors


def compute_tsne_layout(centroids: Array) -> Array:
    """Return [K, 2] coordinates from 0 to 1. Fewer than `MIN_TSNE_POINTS` clusters lie on a horizontal line."""
    if len(centroids) < MIN_TSNE_POINTS:
        return np.linspace([0, 0.5], [1, 0.5], len(centroids) + 2)[1:-1]
    tsne = TSNE(perplexity=min(20, len(centroids) / 4), metric="cosine", max_iter=500, random_state=0)
    points = tsne.fit_transform(centroids)
    return np.asarray((points - points.min(axis=0)) / np.ptp(points, axis=0).clip(min=1e-6), np.float64)

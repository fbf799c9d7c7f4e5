"""Merging the clusters of a fine k-means.

K-means splits a frequent class many times before it gives a rare class one cluster. Merging the most similar of many
small clusters undoes the former and keeps the latter.
"""

import numpy as np

from objdisc.clustering.region_statistics import RegionStatistics
from objdisc.structures.arrays import Array, group_indices, l2_normalize

MIN_IMAGES_PER_CLUSTER = 5
MIN_ABSORPTION_SIMILARITY = 0.5


def merge_similar_clusters(statistics: RegionStatistics, clusters: list[Array], cluster_count: int) -> list[Array]:
    """Merge `clusters`, each given by its member indices, by average linkage until `cluster_count` remain."""
    from sklearn.cluster import AgglomerativeClustering  # slow to import

    if len(clusters) <= cluster_count:
        return clusters
    centroids = l2_normalize(statistics.vectors.sum_groups(clusters))
    labels = AgglomerativeClustering(cluster_count, metric="cosine", linkage="average").fit_predict(centroids)
    return [np.concatenate([clusters[index] for index in indices]) for _, indices in group_indices(labels)]


def absorb_local_clusters(statistics: RegionStatistics, clusters: list[Array]) -> list[Array]:
    """Merge each cluster that occurs in few images into its nearest one, if that is similar.

    Such a cluster is usually a common class in one scene. One that resembles no other may be a rare class, and stays.
    """
    members = dict(enumerate(clusters))
    vector_sums = statistics.vectors.sum_groups(clusters)
    centroids = l2_normalize(vector_sums)

    def count_images(index: int) -> int:
        return len(np.unique(statistics.image_indices[members[index]]))

    for index in sorted(members, key=count_images):
        if count_images(index) >= MIN_IMAGES_PER_CLUSTER:
            continue
        similarities = centroids @ centroids[index]
        similarities[index] = 0
        target = int(similarities.argmax())
        if similarities[target] >= MIN_ABSORPTION_SIMILARITY:
            members[target] = np.concatenate([members[target], members.pop(index)])
            vector_sums[target] += vector_sums[index]
            centroids[target] = l2_normalize(vector_sums[target])
            centroids[index] = 0
    return list(members.values())

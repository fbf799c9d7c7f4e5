import numpy as np

from objdisc.clustering.agglomeration import absorb_local_clusters, merge_similar_clusters
from objdisc.clustering.region_statistics import RegionStatistics
from objdisc.structures.regions import RegionStream
from support.builders import make_regions

CLUSTER_SIZE = 6


def build_clusters(centroids, image_counts):
    """Return the statistics and the member indices of one cluster per centroid, each in images of its own."""
    image_indices = [100 * index + np.arange(CLUSTER_SIZE) % count for index, count in enumerate(image_counts)]
    embeddings = np.repeat(np.float16(centroids), CLUSTER_SIZE, axis=0)
    regions = make_regions(embeddings, image_indices=np.concatenate(image_indices))
    statistics = RegionStatistics.from_raw_embeddings(RegionStream.from_regions(regions))
    return statistics, np.split(np.arange(len(regions)), len(centroids))


def list_sources(clusters):
    return sorted(np.unique(member_indices // CLUSTER_SIZE).tolist() for member_indices in clusters)


def test_parts_of_a_frequent_class_merge_before_a_rare_class():
    statistics, clusters = build_clusters([[1, 0.2, 0], [0, 1, 0], [1, 0, 0.2], [1, 0, 0]], [6] * 4)

    assert list_sources(merge_similar_clusters(statistics, clusters, 2)) == [[0, 2, 3], [1]]


def test_local_cluster_joins_only_a_similar_one():
    statistics, clusters = build_clusters([[1, 0, 0], [1, 0.5, 0], [0, 0, 1], [1, -0.1, 0]], [6, 1, 1, 6])

    assert list_sources(absorb_local_clusters(statistics, clusters)) == [[0, 1], [2], [3]]

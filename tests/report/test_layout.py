import numpy as np
import pytest

from objdisc.report.layout import compute_tsne_layout, find_similar_clusters, group_similar_clusters
from objdisc.structures.arrays import l2_normalize
from support.builders import make_blobs

PAIRED_CENTROIDS = l2_normalize(make_blobs(class_count=3, size_per_class=2, dim=256)[0])


def test_similar_clusters_are_grouped_by_descending_priority():
    assert group_similar_clusters(PAIRED_CENTROIDS, np.array([1, 2, 9, 1, 3, 4])) == [[2, 3], [5, 4], [1, 0]]


def test_shared_name_groups_only_clusters_that_look_alike():
    centroids = np.array([[1, 0, 0], [0.6, 0.8, 0], [0, 0, 1]])
    priorities = np.array([3, 2, 1])

    assert group_similar_clusters(centroids, priorities, [None, None, "fish"]) == [[0], [1], [2]]
    assert group_similar_clusters(centroids, priorities, ["fish"] * 3) == [[0, 1], [2]]


def test_different_names_separate_similar_clusters():
    centroids = np.array([[1, 0], [0.8, 0.6]])
    priorities = np.array([2, 1])

    assert group_similar_clusters(centroids, priorities, ["fork", None]) == [[0, 1]]
    assert group_similar_clusters(centroids, priorities, ["fork", "spoon"]) == [[0], [1]]


def test_most_similar_cluster_comes_first():
    assert [neighbors[0] for neighbors in find_similar_clusters(PAIRED_CENTROIDS)] == [1, 0, 3, 2, 5, 4]


@pytest.mark.parametrize("cluster_count", [0, 1, 2, 5, 40])
def test_layout_handles_any_cluster_count(cluster_count):
    centroids = l2_normalize(np.random.default_rng(0).normal(size=(cluster_count, 8)))

    groups = group_similar_clusters(centroids, np.ones(cluster_count))
    positions = compute_tsne_layout(centroids)

    assert sorted(index for group in groups for index in group) == list(range(cluster_count))
    assert positions.shape == (cluster_count, 2)
    assert ((positions >= 0) & (positions <= 1)).all()

import numpy as np
import pytest

from objdisc.clustering.algorithm import Clustering
from objdisc.clustering.incremental import RegionIndex, add_regions_to_clusters, edit_clusters, split_cluster
from objdisc.clustering.projection import EmbeddingProjection
from objdisc.config import ClusterSettings
from objdisc.errors import InputError
from objdisc.structures.arrays import l2_normalize
from objdisc.structures.regions import UNASSIGNED, UNKNOWN_CLASS, RegionStream
from objdisc.structures.table import ImageBoxes
from support.builders import make_blobs, make_known_predictions, make_regions

NO_OPTIONAL_COLUMNS = {"vote_counts": None, "known": None, "regression_pairs": None}


def make_image_boxes(*rows):
    """Build a table from tuples of (image index, x1, y1, x2, y2)."""
    values = np.array(rows).reshape(-1, 5)
    return ImageBoxes(image_indices=values[:, 0].astype(np.int64), boxes=values[:, 1:].astype(np.float32))


def compute_centroid(vectors):
    return l2_normalize(vectors.sum(axis=0))


def test_region_index_matches_image_and_exact_box():
    index = RegionIndex(make_image_boxes((7, 1, 2, 3, 4), (0, 1, 2, 3, 4), (256, 0, 0, 0, 0), (7, 1, 2, 3, 5)))
    present = make_image_boxes((7, 1, 2, 3, 5), (256, 0, 0, 0, 0), (0, 1, 2, 3, 4), (7, 1, 2, 3, 4))
    absent = make_image_boxes((0, 0, 0, 0, 0), (1, 1, 2, 3, 4), (7, 1, 2, 3, 4.001), (255, 9, 9, 9, 9))

    assert index.find(present).tolist() == [3, 2, 1, 0]
    assert index.find(absent).tolist() == [-1] * 4
    assert index.find(make_image_boxes()).tolist() == []


class TestAddRegions:
    """Blobs 0 to 3 were clusters 3 to 0. The added images have more of their regions, and all of blob 4."""

    embeddings, labels = make_blobs(class_count=5, size_per_class=60)
    is_new = (labels == 4) | (np.arange(300) % 3 > 0)
    expected_ids = 3 - labels

    def add_regions(self, settings, previous_known_classes=(UNKNOWN_CLASS,) * 4, **fields):
        regions = make_regions(self.embeddings, image_indices=np.arange(300) + 300 * self.is_new, **fields)
        return add_regions_to_clusters(
            RegionStream.from_regions(regions),
            previous_cluster_ids=np.where(self.is_new, UNASSIGNED, self.expected_ids),
            previous_known_classes=np.array(previous_known_classes),
            first_new_image_index=300,
            image_count=600,
            settings=settings,
            seed=0,
        )

    @pytest.mark.parametrize("curate", [True, False])
    @pytest.mark.parametrize("fields", [{}, NO_OPTIONAL_COLUMNS], ids=["all_columns", "required_columns"])
    def test_only_novel_class_gets_new_ids(self, curate, fields):
        clustering = self.add_regions(ClusterSettings(count=None if curate else 8, curate=curate), **fields)

        np.testing.assert_array_equal(clustering.cluster_ids[self.labels < 4], self.expected_ids[self.labels < 4])
        assert (clustering.cluster_ids[self.labels == 4] >= 4).all()
        assert len(clustering.centroids) == len(clustering.known_classes) == len(set(clustering.cluster_ids))

    def test_known_class_overrides_similarity(self):
        probabilities = np.float32(np.isin(self.labels, [3, 4]))
        known = make_known_predictions(300, classes=np.full(300, 7), probabilities=probabilities, scores=probabilities)

        clustering = self.add_regions(ClusterSettings(), [7, *[UNKNOWN_CLASS] * 3], known=known)

        np.testing.assert_array_equal(clustering.cluster_ids, self.expected_ids.clip(min=0))
        assert clustering.known_classes.tolist() == [7, *[UNKNOWN_CLASS] * 3]

    def test_outlier_removal_keeps_previous_members(self):
        scores = np.where(np.arange(300) < 3, 0.01, 0.6).astype(np.float32)  # region 0 is a previous member
        assert self.add_regions(ClusterSettings(), scores=scores).cluster_ids[:4].tolist() == [3, -1, -1, 3]


class TestEditClusters:
    """Cluster 0 is blob 0. Cluster 1, of a known class, is blobs 1 and 2. Cluster 2 is blob 3."""

    embeddings, labels = make_blobs(class_count=4, size_per_class=20)
    regions = make_regions(embeddings, **NO_OPTIONAL_COLUMNS)
    projection = EmbeddingProjection.create_identity(32)
    vectors = projection.project_regions(regions)

    @pytest.fixture
    def clustering(self):
        cluster_ids = np.int32([0, 1, 1, 2])[self.labels]
        centroids = np.stack([compute_centroid(self.vectors[cluster_ids == cluster_id]) for cluster_id in range(3)])
        known_classes = np.array([UNKNOWN_CLASS, 7, UNKNOWN_CLASS])
        for array in (cluster_ids, centroids, known_classes):
            array.flags.writeable = False
        return Clustering(self.projection, cluster_ids, centroids, known_classes)

    @pytest.fixture
    def stream(self):
        return RegionStream(80, lambda: iter([self.regions[:30], self.regions[30:]]))

    def test_drop_unassigns_regions(self, stream, clustering):
        edits = edit_clusters(stream, clustering, dropped_indices=[3, 61, 62], part_counts={}, seed=0)

        expected_ids = clustering.cluster_ids.copy()
        expected_ids[[3, 61, 62]] = UNASSIGNED
        np.testing.assert_array_equal(edits.clustering.cluster_ids, expected_ids)
        assert edits.changed_cluster_ids == [0, 2]
        assert edits.dropped_regions.image_indices.tolist() == [3, 61, 62]
        assert edits.dropped_regions.cluster_ids.tolist() == [0, 2, 2]
        np.testing.assert_array_equal(edits.clustering.centroids[1], clustering.centroids[1])

    def test_split_keeps_id_for_largest_remaining_part(self, stream, clustering):
        edits = edit_clusters(stream, clustering, dropped_indices=[20, 21], part_counts={1: 2}, seed=0)

        expected_ids = np.array([0, 3, 1, 2])[self.labels]
        expected_ids[[20, 21]] = UNASSIGNED
        np.testing.assert_array_equal(edits.clustering.cluster_ids, expected_ids)
        assert edits.changed_cluster_ids == [1, 3]
        assert edits.clustering.known_classes.tolist() == [UNKNOWN_CLASS, 7, UNKNOWN_CLASS, 7]
        expected_centroids = [compute_centroid(self.vectors[expected_ids == cluster_id]) for cluster_id in range(4)]
        np.testing.assert_allclose(edits.clustering.centroids, expected_centroids, atol=1e-6)

    def test_move_updates_both_clusters(self, stream, clustering):
        edits = edit_clusters(stream, clustering, [], {}, seed=0, moves={3: 2})

        expected_ids = clustering.cluster_ids.copy()
        expected_ids[3] = 2
        np.testing.assert_array_equal(edits.clustering.cluster_ids, expected_ids)
        assert edits.changed_cluster_ids == [0, 2]
        expected_centroids = [compute_centroid(self.vectors[expected_ids == cluster_id]) for cluster_id in range(3)]
        np.testing.assert_allclose(edits.clustering.centroids, expected_centroids, atol=1e-6)

    def test_split_without_drops_returns_no_dropped_regions(self, stream, clustering):
        assert edit_clusters(stream, clustering, [], {1: 2}, seed=0).dropped_regions is None

    def test_split_of_identical_regions_raises_input_error(self, clustering):
        stream = RegionStream.from_regions(make_regions(np.ones((80, 32))))
        with pytest.raises(InputError, match="cannot split cluster 1 into 3 parts"):
            edit_clusters(stream, clustering, [], {1: 3}, seed=0)


def test_split_cluster_returns_largest_part_first():
    embeddings, labels = make_blobs(class_count=2, size_per_class=20)
    parts = split_cluster(l2_normalize(embeddings[8:]), np.ones(32, np.float32), part_count=2, seed=0)
    assert [set(labels[8:][part]) for part in parts] == [{1}, {0}]

import numpy as np
import pytest

from objdisc.clustering import disk_matrix, faiss_index, region_statistics
from objdisc.clustering.algorithm import cluster_regions, estimate_cluster_count, select_pseudo_labels
from objdisc.config import ClusterSettings
from objdisc.errors import InputError
from objdisc.structures.regions import UNASSIGNED, UNKNOWN_CLASS, RegionStream
from support.builders import make_blobs, make_known_predictions, make_regions

EMBEDDINGS, LABELS = make_blobs(class_count=6, size_per_class=60)
REGION_COUNT = len(LABELS)
KNOWN_CLASS = 7


def run_clustering(regions, seed=0, **settings):
    return cluster_regions(RegionStream.from_regions(regions), len(regions), ClusterSettings(**settings), seed)


def make_known_regions(blob_probabilities, blob_z_scores=(0,) * 6, **fields):
    """Build regions that are all predicted as `KNOWN_CLASS`, with a probability and a z-score per blob."""
    probabilities = np.float32(blob_probabilities)[LABELS]
    known = make_known_predictions(
        REGION_COUNT,
        classes=np.full(REGION_COUNT, KNOWN_CLASS),
        probabilities=probabilities,
        scores=probabilities,
        prototype_z_scores=np.float32(blob_z_scores)[LABELS],
    )
    return make_regions(EMBEDDINGS, known=known, **fields)


def get_cluster_labels(clustering, labels=LABELS):
    """Return the set of blob labels in each cluster."""
    return [set(labels[clustering.cluster_ids == cluster_id]) for cluster_id in range(len(clustering.centroids))]


@pytest.mark.parametrize("curate", [True, False])
def test_requested_count_gives_pure_clusters_with_contiguous_ids(curate):
    clustering = run_clustering(make_regions(EMBEDDINGS), count=30, curate=curate)
    assert set(clustering.cluster_ids) == set(range(30))
    assert [len(labels) for labels in get_cluster_labels(clustering)] == [1] * 30


@pytest.mark.parametrize("curate", [True, False])
def test_clustering_is_independent_of_batching(monkeypatch, curate):
    regions = make_known_regions([0, 0.9, 0, 0.3, 0, 0])
    expected = run_clustering(regions, count=12, curate=curate)
    monkeypatch.setattr(disk_matrix, "ROWS_PER_BLOCK", 7)
    batches = [regions[indices] for indices in np.split(np.arange(REGION_COUNT), [1, 100, 100, 333])]
    stream = RegionStream(REGION_COUNT, lambda: iter(batches))

    actual = cluster_regions(stream, REGION_COUNT, ClusterSettings(count=12, curate=curate), seed=0)

    np.testing.assert_array_equal(actual.cluster_ids, expected.cluster_ids)


def test_regions_beyond_sample_limits_are_clustered(monkeypatch):
    monkeypatch.setattr(region_statistics, "MAX_REFERENCE_REGIONS", 1000)
    monkeypatch.setattr(faiss_index, "MAX_KMEANS_SAMPLES", 100)
    embeddings, labels = make_blobs(class_count=6, size_per_class=500)

    clustering = run_clustering(make_regions(embeddings), count=60, rows_per_image=1)

    assert [len(cluster_labels) for cluster_labels in get_cluster_labels(clustering, labels)] == [1] * 60
    assert set(labels[clustering.cluster_ids != UNASSIGNED]) == set(range(6))


def test_seed_determines_clusters():
    first, repeated, other = (run_clustering(make_regions(EMBEDDINGS), seed).cluster_ids.tolist() for seed in (1, 1, 2))
    assert first == repeated != other


def test_known_class_forms_first_cluster():
    clustering = run_clustering(make_known_regions([0, 0.9, 0.9, 0.3, 0, 0]))
    assert clustering.known_classes[0] == KNOWN_CLASS
    assert set(clustering.known_classes[1:]) == {UNKNOWN_CLASS}
    np.testing.assert_array_equal(clustering.cluster_ids == 0, np.isin(LABELS, [1, 2]))


def test_low_prototype_z_score_overrides_confident_prediction():
    clustering = run_clustering(make_known_regions([0.99] * 6, blob_z_scores=[0, -9, -9, -9, -9, -9]))
    np.testing.assert_array_equal(clustering.cluster_ids == 0, LABELS == 0)
    assert UNASSIGNED not in clustering.cluster_ids


def test_only_known_regions_give_no_discovered_cluster():
    assert set(run_clustering(make_known_regions([0.9] * 6)).cluster_ids) == {0}


def test_confident_prediction_without_neighbor_agreement_stays_unknown():
    probabilities = np.float32(np.arange(REGION_COUNT) == 0)
    known = make_known_predictions(REGION_COUNT, probabilities=probabilities, scores=probabilities)
    assert set(run_clustering(make_regions(EMBEDDINGS, known=known)).known_classes) == {UNKNOWN_CLASS}


@pytest.mark.parametrize("omitted_fields", [{}, {"vote_counts": None}], ids=["with_votes", "without_votes"])
def test_scores_determine_selection_and_ranking(omitted_fields):
    regions = make_regions(EMBEDDINGS, scores=np.float32([0.1, 0.2, 0.3, 0.4, 0.5, 0.9])[LABELS], **omitted_fields)
    clustering = run_clustering(regions, rows_per_image=0.5)
    np.testing.assert_array_equal(clustering.cluster_ids == UNASSIGNED, LABELS < 3)
    assert get_cluster_labels(clustering)[0] == {5}


@pytest.mark.parametrize(("method", "expected_label"), [("kmeans", 0), ("agglomerative", 1)])
def test_method_decides_between_frequency_and_quality_in_ranking(method, expected_label):
    # Blob 1 has a tenth of the images of blob 0, and the highest score.
    image_indices = np.where(LABELS == 1, 60 + np.arange(REGION_COUNT) % 6, np.arange(REGION_COUNT))
    scores = np.float32([0.6, 0.9, 0.3, 0.3, 0.3, 0.3])[LABELS]
    regions = make_regions(EMBEDDINGS, scores=scores, image_indices=image_indices)

    assert get_cluster_labels(run_clustering(regions, count=6, method=method))[0] == {expected_label}


def test_quality_uses_vote_counts_of_neighbors():
    vote_counts = np.where(LABELS < 3, 2, 10)
    # Two regions whose counts contradict those of their neighbors.
    vote_counts[0] = 10
    vote_counts[-1] = 2
    clustering = run_clustering(make_regions(EMBEDDINGS, vote_counts=vote_counts), rows_per_image=0.5)
    np.testing.assert_array_equal(clustering.cluster_ids == UNASSIGNED, LABELS < 3)


def test_truncated_regions_are_dropped_first():
    side_counts = np.arange(REGION_COUNT) % 2
    clustering = run_clustering(make_regions(EMBEDDINGS, truncated_side_counts=side_counts), rows_per_image=0.5)
    np.testing.assert_array_equal(clustering.cluster_ids == UNASSIGNED, side_counts)


def test_ranking_covers_every_class_before_repeating_one():
    clustering = run_clustering(make_regions(EMBEDDINGS), count=30)
    assert set().union(*get_cluster_labels(clustering)[:6]) == set(range(6))


def test_count_below_class_count_keeps_best_pure_clusters():
    regions = make_regions(EMBEDDINGS, scores=np.float32([0.3, 0.3, 0.3, 0.3, 0.8, 0.9])[LABELS])
    assert get_cluster_labels(run_clustering(regions, count=2)) == [{5}, {4}]


@pytest.mark.parametrize("curate", [True, False])
@pytest.mark.parametrize("omitted_names", [["vote_counts"], ["known"], ["vote_counts", "known", "regression_pairs"]])
def test_omitted_columns_act_as_neutral_values(curate, omitted_names):
    neutral_fields = {"vote_counts": np.ones(REGION_COUNT, np.int64)}
    expected = run_clustering(make_regions(EMBEDDINGS, **neutral_fields), curate=curate)

    actual = run_clustering(make_regions(EMBEDDINGS, **neutral_fields | dict.fromkeys(omitted_names)), curate=curate)

    np.testing.assert_array_equal(actual.cluster_ids, expected.cluster_ids)
    assert set(actual.known_classes) == {UNKNOWN_CLASS}


def test_fewer_regions_than_clusters_raises_input_error():
    with pytest.raises(InputError, match="360 regions, fewer than the 361 clusters"):
        run_clustering(make_regions(EMBEDDINGS), count=361)


def test_fewer_unknown_regions_than_remaining_clusters_raises_input_error():
    with pytest.raises(InputError, match="60 regions of unknown classes, fewer than the 99 clusters"):
        run_clustering(make_known_regions([0.9, 0.9, 0.9, 0.9, 0.9, 0]), count=100)


def test_single_region_forms_one_cluster():
    clustering = run_clustering(make_regions(EMBEDDINGS[:1]))
    assert clustering.cluster_ids.tolist() == [0]
    assert np.isfinite(clustering.centroids).all()


def test_cluster_count_grows_with_region_count_and_known_class_rarity():
    def estimate_count(region_count, known_class_size):
        predicted_classes = np.repeat([KNOWN_CLASS, UNKNOWN_CLASS], [known_class_size, region_count])
        return estimate_cluster_count(predicted_classes, region_count)

    assert estimate_count(9000, 500) < estimate_count(9000, 100) < estimate_count(9000, 0) < 3.31 * 9000**0.5
    assert 5 < estimate_count(360_000, 4000) / estimate_count(9000, 100) < 8


def test_pseudo_labels_are_known_regions_or_above_median_quality():
    regions = make_known_regions([0.9, 0, 0, 0, 0, 0], scores=np.float32([0.1, 0.2, 0.8, 0.8, 0.8, 0.8])[LABELS])

    mask = select_pseudo_labels(regions, REGION_COUNT, seed=0)

    assert mask[LABELS == 0].all()
    assert set(LABELS[mask]) == {0, 2, 3, 4, 5}


def test_pseudo_labels_exclude_weak_members_of_strong_clusters():
    # These exceed the median quality, and would remain members at the usual outlier threshold.
    is_weak = (LABELS >= 4) & (np.arange(REGION_COUNT) % 20 == 0)
    scores = np.where(is_weak, 0.7, np.where(LABELS >= 4, 0.9, 0.3)).astype(np.float32)
    regions = make_regions(EMBEDDINGS, scores=scores, vote_counts=None, known=None)

    mask = select_pseudo_labels(regions, REGION_COUNT, seed=0)

    np.testing.assert_array_equal(mask[LABELS >= 4], ~is_weak[LABELS >= 4])
    assert UNASSIGNED not in run_clustering(regions).cluster_ids


def test_agglomerative_method_gives_the_requested_count():
    clustering = run_clustering(make_regions(EMBEDDINGS), count=30, method="agglomerative")
    assert set(clustering.cluster_ids) == set(range(30))
    assert [len(labels) for labels in get_cluster_labels(clustering)] == [1] * 30


@pytest.mark.parametrize("region_count", [1, 2, 13])
def test_agglomerative_method_accepts_few_regions(region_count):
    clustering = run_clustering(make_regions(EMBEDDINGS[:region_count]), method="agglomerative")
    assert len(clustering.centroids) == 1

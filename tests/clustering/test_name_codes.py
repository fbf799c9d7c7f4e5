import numpy as np
import pytest

from objdisc.clustering.algorithm import cluster_regions
from objdisc.clustering.incremental import add_regions_to_clusters
from objdisc.clustering.name_codes import compute_code_weight, encode_names
from objdisc.config import ClusterSettings
from objdisc.structures.regions import UNASSIGNED, RegionStream
from support.builders import make_blobs, make_names, make_regions

SETTINGS = ClusterSettings(method="agglomerative")


def make_ambiguous_regions():
    """Return the regions of 64 blobs, each of which has two names, with their name ids."""
    embeddings, labels = make_blobs(class_count=64, size_per_class=24)
    name_ids = 2 * labels + np.arange(len(labels)) % 2
    return make_regions(embeddings, names=make_names(name_ids)), name_ids


@pytest.mark.parametrize(("name_count", "expected"), [(1, 0), (5, 0.125), (257, 1), (1000, 1)])
def test_weight_grows_with_the_variety_of_names(name_count, expected):
    assert compute_code_weight(make_names(np.arange(name_count))) == pytest.approx(expected, abs=1e-6)


def test_code_does_not_depend_on_the_batch():
    np.testing.assert_array_equal(encode_names(make_names([3])), encode_names(make_names([900, 3]))[1:])


def test_code_is_closest_to_the_best_name():
    similarities = encode_names(make_names(np.arange(100))) @ encode_names(make_names([[7, 40]], [[0.004, 0.002]]))[0]

    assert similarities.argmax() == 7
    assert similarities[7] > 0.9


def test_names_separate_classes_of_equal_embeddings():
    regions, name_ids = make_ambiguous_regions()
    settings = SETTINGS.model_copy(update={"count": 128})

    clustering = cluster_regions(RegionStream.from_regions(regions), len(regions), settings, seed=0)

    name_counts = [len(set(name_ids[clustering.cluster_ids == cluster_id])) for cluster_id in range(128)]
    assert np.mean(np.equal(name_counts, 1)) > 0.8


def test_stored_centroids_have_no_codes():
    regions, _ = make_ambiguous_regions()
    stream = RegionStream.from_regions(regions)
    image_count = len(regions)
    clustering = cluster_regions(stream, image_count, SETTINGS, seed=0)
    previous_ids = np.where(regions.image_indices < image_count - 3, clustering.cluster_ids, UNASSIGNED)

    updated = add_regions_to_clusters(
        stream, previous_ids, clustering.known_classes, image_count - 3, image_count, SETTINGS, seed=0
    )

    for result in (clustering, updated):
        assert result.centroids.shape[1] == result.projection.output_dim
        np.testing.assert_allclose(np.linalg.norm(result.centroids, axis=1), 1, rtol=1e-5)

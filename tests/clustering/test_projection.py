import numpy as np
import safetensors.numpy

from objdisc.clustering.projection import EmbeddingProjection
from objdisc.structures.arrays import l2_normalize
from support.builders import make_blobs, make_regions

REGIONS = make_regions(make_blobs(class_count=4, size_per_class=20)[0])


def test_projection_round_trips_under_stored_keys(tmp_path):
    path = tmp_path / "projection.safetensors"
    projection = EmbeddingProjection.fit(REGIONS, whitening=0.25)

    projection.save(path)

    shapes = {key: array.shape for key, array in safetensors.numpy.load_file(path).items()}
    assert shapes == {"mean": (32,), "matrix": (32, 10), "mean_log_sides": (2,), "side_weights": (2,)}
    actual = EmbeddingProjection.load(path).project_regions(REGIONS)
    np.testing.assert_allclose(actual, projection.project_regions(REGIONS), atol=1e-6)


def test_full_whitening_gives_identity_covariance():
    projection = EmbeddingProjection.fit(REGIONS, whitening=0.5)
    components = (l2_normalize(REGIONS.embeddings) - projection.mean) @ projection.matrix
    np.testing.assert_allclose(np.cov(components.T, bias=True), np.eye(10), atol=1e-4)


def test_column_weights_act_like_scaled_embeddings():
    weights = np.repeat([1, 3], 16)
    parts = np.hsplit(REGIONS.embeddings, 2)
    embeddings = np.hstack([l2_normalize(part) for part in parts])
    regions = make_regions(embeddings)
    scaled_regions = make_regions(embeddings * weights)

    actual = EmbeddingProjection.fit(regions, 0.25, weights).project_regions(regions)

    expected = EmbeddingProjection.fit(scaled_regions, 0.25).project_regions(scaled_regions)
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=0.005)


def test_identity_projection_only_normalizes():
    vectors = EmbeddingProjection.create_identity(32).project_regions(REGIONS)
    np.testing.assert_allclose(vectors, np.pad(l2_normalize(REGIONS.embeddings), [(0, 0), (0, 2)]), atol=1e-6)

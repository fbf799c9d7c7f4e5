import numpy as np
import pytest

from objdisc.clustering.region_statistics import ClusteringParameters, RegionStatistics
from objdisc.structures.arrays import l2_normalize
from objdisc.structures.regions import RegionStream
from support.builders import make_names, make_regions

REGION_COUNT = 512
PART_DIM = 8


@pytest.mark.parametrize(
    ("ids", "scores", "expected"),
    [([3, 3], [0.5, 0.1], 1), ([0, 7, 9], [0.5, 0.5, 0.5], 3), ([0, 1, 1, 2], [0.5, 0.25, 0.25, 0], 2), ([1], [0], 1)],
)
def test_perplexity_counts_names_by_score(ids, scores, expected):
    assert make_names(ids, scores).compute_perplexity() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name_count", "semantic_dim", "expected_weight"), [(1, PART_DIM, 1), (32, PART_DIM, 2), (32, 0, 1)]
)
def test_semantic_weight_grows_with_the_variety_of_names(name_count, semantic_dim, expected_weight):
    parts = np.random.default_rng(0).normal(size=(2, REGION_COUNT, PART_DIM))
    names = make_names(np.arange(REGION_COUNT) % name_count, np.full(REGION_COUNT, 0.5))
    regions = make_regions(np.hstack([l2_normalize(part) for part in parts]), names=names)
    stream = RegionStream.from_regions(regions, semantic_dim)

    matrix = RegionStatistics.from_regions(stream, ClusteringParameters(whitening=0)).projection.matrix

    np.testing.assert_allclose(np.linalg.norm(matrix, axis=1), np.repeat([1, expected_weight], PART_DIM), rtol=1e-4)

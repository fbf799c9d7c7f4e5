import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from objdisc.structures.arrays import group_indices, l2_normalize, sample_evenly


@given(st.lists(st.integers(-2, 5)))
def test_group_indices_matches_naive_grouping(keys):
    expected = [(key, [index for index, other in enumerate(keys) if other == key]) for key in sorted(set(keys))]

    actual = [(key, indices.tolist()) for key, indices in group_indices(np.array(keys, dtype=int))]

    assert actual == expected


@given(st.integers(0, 200), st.integers(2, 50))
def test_sample_evenly_spans_range_without_duplicates(count, max_count):
    indices = sample_evenly(count, max_count)

    assert len(indices) == min(count, max_count)
    if count > 1:
        gaps = np.diff(indices)
        assert (indices[0], indices[-1]) == (0, count - 1)
        assert gaps.min() >= 1
        assert np.ptp(gaps) <= 1


def test_l2_normalize_handles_zero_and_large_float16_vectors():
    normalized = l2_normalize(np.float16([[0, 0], [3000, 4000]]))

    assert normalized.dtype == np.float32
    np.testing.assert_allclose(normalized, [[0, 0], [0.6, 0.8]], rtol=1e-6)

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from objdisc.structures.regions import RegionStream, RegressionPairs
from support.builders import make_regions

batch_sizes_strategy = st.lists(st.integers(0, 5), min_size=1, max_size=5).filter(any)


def make_stream(batch_sizes):
    """Build a stream in which each region's image index is its index in the stream."""
    regions = make_regions(np.zeros((sum(batch_sizes), 2)))
    boundaries = list(itertools.pairwise(itertools.accumulate(batch_sizes, initial=0)))
    return RegionStream(len(regions), lambda: (regions[start:stop] for start, stop in boundaries))


@given(batch_sizes_strategy)
def test_stream_slices_cover_non_empty_batches(batch_sizes):
    pairs = list(make_stream(batch_sizes).iterate_with_slices())

    assert [len(batch) for _, batch in pairs] == [size for size in batch_sizes if size]
    for rows, batch in pairs:
        assert batch.image_indices.tolist() == list(range(rows.start, rows.stop))


@given(batch_sizes_strategy, st.data())
def test_stream_selection_is_independent_of_batching(batch_sizes, data):
    region_count = sum(batch_sizes)
    keep_mask = np.array(data.draw(st.lists(st.booleans(), min_size=region_count, max_size=region_count)))

    selected = make_stream(batch_sizes).select(keep_mask)

    assert selected.image_indices.tolist() == np.flatnonzero(keep_mask).tolist()
    assert len(selected.known) == len(selected.regression_pairs) == keep_mask.sum()


def test_stream_sample_is_evenly_spaced():
    assert make_stream([4, 0, 5]).sample(3).image_indices.tolist() == [0, 4, 8]


def test_first_regression_pair_is_leading_columns():
    pairs = RegressionPairs(box_features=np.arange(6).reshape(1, 6), box_deltas=np.arange(8).reshape(1, 8))

    first_pair = pairs.select_first_pair()

    assert (pairs.pair_count, pairs.feature_dim) == (2, 3)
    assert first_pair.box_features.tolist() == [[0, 1, 2]]
    assert first_pair.box_deltas.tolist() == [[0, 1, 2, 3]]

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from objdisc.data.images import ImageRecord
from objdisc.errors import InputError
from objdisc.review.membership import MembershipChanges, RegionLocator, find_split_origins, resolve_membership_changes
from objdisc.review.schema import Review
from objdisc.review.state import ReviewState
from objdisc.storage.hashing import compute_cache_key
from objdisc.structures.regions import ClusterAssignments

IMAGES = [ImageRecord("7", "/images/007.jpg", 0, 0), ImageRecord("trip/a.jpg", "/images/trip/a.jpg", 0, 0)]
ASSIGNMENTS = ClusterAssignments(
    image_indices=np.array([0, 0, 0, 1, 1]),
    boxes=np.array([[0, 0, 9.4, 9.4], [20, 20, 30, 30], [40, 40, 50, 50], [0, 0, 9, 9], [5, 5, 50, 50]]),
    cluster_ids=np.array([0, 0, 1, 0, 0]),
)
SCORES = np.array([0.9, 0.2, 0.5, 0.3, 0.8])
DEFAULT_NAMES = [None, None]
LOCATOR = RegionLocator(ASSIGNMENTS, dict(enumerate(IMAGES)), lambda: SCORES)


def resolve_reviews(*reviews):
    """Apply `reviews` in order, and return the state and the changes of the last one."""
    state = ReviewState()
    for review in reviews:
        next_state = state.apply_review(Review(**review), DEFAULT_NAMES)
        state, changes = resolve_membership_changes(state, next_state, LOCATOR, DEFAULT_NAMES)
    return state, changes


def compute_changes(*reviews):
    return resolve_reviews(*reviews)[1]


def describe_region(row, **other_keys):
    """Return the entry of a review file for one row of `ASSIGNMENTS`."""
    image = IMAGES[ASSIGNMENTS.image_indices[row]]
    return {
        "cluster": ASSIGNMENTS.cluster_ids[row],
        "image": image.id,
        "box": ASSIGNMENTS.boxes[row].tolist(),
    } | other_keys


def test_drops_resolve_to_region_indices_once():
    review = {"drop": [{"cluster": 0, "image": "007.jpg", "box": [0, 0, 9, 9]}, {"cluster": 0, "image": "trip\\a.jpg"}]}

    assert compute_changes(review) == MembershipChanges(dropped_indices=[0, 3, 4])
    assert not compute_changes(review).is_empty
    assert compute_changes(review, review).is_empty


def test_split_subtracts_previous_parts():
    assert compute_changes({"split": {0: 2}}, {"split": {0: 2}}).is_empty
    assert compute_changes({"split": {0: 2}}, {"split": {0: 4}}).part_counts == {0: 3}


def test_rejected_cluster_keeps_its_last_region():
    assert compute_changes({"reject": [1], "drop": [{"cluster": 1, "image": "7"}]}).is_empty


@pytest.mark.parametrize("review", [{"drop": [describe_region(2)], "split": {1: 2}}, {"min_score": {1: 0.6}}])
def test_dropping_every_region_only_rejects_cluster(review):
    assert resolve_reviews(review) == (ReviewState(rejected=[1]), MembershipChanges())


def test_emptied_merge_target_passes_its_name_on():
    state, _ = resolve_reviews({"names": {1: "owl"}, "merge": [[1, 0]]}, {"drop": [describe_region(2)]})

    assert (state.merged, state.rejected, state.names[0]) == ({}, [1], "owl")


def test_moving_every_region_only_merges_cluster():
    assert resolve_reviews({"move": [describe_region(2, to=0)]}) == (ReviewState(merged={1: 0}), MembershipChanges())


def test_move_overrides_score_cutoff_and_drop_overrides_move():
    moves = [describe_region(1, to=1), describe_region(4, to=1)]
    review = {"min_score": {0: 0.5}, "move": moves, "drop": [describe_region(4)]}

    assert compute_changes(review) == MembershipChanges(dropped_indices=[3, 4], moves={1: 1})
    assert compute_changes(review, review).is_empty
    assert compute_changes(review, {"min_score": {0: 0.4}}).is_empty


def test_region_can_be_moved_again_after_moving_back():
    reviews = [{"move": [describe_region(0, to=cluster_id)]} for cluster_id in (1, 0, 1)]

    assert compute_changes(*reviews).moves == {0: 1}


@given(st.lists(st.sampled_from(["drop", 0, 1]), min_size=5, max_size=5), st.booleans())
def test_no_cluster_becomes_empty_and_each_region_is_reported_as_edited(targets, is_merged):
    review = {
        "merge": [[0, 1]] if is_merged else [],
        "drop": [describe_region(row) for row, target in enumerate(targets) if target == "drop"],
        "move": [describe_region(row, to=target) for row, target in enumerate(targets) if target != "drop"],
    }

    state, changes = resolve_reviews(review)

    kept_rows = [row for row in range(5) if row not in changes.dropped_indices]
    cluster_ids = {row: changes.moves.get(row, ASSIGNMENTS.cluster_ids[row]) for row in kept_rows}
    assert set(cluster_ids.values()) == {0, 1}
    reported_ids = {row: state.resolve_merged_id(cluster_id) for row, cluster_id in cluster_ids.items()}
    actual = {row: key for row, key in reported_ids.items() if key not in state.rejected}
    expected = {row: state.resolve_merged_id(target) for row, target in enumerate(targets) if target != "drop"}
    assert actual.keys() == expected.keys()
    # The classes have the same regions. An id differs if a rejected cluster was replaced by one merged into it.
    id_pairs = {(actual[row], expected[row]) for row in actual}
    assert len(id_pairs) == len(set(actual.values())) == len(set(expected.values()))


def test_parts_get_new_ids_in_order_of_split_clusters():
    origins = find_split_origins(ReviewState(parts={5: 2, 1: 2}), ReviewState(parts={5: 3, 1: 2, 3: 3}), 10)

    assert origins == {10: 3, 11: 3, 12: 5}


@pytest.mark.parametrize(
    ("review", "message"),
    [
        ({"split": {1: 2}}, "too few"),
        ({"drop": [{"cluster": 0, "image": "8"}]}, "no image '8'"),
        ({"drop": [{"cluster": 1, "image": "trip/a.jpg"}]}, "has no region"),
        ({"drop": [{"cluster": 0, "image": "7", "box": [0, 0, 12, 12]}]}, "has no region at"),
        ({"move": [describe_region(0, to=2)]}, "no cluster 2"),
    ],
)
def test_invalid_edit_is_refused(review, message):
    with pytest.raises(InputError, match=message):
        compute_changes(review)


def test_changes_cache_key_matches_release_0_6():
    changes = compute_changes({"split": {0: 2}, "drop": [{"cluster": 0, "image": "7", "box": [0, 0, 9, 9]}]})

    assert compute_cache_key(changes) == compute_cache_key(MembershipChanges([0], {0: 2}))
    assert compute_cache_key(MembershipChanges([0, 3], {0: 2})) == "6e179f154d4743d9"
    assert compute_cache_key(MembershipChanges()) == "a0b7139fc6ec12b0"

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from objdisc.errors import InputError
from objdisc.review.schema import Review
from objdisc.review.state import ReviewState, get_known_class_names
from objdisc.storage.hashing import compute_cache_key

DEFAULT_NAMES = ["cat", None, None, None, None, None]
# As release 0.6.0 stores it in run.json.
STORED_STATE = {
    "names": {"4": "zèbre", "1": "owl"},
    "merged": {"5": 4},
    "rejected": [2],
    "parts": {"0": 2},
    "dropped": [
        {"cluster": 1, "image": "it's ü.jpg", "box": [1.0, 2.5, 30.0, 40.0]},
        {"cluster": 0, "image": "7", "box": None},
    ],
}

cluster_id_strategy = st.integers(0, 5)
review_strategy = st.fixed_dictionaries(
    {
        "names": st.dictionaries(cluster_id_strategy, st.sampled_from(["cat", "owl", "bat", ""]), max_size=3),
        "merge": st.lists(st.lists(cluster_id_strategy, min_size=2, max_size=3), max_size=2),
        "reject": st.lists(cluster_id_strategy, max_size=2),
        "restore": st.lists(cluster_id_strategy, max_size=2),
    }
)


def apply_reviews(reviews):
    state = ReviewState()
    for review in reviews:
        state = state.apply_review(Review(**review), DEFAULT_NAMES)
    return state


@pytest.mark.parametrize(
    ("reviews", "expected_merged", "expected_rejected"),
    [
        ([{}], {}, []),
        ([{"merge": [[3, 2], [4, 2]]}], {2: 4, 3: 4}, []),
        ([{"merge": [[3, 2]], "names": {2: "owl"}}], {3: 2}, []),
        ([{"names": {4: "Cat", 2: "owl", 3: "owl"}}], {4: 0, 3: 2}, []),
        ([{"names": {2: "owl", 3: "owl"}}, {"names": {2: "owl", 3: "bat"}}], {}, []),
        ([{"names": {2: "owl", 3: "owl"}}, {"names": {2: "bat"}}], {3: 2}, []),
        ([{"names": {2: "owl", 3: "owl"}}, {"restore": [3]}], {}, []),
        ([{"names": dict.fromkeys([1, 2, 3], "owl")}, {"names": {1: "bat"}}, {"restore": [1, 2, 3]}], {}, []),
        ([{"names": {2: "owl", 3: "owl", 1: "bat"}}, {"merge": [[1, 2]]}, {"restore": [1, 2, 3]}], {}, []),
        ([{"merge": [[1, 2, 3]]}, {"reject": [2]}], {3: 1}, [2]),
        ([{"merge": [[1, 2]]}, {"reject": [1]}], {2: 1}, [1]),
        ([{"reject": [1, 2, 3]}, {"restore": [1], "merge": [[4, 2]]}], {2: 4}, [3]),
    ],
)
def test_apply_review_accumulates_edits(reviews, expected_merged, expected_rejected):
    state = apply_reviews(reviews)

    assert state.merged == expected_merged
    assert state.rejected == expected_rejected


@settings(max_examples=300)
@given(st.lists(review_strategy, max_size=3))
def test_apply_review_keeps_merges_flat_and_names_unique(reviews):
    state = apply_reviews(reviews)

    assert state.merged.keys().isdisjoint([*state.merged.values(), *state.rejected])
    hidden_ids = {*state.merged, *state.rejected}
    names = state.get_cluster_names(DEFAULT_NAMES)
    reported_names = [name for cluster_id, name in enumerate(names) if name and cluster_id not in hidden_ids]
    assert len(reported_names) == len(set(reported_names))


@given(st.lists(review_strategy, max_size=3))
def test_restore_leaves_no_restored_cluster_merged(reviews):
    merged_ids = list(apply_reviews(reviews).merged)

    assert apply_reviews([*reviews, {"restore": merged_ids}]).merged == {}


def test_apply_review_does_not_modify_previous_state():
    state = ReviewState.model_validate(STORED_STATE)

    state.apply_review(Review(names={3: "bat"}, restore=[2, 5], split={1: 2}), DEFAULT_NAMES)

    assert state.to_json() == STORED_STATE


@pytest.mark.parametrize(
    ("reviews", "message"),
    [([{"reject": [6]}], "no cluster 6"), ([{"merge": [[0, 1]]}, {"split": {0: 2}}], "is merged")],
)
def test_apply_review_rejects_invalid_edit(reviews, message):
    with pytest.raises(InputError, match=message):
        apply_reviews(reviews)


@pytest.mark.parametrize("key", STORED_STATE)
def test_state_with_any_edit_is_not_empty(key):
    assert ReviewState().is_empty
    assert not ReviewState.model_validate({key: STORED_STATE[key]}).is_empty


def test_state_cache_key_matches_release_0_6():
    assert compute_cache_key(ReviewState.model_validate(STORED_STATE)) == "b17daf0db5194aa7"
    assert compute_cache_key(ReviewState()) == "5aa4578e021d2ae4"


def test_moves_and_score_cutoffs_are_stored_and_hashed():
    moves = [{"cluster": 1, "image": "7", "box": [1.0, 2.0, 3.0, 4.0], "to": to} for to in (2, 3)]
    edits = [{}, {"moved": moves[:1]}, {"moved": moves[1:]}, {"min_scores": {"1": 0.5}}]

    states = [ReviewState.model_validate(STORED_STATE | edit) for edit in edits]

    assert [state.to_json() for state in states] == [STORED_STATE | edit for edit in edits]
    assert len(set(map(compute_cache_key, states))) == len(edits)


def test_only_first_cluster_of_known_class_gets_its_name():
    assert get_known_class_names([1, -1, 0, 1], ["cat", "dog"]) == ["dog", None, "cat", None]

import pytest

from objdisc.errors import InputError
from objdisc.review.schema import RegionExclusion, RegionMove, Review, read_review
from objdisc.storage.hashing import compute_cache_key
from support.golden import GOLDEN_DIRECTORY

# Every later release must read this text.
FORMAT_1_TEXT = """\
# objdisc review RUN review.yaml
format: 1
run: "12e4567890123456"

names:  # Clusters with one name are merged.
  31: "z\u00e8bre"
  cluster-8: no
  9: 007
merge:
  - [31, 45]
split:
  12: 2
reject: [7]
restore:
  # - 45
drop:
  - {cluster: 31, image: "trip/a.jpg", box: [1, 2, 30, 40]}
  - {cluster: 31, image: 9}
"""
EXPECTED_REVIEW = Review(
    run="12e4567890123456",
    names={31: "zèbre", 8: "no", 9: "007"},
    merge=[[31, 45]],
    split={12: 2},
    reject=[7],
    drop=[RegionExclusion(cluster=31, image="trip/a.jpg", box=(1, 2, 30, 40)), RegionExclusion(cluster=31, image="9")],
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_read_review_accepts_any_encoding_and_newline(tmp_path, encoding, newline):
    path = tmp_path / "review.yaml"
    path.write_text(FORMAT_1_TEXT, encoding=encoding, newline=newline)

    assert read_review(path) == EXPECTED_REVIEW


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "should be a review"),
        (b"cluster,name\n31,zebra", "should be a review"),
        (b"format: 3", "upgrade objdisc"),
        (b"reject: [1]\nnames: {}\nreject: [2]", "line 3 has the duplicate key 'reject'"),
        (b"names: {1: a, 1: b}", "duplicate key '1'"),
        (b"names: {1: a, cluster-1: b}", "names: .* two entries"),
        (b"split: {1: 2, 01: 3}", "split: .* two entries"),
        (b"rejects: [1]", "rejects"),
        (b"reject: [-1]", "reject.0"),
        (b"merge: [[1]]", "at least 2"),
        (b"split: {1: 1}", "split.1"),
        (b"min_score: {1: 30}", "min_score.1"),
        (b"move: [{cluster: 1, image: a, to: 2}]", "move.0.box"),
        (b'names: {1: "a\\nb"}', "one line"),
        (b"names: {1: cluster-2}", "use `merge`"),
        (b"names: {1: z\xe8bre}", "not UTF-8"),
        pytest.param(b"#" * 3_000_000, "limit", id="large"),
    ],
)
def test_read_review_rejects_invalid_file(tmp_path, content, message):
    path = tmp_path / "review.yaml"
    path.write_bytes(content)

    with pytest.raises(InputError, match=message):
        read_review(path)


def test_golden_review_of_format_2_is_read():
    move = RegionMove(cluster=1, image="12", box=(30, 143, 102, 221), to=4)

    assert read_review(GOLDEN_DIRECTORY / "review-2.yaml") == Review(move=[move], min_score={7: 0.5})


def test_null_is_no_name_and_no_edit(tmp_path):
    path = tmp_path / "review.yaml"
    path.write_text('run: null\nreject: ~\nnames:\n  3: null\n  4: ~\n  5:\n  6: "null"\n')

    assert read_review(path) == Review(names={3: "", 4: "", 5: "", 6: "null"})


def test_exclusion_cache_key_matches_release_0_6():
    assert compute_cache_key(RegionExclusion(cluster=1, image="it's ü.jpg", box=(1, 2.5, 30, 40))) == "40d1fd081b57b115"
    assert compute_cache_key(RegionExclusion(cluster=0, image="7")) == "a6081c4e8e37e1cf"

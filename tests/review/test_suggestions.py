import json

import numpy as np
import pytest

from objdisc.errors import InputError
from objdisc.review.schema import Review, read_review
from objdisc.review.suggestions import Suggestion, Suggestions

SUGGESTIONS = Suggestions(
    model="a/model",
    clustering="0123",
    clusters={
        0: Suggestion(name="cat", confidence=0.9, is_confident=True),
        1: Suggestion(name="no", confidence=0.4, is_confident=True),
        2: Suggestion(name="no", confidence=0.8, is_confident=True),
        3: Suggestion(name="Cat", confidence=0.5, is_confident=True),
        4: Suggestion(name="bat", confidence=0.1, is_confident=False),
    },
)


def test_write_uses_keys_of_format_1(tmp_path):
    SUGGESTIONS.write(tmp_path)

    content = json.loads((tmp_path / "suggestions.json").read_text())
    assert content.pop("clusters")["4"] == {"name": "bat", "confidence": 0.1, "sure": False}
    expected = {"format": 1, "leaderboard_eligible": False, "model": "a/model", "clustering": "0123"}
    assert content == expected | {"automatic": False, "review_digest": ""}


def test_read_returns_only_suggestions_for_given_clusterings(tmp_path):
    assert Suggestions.read(tmp_path, ["0123"]) is None
    SUGGESTIONS.write(tmp_path)

    assert Suggestions.read(tmp_path, ["0123", "4567"]) == SUGGESTIONS
    assert Suggestions.read(tmp_path, ["4567"]) is None


def test_read_rejects_file_with_missing_keys(tmp_path):
    (tmp_path / "suggestions.json").write_text('{"format": 1}')

    with pytest.raises(InputError, match="model"):
        Suggestions.read(tmp_path, ["0123"])


def test_review_text_applies_only_confident_suggestions(tmp_path):
    text = SUGGESTIONS.to_review_text(["cat", None, None, None, None], np.ones((5, 1)))
    (tmp_path / "review.yaml").write_text(text)

    assert read_review(tmp_path / "review.yaml") == Review(run="0123", names={2: "no"}, merge=[[0, 3], [2, 1]])
    assert '# 4: "bat"  # 10%, unsure' in text
    assert "  - - 2  # no, 80%\n    - 1  # no, 40%\n" in text


def test_review_text_does_not_merge_dissimilar_clusters_of_one_name(tmp_path):
    centroids = np.eye(5)[[0, 1, 2, 0, 4]]
    text = SUGGESTIONS.to_review_text(["cat", None, None, None, None], centroids)
    (tmp_path / "review.yaml").write_text(text)

    assert read_review(tmp_path / "review.yaml") == Review(run="0123", names={2: "no"}, merge=[[0, 3]])
    assert '# 1: "no"  # 40%, but unlike cluster 2' in text

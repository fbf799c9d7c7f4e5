import cProfile
from pathlib import Path

import pytest

from objdisc.data.formats.matching import match_labels
from objdisc.data.formats.reading import Reading

ROOT = Path("/set")


def count_matching_calls(label_pattern, image_pattern, directory_count):
    """Match one `0001` file in each of `directory_count` directories, and return the number of function calls."""
    expected = {
        ROOT / label_pattern.format(index): ROOT / image_pattern.format(index) for index in range(directory_count)
    }
    with cProfile.Profile() as profile:
        actual = match_labels(
            Reading("VOC", ROOT, {}), dict.fromkeys(expected, ""), list(expected.values()), "labels", search="always"
        )
    assert actual == expected
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    "patterns",
    [
        ("labels/{}/0001.xml", "images/{}/0001.jpg"),
        ("{}/0001.xml", "{}/0001.jpg"),
        ("{}/xml/0001.xml", "{}/frames/0001.jpg"),
        ("xml/{}/0001.xml", "frames/{}/0001.jpg"),
    ],
)
def test_matching_takes_linear_work(patterns):
    assert count_matching_calls(*patterns, 80) < 4.5 * count_matching_calls(*patterns, 20)

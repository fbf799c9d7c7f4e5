import pytest

from objdisc.data.class_names import OutputClasses, match_class_names


@pytest.mark.parametrize(
    ("cluster_name", "class_names", "expected"),
    [
        ("fish", [], {}),
        ("fish", ["shark"], {}),
        ("star fish", ["shark", "Star  Fish"], {3: 1}),
        ("sofa", ["couch"], {3: 0}),
        ("sofa", ["couch", "sofa"], {3: 1}),
        ("fish", ["Fish", "fish", "FISH"], {3: 1}),
        ("fish", ["Fish", "FISH"], {3: 0}),
    ],
)
def test_cluster_is_matched_by_its_name(cluster_name, class_names, expected):
    assert match_class_names({3: cluster_name}, class_names) == expected


def test_clusters_with_one_name_share_a_class_of_a_fixed_order():
    classes = OutputClasses.from_clusters({0: "cat", 2: "dog", 5: "Cat", 6: "owl"}, ["dog", "eel", "cat"])

    assert classes.names == {1: "dog", 2: "eel", 3: "cat"}
    assert classes.category_ids == {0: 3, 2: 1, 5: 3}
    assert classes.unmatched_names == ["eel"]

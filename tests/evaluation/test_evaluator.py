import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from objdisc.errors import InputError
from objdisc.evaluation.evaluator import compute_scores, evaluate_run, score_files
from support.builders import box_strategy, make_submission_table

LEFT_BOX = (0, 0, 10, 10)
RIGHT_BOX = (20, 0, 30, 10)
BACKGROUND_BOX = (50, 50, 60, 60)
IMAGE_IDS = range(1, 6)
PERFECT_ROWS = [
    (image_id, box, cluster_id) for image_id in IMAGE_IDS for cluster_id, box in enumerate((LEFT_BOX, RIGHT_BOX))
]
BACKGROUND_ROWS = [(image_id, BACKGROUND_BOX, 1) for image_id in IMAGE_IDS]

# 21 objects in 11 images. Cats are known.
WORKED_EXAMPLE_OBJECTS = [
    *[(image_id, "kite", RIGHT_BOX) for image_id in range(1, 11)],
    *[(image_id, "fork", LEFT_BOX) for image_id in range(1, 6)],
    *[(image_id, "cat", LEFT_BOX) for image_id in range(6, 12)],
]
WORKED_EXAMPLE_ROWS = [
    # Cluster 0: 6 kites and 2 background regions. Purity 3/4.
    *[(image_id, RIGHT_BOX, 0) for image_id in range(1, 7)],
    *[(image_id, BACKGROUND_BOX, 0) for image_id in (1, 2)],
    # Cluster 1: 5 forks and 1 kite. Purity 5/6.
    *[(image_id, LEFT_BOX, 1) for image_id in range(1, 6)],
    (7, RIGHT_BOX, 1),
    # Cluster 2: 5 cats, 2 duplicates and 3 background regions. Purity 7/10.
    *[(image_id, LEFT_BOX, 2) for image_id in (6, 7, 8, 9, 10, 6, 7)],
    *[(image_id, BACKGROUND_BOX, 2) for image_id in (3, 4, 5)],
    # Cluster 3: 3 kites. It is discarded.
    *[(image_id, RIGHT_BOX, 3) for image_id in (8, 9, 10)],
]


@pytest.fixture(scope="module")
def ground_truth(make_ground_truth):
    """A known sofa and a novel kite in each of five images."""
    named_boxes = [("sofa", LEFT_BOX), ("kite", RIGHT_BOX)]
    return make_ground_truth([(image_id, name, box) for image_id in IMAGE_IDS for name, box in named_boxes])


def score_rows(rows, ground_truth, **options):
    return compute_scores(make_submission_table(rows), ground_truth, **options)


def test_empty_submission_scores_zero(ground_truth):
    table = replace(make_submission_table([]), scores=np.zeros(0))

    assert set(compute_scores(table, ground_truth, (table, ground_truth)).values()) == {0}


def test_perfect_submission_gets_maximum_scores(ground_truth):
    detections = make_submission_table([(*row, 0.9) for row in PERFECT_ROWS])

    scores = score_rows(PERFECT_ROWS, ground_truth, heldout=(detections, ground_truth))

    assert scores["novel_auc"] == 0.5  # the background counts as a second novel class
    for key in ("ranking_score", "known_auc", "corloc", "strict_auc", "well_found_objects", "map50", "map50_voc"):
        assert scores[key] == pytest.approx(1), key


def test_scores_match_worked_example(make_ground_truth):
    scores = score_rows(WORKED_EXAMPLE_ROWS, make_ground_truth(WORKED_EXAMPLE_OBJECTS))

    # Clusters 1 and 0, in this order: the added coverage, over 2 novel classes + 1, times the mean purity so far.
    novel_auc = (5 / 5 + 1 / 10) / 3 * (5 / 6) + (6 / 10) / 3 * (5 / 6 + 3 / 4) / 2
    assert scores == pytest.approx(
        {
            "ranking_score": (3 / 4 * 6 + 5 / 6 * 6 + 7 / 10 * 5) / 21,
            "novel_auc": novel_auc,
            **{f"novel_auc_top{count}": novel_auc for count in (100, 200, 500, 1000)},
            "known_auc": 5 / 6 * 7 / 10,
            "discovered_objects": 2,
            "corloc": 10 / 11,
            "clusters": 4,
            "strict_auc": (5 / 5) / 2 * (5 / 6) + (6 / 10) / 2 * (5 + 6) / (6 + 8),
            "well_found_objects": 2,
            "overlapping_pairs": 2,
            "repeated_rows": 2 / 22,
            "catch_all_clusters": 0,
        }
    )


def test_run_details_match_worked_example(make_ground_truth):
    ground_truth = make_ground_truth(WORKED_EXAMPLE_OBJECTS)

    result = evaluate_run("run", make_submission_table(WORKED_EXAMPLE_ROWS), ground_truth, ["cat"])

    assert result.image_count == 11
    assert result.scores == score_rows(WORKED_EXAMPLE_ROWS, ground_truth)
    assert result.cluster_labels == {0: ("kite", 0.75), 1: ("fork", 0.833), 2: ("cat", 0.7)}
    assert [(item.name, item.object_count, item.coverage, item.best_cluster.id) for item in result.classes] == [
        ("cat", 6, 5 / 6, 2),
        ("fork", 5, 1, 1),
        ("kite", 10, 6 / 10, 0),
    ]
    assert result.curves.novel.coverage == pytest.approx([11 / 30, 17 / 30])
    assert result.curves.novel.purity == pytest.approx([5 / 6, 19 / 24])
    assert result.curves.novel.compute_area(max_cluster_count=1) == pytest.approx(11 / 30 * 5 / 6)


def test_cluster_in_four_images_is_discarded(ground_truth):
    scores = score_rows(PERFECT_ROWS[:-1], ground_truth)

    assert (scores["clusters"], scores["discovered_objects"], scores["ranking_score"]) == (2, 0, 0.5)


def test_duplicates_raise_official_auc_but_lower_strict_auc(ground_truth):
    original = score_rows(PERFECT_ROWS + BACKGROUND_ROWS, ground_truth)
    duplicated = score_rows(PERFECT_ROWS + BACKGROUND_ROWS + PERFECT_ROWS, ground_truth)

    assert (original["novel_auc"], duplicated["novel_auc"]) == pytest.approx((1 / 4, 1 / 3))
    assert (original["strict_auc"], duplicated["strict_auc"]) == pytest.approx((1 / 2, 1 / 3))
    assert (original["overlapping_pairs"], duplicated["overlapping_pairs"]) == (0, 10)
    assert duplicated["repeated_rows"] == 0.5


def test_large_impure_cluster_is_catch_all(ground_truth):
    assert score_rows(PERFECT_ROWS + BACKGROUND_ROWS * 3, ground_truth)["catch_all_clusters"] == 1


@given(
    st.lists(
        st.tuples(st.sampled_from(IMAGE_IDS), box_strategy | st.sampled_from([LEFT_BOX, RIGHT_BOX]), st.integers(0, 1)),
        max_size=60,
    )
)
def test_scores_are_fractions_and_duplicates_never_raise_strict_auc(ground_truth, rows):
    scores = score_rows(rows, ground_truth)

    assert all(0 <= value <= 1 for value in scores.values() if isinstance(value, float))
    assert score_rows(rows * 2, ground_truth)["strict_auc"] <= scores["strict_auc"]


@pytest.mark.parametrize(("background_count", "is_recovered"), [(0, True), (5, True), (6, False)])
def test_class_is_recovered_from_purity_one_half(ground_truth, background_count, is_recovered):
    table = make_submission_table(PERFECT_ROWS + [(1, BACKGROUND_BOX, 1)] * background_count)

    (kite,) = (result for result in evaluate_run("", table, ground_truth, ["sofa"]).classes if result.name == "kite")

    assert (kite.is_known, kite.coverage, kite.is_recovered) == (False, 1, is_recovered)


def test_known_class_names_override_voc_classes(ground_truth):
    assert score_rows(PERFECT_ROWS, ground_truth, known_class_names=["Kite", "couch"])["discovered_objects"] == 0
    with pytest.raises(InputError, match="no class named 'kyte'"):
        score_rows(PERFECT_ROWS, ground_truth, known_class_names=["kyte"])


@pytest.mark.parametrize("case", ["few-clusters", "float-ids", "many-small-clusters"])
def test_scores_match_official_evaluator(shared_directory, case):
    truth_path = shared_directory / "data/coco/annotations/instances_heldout.json"
    expected = json.loads((shared_directory / f"scoring-cases/{case}.json").read_text())

    scores = score_files(shared_directory / f"scoring-cases/{case}.csv", truth_path)

    for key in expected.keys() - {"per_cluster"}:
        assert scores[key] == pytest.approx(expected[key], abs=1e-3 if key.endswith("auc") else 1e-9), key


def test_scores_match_independent_scorer(shared_directory):
    case_directory = shared_directory / "scoring-cases/trial"
    truth_directory = shared_directory / "data/coco/annotations"
    heldout_paths = case_directory / "detection.csv", truth_directory / "instances_heldout.json"

    scores = score_files(case_directory / "discovery.csv", truth_directory / "instances_discovery.json", heldout_paths)

    for key, expected in json.loads((case_directory / "expected.json").read_text()).items():
        scale = 1 if isinstance(scores[key], int) else 100  # the file has percentages
        assert scores[key] * scale == pytest.approx(expected, abs=0.005), key

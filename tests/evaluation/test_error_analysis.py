import pytest
from hypothesis import given
from hypothesis import strategies as st

from objdisc.evaluation.error_analysis import analyze_errors
from support.builders import box_strategy, make_submission_table

BOX = (0, 0, 100, 100)
# Cluster 0 has the kites, which are novel, and cluster 1 has the cats, which are known.
BASE_OBJECTS = [(image_id, name, BOX) for image_id, name in enumerate(["kite"] * 5 + ["cat"] * 5)]
BASE_ROWS = [(image_id, BOX, image_id // 5) for image_id in range(10)]


@pytest.fixture(scope="module")
def compute_breakdown(make_ground_truth):
    def compute(extra_objects, extra_rows):
        ground_truth = make_ground_truth(BASE_OBJECTS + extra_objects)
        table = make_submission_table(BASE_ROWS + extra_rows)
        return analyze_errors(table, ground_truth, ground_truth.get_known_mask(["cat"]))

    return compute


@pytest.mark.parametrize(
    ("object_box", "region_box", "cluster_id", "object_error", "region_error"),
    [
        (BOX, BOX, 1, "wrong_cluster", "wrong_cluster"),
        (BOX, BOX, 2, "wrong_cluster", "wrong_cluster"),  # a discarded cluster
        (BOX, (0, 0, 100, 40), 0, "badly_placed", "badly_placed"),
        (BOX, (0, 0, 20, 20), 0, "missed_large", "part"),
        ((0, 0, 50, 50), (200, 0, 300, 100), 0, "missed_medium", "background"),
        ((0, 0, 20, 20), BOX, 0, "missed_small", "background"),
    ],
)
def test_error_gets_expected_type(compute_breakdown, object_box, region_box, cluster_id, object_error, region_error):
    breakdown = compute_breakdown([(10, "kite", object_box)], [(10, region_box, cluster_id)])

    assert (breakdown.objects["found"], breakdown.objects[object_error]) == pytest.approx((5 / 6, 1 / 6))
    assert (breakdown.regions["right"], breakdown.regions[region_error]) == pytest.approx((10 / 11, 1 / 11))


def test_region_around_two_objects_is_group(compute_breakdown):
    breakdown = compute_breakdown([(10, "fork", (0, 0, 20, 20)), (10, "fork", (50, 50, 70, 70))], [(10, BOX, 0)])

    assert breakdown.regions["group"] == pytest.approx(1 / 11)


def test_novel_classes_have_equal_weight(compute_breakdown):
    breakdown = compute_breakdown([(10, "fork", (0, 0, 20, 20)), (10, "fork", (50, 50, 70, 70))], [])

    assert breakdown.objects["missed_small"] == pytest.approx(1 / 2)


@given(st.lists(box_strategy, max_size=4), st.lists(box_strategy, max_size=4))
def test_fractions_sum_to_one(compute_breakdown, object_boxes, region_boxes):
    breakdown = compute_breakdown([(10, "kite", box) for box in object_boxes], [(10, box, 0) for box in region_boxes])

    assert sum(breakdown.objects.values()) == pytest.approx(1)
    assert sum(breakdown.regions.values()) == pytest.approx(1)

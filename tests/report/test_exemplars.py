import numpy as np
import pytest

from objdisc.report.exemplars import ClusterExemplars, select_cluster_exemplars
from objdisc.run_store.completed_run import CompletedRun
from support.builders import make_known_predictions, make_regions


def test_typical_regions_prefer_distinct_images_and_borderline_ones_are_least_similar():
    boxes = np.arange(6)[:, None] * np.ones(4)  # each box holds its region's index
    members = make_regions(np.ones((6, 2)), image_indices=np.array([0, 0, 1, 2, 3, 4]), boxes=boxes)

    exemplars = ClusterExemplars.from_members(members, np.array([0.9, 0.8, 0.7, 0.6, 0.1, 0.5]))

    assert exemplars.boxes[:, 0].tolist() == [0, 2, 3, 5, 4, 1]
    assert exemplars.typical_count == 4


def test_nearest_known_class_has_highest_mean_probability():
    known = make_known_predictions(3, classes=np.array([0, 0, 2]), probabilities=np.array([0.2, 0.3, 0.9]))

    exemplars = ClusterExemplars.from_members(make_regions(np.ones((3, 2)), known=known), np.ones(3))

    assert exemplars.nearest_known_class == 2
    assert exemplars.known_class_probability == pytest.approx(0.3)


def test_select_cluster_exemplars_applies_review(golden_run):
    exemplars_by_cluster = select_cluster_exemplars(CompletedRun.load(golden_run), [])

    assert list(exemplars_by_cluster) == [0, 1, 3, 4, 6, 7, 8]  # 2 is rejected, and 5 is merged into 4
    assert [exemplar.image_index for exemplar in exemplars_by_cluster[4]] == [2, 4, 8, 10, 14, 12]
    assert len(exemplars_by_cluster[7]) == 6  # of 12 typical regions

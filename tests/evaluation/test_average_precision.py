import numpy as np
import pytest

from objdisc.data.formats.coco import to_coco_box
from objdisc.evaluation.average_precision import compute_detection_metrics
from support.builders import make_submission_table
from support.coco_evaluation import evaluate_with_pycocotools, get_precision_curves

LEFT_BOX = (0, 0, 10, 10)
RIGHT_BOX = (20, 0, 30, 10)


@pytest.mark.parametrize("seed", range(5))
def test_map50_matches_pycocotools(make_ground_truth, seed):
    # The data has tied scores, crowds, and images with more than 100 detections.
    rng = np.random.default_rng(seed)
    boxes = [LEFT_BOX, RIGHT_BOX, (0, 0, 10, 14), (50, 50, 60, 60)]
    objects = [(image_id, "a", boxes[rng.integers(3)], bool(rng.random() < 0.2)) for image_id in (2, 2, 2, 4, 4, 5)]
    objects = [entry if entry[3] else entry[:3] for entry in objects]
    ground_truth = make_ground_truth([(1, "b", LEFT_BOX), (2, "a", LEFT_BOX), (3, "b", LEFT_BOX), *objects])
    image_ids = sorted([*[1, 2] * 110, *rng.integers(1, 6, 20).tolist()])
    rows = [(image_id, boxes[rng.integers(4)], 0, rng.integers(1, 40) / 40) for image_id in image_ids]

    known_mask = ground_truth.get_known_mask(["a"])
    metrics = compute_detection_metrics(make_submission_table(rows), {0: "a"}, ground_truth, known_mask)

    results = [
        {"image_id": image_id, "bbox": to_coco_box(box), "category_id": 1, "score": score}
        for image_id, box, _, score in rows
    ]
    expected = get_precision_curves(evaluate_with_pycocotools(ground_truth.path, results), "a")[0].mean()
    assert metrics["map50_known"] == pytest.approx(expected)


def test_duplicate_is_false_positive_but_detection_on_crowd_is_ignored(make_ground_truth):
    ground_truth = make_ground_truth([(1, "kite", LEFT_BOX), (2, "kite", LEFT_BOX), (1, "kite", RIGHT_BOX, True)])
    rows = [(1, RIGHT_BOX, 1, 0.95), (1, LEFT_BOX, 1, 0.9), (1, LEFT_BOX, 1, 0.8), (2, LEFT_BOX, 1, 0.7)]

    metrics = compute_detection_metrics(make_submission_table(rows), {1: "kite"}, ground_truth, np.array([False]))

    assert metrics["map50_voc"] == pytest.approx((1 + 2 / 3) / 2)
    assert metrics["map50"] == pytest.approx((51 + 50 * 2 / 3) / 101)


def test_map50_first80_ignores_cluster_ids_from_80(make_ground_truth):
    ground_truth = make_ground_truth([(1, "cat", LEFT_BOX), (1, "kite", RIGHT_BOX)])
    table = make_submission_table([(1, LEFT_BOX, 79, 0.9), (1, RIGHT_BOX, 80, 0.9)])

    metrics = compute_detection_metrics(table, {79: "cat", 80: "kite"}, ground_truth, np.array([True, False]))

    assert metrics["map50"] == pytest.approx(1)
    assert metrics["map50_first80"] == pytest.approx(1 / 2)

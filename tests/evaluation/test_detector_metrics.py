import json

import numpy as np
import pytest

from objdisc.data.class_names import match_class_names
from objdisc.data.formats.coco import encode_coco_results
from objdisc.evaluation.detector_metrics import Confusion, compute_detector_metrics
from objdisc.evaluation.labels import EvaluationLabels
from objdisc.structures.detections import ThresholdedDetections
from support.builders import make_coco, save_image, save_json
from support.coco_evaluation import evaluate_with_pycocotools, get_precision_curves

CLASS_NAMES = ["cat", "dog", "eel", "undetected", "absent"]
CLUSTER_NAMES = {0: "Dog", 2: "cat", 3: "cluster-3", 4: "eel", 5: "absent", 6: "cat"}
LEFT_BOX = (0, 0, 10, 10)
RIGHT_BOX = (20, 0, 30, 10)


def read_labels(directory, objects, image_ids):
    content = make_coco(objects, CLASS_NAMES, {image_id: f"{image_id}.jpg" for image_id in image_ids})
    for image_id in image_ids:
        save_image(directory / f"{image_id}.jpg", size=(60, 60))
    return EvaluationLabels.read(save_json(directory / "labels.json", content))


def make_detections(labels, rows, threshold=0.5):
    """Build detections from tuples of (COCO image id, box, cluster id, score)."""
    scores = np.array([row[3] for row in rows], float)
    return ThresholdedDetections(
        image_indices=np.array([labels.image_ids.index(row[0]) for row in rows], np.int64),
        boxes=np.array([row[1] for row in rows], float).reshape(-1, 4),
        class_ids=np.array([row[2] for row in rows], np.int64),
        scores=scores,
        is_confident=scores >= threshold,
    )


def compute_reference(directory, labels, detections):
    class_indices = match_class_names(CLUSTER_NAMES, labels.class_names)
    category_ids = {cluster_id: labels.category_ids[index] for cluster_id, index in class_indices.items()}
    results = json.loads(encode_coco_results(detections, labels.image_ids, labels.file_names, category_ids))
    return evaluate_with_pycocotools(directory / "labels.json", results)


@pytest.mark.parametrize("seed", range(12))
def test_metrics_match_pycocotools(tmp_path, seed):
    # The data has unsorted ids, tied scores, crowds, boxes across the border, images without objects, and an image with
    # more than 100 detections of a class.
    rng = np.random.default_rng(seed)
    image_ids = rng.choice(200, 6, replace=False).tolist()

    def draw_box():
        corner = rng.integers(0, 50, 2)
        return [*corner.tolist(), *(corner + rng.integers(12, 30, 2)).tolist()]

    objects = [(image_ids[rng.integers(4)], CLASS_NAMES[index % 4], draw_box()) for index in range(24)]
    objects += [(image_ids[rng.integers(5)], CLASS_NAMES[rng.integers(5)], draw_box(), True) for _ in range(6)]
    labels = read_labels(tmp_path, objects, image_ids)
    rows = [(image_ids[0], draw_box(), 2, rng.integers(1, 12) / 20) for _ in range(110)]
    rows += [
        (image_id, draw_box(), rng.choice([*CLUSTER_NAMES]), rng.integers(1, 20) / 20) for image_id in image_ids * 5
    ]
    for image_id, name, box, *_ in objects * 2:
        cluster_id = {"cat": rng.choice([2, 6]), "dog": 0}.get(name, 4)
        rows.append((image_id, box + rng.integers(-2, 3, 4), cluster_id, rng.integers(1, 20) / 20))
    detections = make_detections(labels, rows)

    metrics = compute_detector_metrics(detections, CLUSTER_NAMES, labels)

    expected = compute_reference(tmp_path, labels, detections)
    assert 0 < metrics.map50_95 < metrics.map50 < 1
    assert [metrics.map50_95, metrics.map50] == pytest.approx(expected.stats[:2], abs=1e-12)
    assert list(metrics.classes) == CLASS_NAMES[:4]
    confident = compute_reference(tmp_path, labels, detections[detections.is_confident])
    for index, (name, actual) in enumerate(metrics.classes.items()):
        curves = get_precision_curves(expected, name)
        assert [actual.ap50, actual.ap50_95] == pytest.approx([curves[0].mean(), curves.mean()], abs=1e-12)
        assert actual.recall == pytest.approx(confident.eval["recall"][0, index, 0, -1])
        false_positive_count = sum(
            ((image["dtMatches"][0] == 0) & ~image["dtIgnore"][0].astype(bool)).sum()
            for image in filter(None, confident.evalImgs)
            if image["category_id"] == index + 1 and image["aRng"] == confident.params.areaRng[0]
        )
        assert actual.false_positive_count == false_positive_count


def test_no_detections_score_zero(tmp_path):
    labels = read_labels(tmp_path, [(1, "cat", LEFT_BOX)], [1])

    metrics = compute_detector_metrics(make_detections(labels, []), CLUSTER_NAMES, labels)

    assert (metrics.map50, metrics.map50_95, metrics.precision, metrics.recall, metrics.confusions) == (0, 0, 0, 0, [])


def test_precision_recall_and_confusions_count_confident_detections(tmp_path):
    objects = [(1, "cat", LEFT_BOX), (1, "dog", RIGHT_BOX), (2, "dog", LEFT_BOX), (2, "cat", RIGHT_BOX)]
    labels = read_labels(tmp_path, objects, [1, 2, 3])
    rows = [
        (1, LEFT_BOX, 2, 0.9),  # correct
        (1, LEFT_BOX, 6, 0.8),  # a duplicate
        (1, RIGHT_BOX, 2, 0.7),  # a dog as a cat
        (2, LEFT_BOX, 6, 0.7),  # the same
        (2, RIGHT_BOX, 3, 0.6),  # a cat in an unnamed cluster
        (2, RIGHT_BOX, 2, 0.4),  # correct, but below the threshold
        (2, RIGHT_BOX, 0, 0.4),  # wrong, but below the threshold
        (3, LEFT_BOX, 2, 0.9),  # in an image without objects
    ]

    metrics = compute_detector_metrics(make_detections(labels, rows), CLUSTER_NAMES, labels)

    cat = metrics.classes["cat"]
    assert (cat.precision, cat.recall, cat.cluster_ids) == (1 / 5, 1 / 2, [2, 6])
    assert (metrics.precision, metrics.recall) == (1 / 5, 1 / 4)
    assert metrics.confusions == [Confusion("dog", "cat", 2), Confusion("cat", "cluster-3", 1)]


def test_correct_detection_is_not_confused_with_an_object_that_it_overlaps_more(tmp_path):
    labels = read_labels(tmp_path, [(1, "cat", (0, 0, 10, 12)), (1, "dog", LEFT_BOX)], [1])

    metrics = compute_detector_metrics(make_detections(labels, [(1, LEFT_BOX, 2, 0.9)]), CLUSTER_NAMES, labels)

    assert (metrics.classes["cat"].recall, metrics.confusions) == (1, [])

"""The part `scoring`: objdisc's detection metrics against pycocotools' default evaluation, on synthetic boxes."""

import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.synthetic_boxes import CLASS_COUNT, write_ground_truth
from benchmarks.timing import Measurement, print_comparison, run_in_new_process
from objdisc.data.formats.coco import to_coco_box
from objdisc.data.formats.submission import (
    DETECTION_COLUMNS,
    SubmissionTable,
    read_submission_csv,
    write_submission_csv,
)
from objdisc.evaluation.average_precision import compute_detection_metrics
from objdisc.evaluation.ground_truth import GroundTruth

DETECTIONS_PER_IMAGE = 40
GROUND_TRUTH_FILE_NAME = "truth.json"
CSV_FILE_NAME = "detections.csv"
COCO_RESULTS_FILE_NAME = "detections.json"


def compare_scoring(image_count: int, round_count: int) -> None:
    """Print the time, the memory and the AP50 of each implementation."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        _write_inputs(directory, image_count)
        peers = {"pycocotools": lambda: run_in_new_process(_measure_pycocotools, directory)}
        candidates = {"objdisc": lambda: run_in_new_process(_measure_objdisc, directory)}
        print_comparison(f"Detection scoring, {image_count} images", peers, candidates, round_count)


def _write_inputs(directory: Path, image_count: int) -> None:
    """Each detection is a ground-truth box with a random offset, and half of them have the correct class."""
    rng = np.random.default_rng(0)
    objects = write_ground_truth(directory / GROUND_TRUTH_FILE_NAME, image_count, rng)
    detection_count = image_count * DETECTIONS_PER_IMAGE
    targets = objects[np.sort(rng.integers(len(objects), size=detection_count))]
    boxes = (targets.boxes + np.tile(rng.normal(0, 20, (detection_count, 2)), 2)).round(2)
    has_correct_class = rng.random(detection_count) < 0.5
    class_indices = np.where(has_correct_class, targets.class_indices, rng.integers(CLASS_COUNT, size=detection_count))
    scores = rng.random(detection_count).round(6)

    table = SubmissionTable(image_ids=targets.image_indices, boxes=boxes, cluster_ids=class_indices, scores=scores)
    write_submission_csv([table], DETECTION_COLUMNS, directory / CSV_FILE_NAME)
    rows = zip(targets.image_indices.tolist(), boxes.tolist(), class_indices.tolist(), scores.tolist(), strict=True)
    coco_results = [
        {"image_id": image_id, "bbox": to_coco_box(box), "category_id": class_index, "score": score}
        for image_id, box, class_index, score in rows
    ]
    (directory / COCO_RESULTS_FILE_NAME).write_text(json.dumps(coco_results))


def _measure_objdisc(directory: Path) -> Measurement:
    start_time = time.monotonic()
    ground_truth = GroundTruth.read(directory / GROUND_TRUTH_FILE_NAME)
    table = read_submission_csv(directory / CSV_FILE_NAME, DETECTION_COLUMNS)
    class_name_by_cluster = dict(enumerate(ground_truth.class_names))
    metrics = compute_detection_metrics(table, class_name_by_cluster, ground_truth, ground_truth.get_known_mask(None))
    return Measurement.from_current_process(time.monotonic() - start_time, f"AP50 {metrics['map50']:.6f}")


def _measure_pycocotools(directory: Path) -> Measurement:
    start_time = time.monotonic()
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO(directory / GROUND_TRUTH_FILE_NAME)
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(str(directory / COCO_RESULTS_FILE_NAME)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return Measurement.from_current_process(time.monotonic() - start_time, f"AP50 {evaluation.stats[1]:.6f}")

"""`evaluate`: runs a trained detector on labeled images, and scores it by class name."""

from dataclasses import replace

import numpy as np

from objdisc.data.annotations import BOX_DECIMALS, SCORE_DECIMALS
from objdisc.data.class_names import match_class_names
from objdisc.data.formats.coco import encode_coco_results
from objdisc.errors import InputError
from objdisc.evaluation.detector_metrics import DetectorMetrics, compute_detector_metrics
from objdisc.evaluation.labels import EvaluationLabels
from objdisc.inference.cluster_names import get_reported_names
from objdisc.inference.metadata import find_detector_directory
from objdisc.inference.writers import PredictionWriter
from objdisc.progress import ProgressCallback
from objdisc.storage.outputs import open_output_file
from objdisc.storage.paths import StoragePath
from objdisc.workflows.prediction_outputs import validate_prediction_outputs


def evaluate_detector(
    detector_path: StoragePath,
    labels_path: StoragePath,
    coco_path: StoragePath | None,
    device: str | None,
    progress: ProgressCallback,
    owns_process: bool = False,
) -> DetectorMetrics:
    """Score the detector of a finished run, or a detector directory, on COCO, VOC or YOLO labels.

    Args:
        coco_path: receives the detections of the labeled classes, as COCO results with the labels' own ids.
        device: None selects the GPU if there is one.
        owns_process: true in a command, which may tune the process-wide allocator.
    """
    detector_directory = find_detector_directory(detector_path)
    labels = EvaluationLabels.read(labels_path)
    validate_prediction_outputs(PredictionWriter(coco_path=coco_path), labels.images, [labels_path])
    from objdisc.backends.devices import configure_malloc  # imports torch
    from objdisc.inference.detector import Detector
    from objdisc.workflows.predict import detect_objects

    if owns_process:
        configure_malloc()
    detector = Detector.load(detector_directory, device)
    detections, decode_errors = detect_objects(detector, labels.images, None, progress)
    if decode_errors:  # every image was decoded when the labels were read
        raise InputError(f"an image changed during the evaluation: {next(iter(decode_errors.values()))}")
    # Rounded as in the results file, so that pycocotools computes the same metrics from that file.
    detections = replace(
        detections,
        boxes=detections.boxes.astype(np.float64).round(BOX_DECIMALS),
        scores=detections.scores.astype(np.float64).round(SCORE_DECIMALS),
    )
    cluster_names = get_reported_names(detector.metadata)
    if coco_path:
        class_indices = match_class_names(cluster_names, labels.class_names)
        category_ids = {cluster_id: labels.category_ids[index] for cluster_id, index in class_indices.items()}
        with open_output_file(coco_path) as file:
            file.write(encode_coco_results(detections, labels.image_ids, labels.file_names, category_ids))
    return compute_detector_metrics(detections, cluster_names, labels)

"""A detector's metrics by class name. docs/scores.md defines them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from objdisc.data.class_names import match_class_names
from objdisc.data.problems import InputProblem
from objdisc.evaluation.average_precision import COCO_IOU_THRESHOLDS, match_detections
from objdisc.evaluation.ground_truth import UNMATCHED, GroundTruthObjects
from objdisc.evaluation.labels import EvaluationLabels
from objdisc.evaluation.matching import MIN_IOU
from objdisc.structures.arrays import Array, group_indices
from objdisc.structures.boxes import compute_iou
from objdisc.structures.detections import DetectionBatch, ThresholdedDetections


@dataclass(frozen=True)
class ClassMetrics:
    """The metrics of one labeled class. The counts of detections are of confident ones, at IoU 0.5."""

    cluster_ids: list[int]  # the clusters that have the class's name
    object_count: int  # without crowds
    true_positive_count: int
    false_positive_count: int
    precision_curves: Array = field(repr=False, compare=False)  # [10, 101], as in `CocoMatches`

    @property
    def ap50(self) -> float:
        return float(self.precision_curves[0].mean())

    @property
    def ap50_95(self) -> float:
        return float(self.precision_curves.mean())

    @property
    def precision(self) -> float:
        return self.true_positive_count / max(1, self.true_positive_count + self.false_positive_count)

    @property
    def recall(self) -> float:
        return self.true_positive_count / self.object_count


@dataclass(frozen=True)
class Confusion:
    """The number of confident detections with one name that lie on objects of another class."""

    labeled_name: str
    predicted_name: str
    count: int


@dataclass(frozen=True)
class DetectorMetrics:
    """A detector's metrics on a labeled set. All scores are fractions."""

    image_count: int
    classes: dict[str, ClassMetrics]  # by name, for each class that has an object
    confusions: list[Confusion]  # by descending count
    skipped_labels: list[InputProblem]

    @property
    def map50(self) -> float:
        return fmean(metrics.ap50 for metrics in self.classes.values())

    @property
    def map50_95(self) -> float:
        return fmean(metrics.ap50_95 for metrics in self.classes.values())

    @property
    def precision(self) -> float:
        """The precision of all classes' detections together."""
        false_positive_count = sum(metrics.false_positive_count for metrics in self.classes.values())
        return self._true_positive_count / max(1, self._true_positive_count + false_positive_count)

    @property
    def recall(self) -> float:
        """The recall of all classes' objects together."""
        return self._true_positive_count / self.object_count

    @property
    def object_count(self) -> int:
        return sum(metrics.object_count for metrics in self.classes.values())

    @property
    def _true_positive_count(self) -> int:
        return sum(metrics.true_positive_count for metrics in self.classes.values())

    def to_json(self) -> dict[str, Any]:
        """Return the object that `objdisc evaluate --json` prints."""
        return {
            "map50": self.map50,
            "map50_95": self.map50_95,
            "precision": self.precision,
            "recall": self.recall,
            "images": self.image_count,
            "objects": self.object_count,
            "classes": {
                name: {
                    "ap50": metrics.ap50,
                    "ap50_95": metrics.ap50_95,
                    "precision": metrics.precision,
                    "recall": metrics.recall,
                    "objects": metrics.object_count,
                    "true_positives": metrics.true_positive_count,
                    "false_positives": metrics.false_positive_count,
                    "clusters": metrics.cluster_ids,
                }
                for name, metrics in self.classes.items()
            },
            "confusions": [
                {"labeled": confusion.labeled_name, "predicted": confusion.predicted_name, "count": confusion.count}
                for confusion in self.confusions
            ],
            "skipped": [asdict(problem) for problem in self.skipped_labels],
        }


def compute_detector_metrics(
    detections: ThresholdedDetections, cluster_names: Mapping[int, str], labels: EvaluationLabels
) -> DetectorMetrics:
    """Score `detections`, whose image indices refer to `labels.images`.

    Args:
        cluster_names: by id, for every cluster of `detections`. One without a class's name counts only in confusions.
    """
    class_index_by_cluster = match_class_names(cluster_names, labels.class_names)
    predicted_classes = np.array(
        [class_index_by_cluster.get(cluster_id, UNMATCHED) for cluster_id in detections.class_ids.tolist()], np.int64
    )
    single_objects = labels.objects[~labels.objects.is_crowd]
    may_be_confused = detections.is_confident.copy()
    classes = {}
    for class_index, object_indices in group_indices(single_objects.class_indices):
        objects = labels.objects[labels.objects.class_indices == class_index]
        is_predicted = predicted_classes == class_index
        confident_rows = np.flatnonzero(is_predicted & detections.is_confident)
        matches = match_detections(detections[confident_rows], objects, COCO_IOU_THRESHOLDS[:1])
        may_be_confused[confident_rows] = matches.is_false_positive
        classes[labels.class_names[class_index]] = ClassMetrics(
            cluster_ids=[cluster_id for cluster_id, index in class_index_by_cluster.items() if index == class_index],
            object_count=len(object_indices),
            true_positive_count=int(matches.is_true_positive.sum()),
            false_positive_count=int(matches.is_false_positive.sum()),
            precision_curves=match_detections(detections[is_predicted], objects, COCO_IOU_THRESHOLDS).precision_curves,
        )
    predicted_names = {
        **cluster_names,
        **{cluster_id: labels.class_names[index] for cluster_id, index in class_index_by_cluster.items()},
    }
    confusions = _count_confusions(detections[may_be_confused], predicted_names, single_objects, labels.class_names)
    return DetectorMetrics(len(labels.images), classes, confusions, labels.skipped_labels)


def _count_confusions(
    detections: DetectionBatch,
    predicted_names: Mapping[int, str],
    objects: GroundTruthObjects,
    class_names: Sequence[str],
) -> list[Confusion]:
    """Count the detections whose most overlapped object reaches `MIN_IOU` and has another class."""
    object_indices_by_image = dict(group_indices(objects.image_indices))
    counts: Counter[tuple[str, str]] = Counter()
    for image_index, rows in group_indices(detections.image_indices):
        if image_index not in object_indices_by_image:
            continue
        image_objects = objects[object_indices_by_image[image_index]]
        all_ious = compute_iou(detections.boxes[rows], image_objects.boxes)
        for cluster_id, ious in zip(detections.class_ids[rows].tolist(), all_ious, strict=True):
            labeled_name = class_names[image_objects.class_indices[ious.argmax()]]
            if ious.max() >= MIN_IOU and labeled_name != predicted_names[cluster_id]:
                counts[labeled_name, predicted_names[cluster_id]] += 1
    return [Confusion(*names, count) for names, count in counts.most_common()]

"""A breakdown of a submission's errors, per novel object and per region. docs/scores.md defines the error types."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from objdisc.data.formats.submission import SubmissionTable
from objdisc.evaluation.ground_truth import UNMATCHED, GroundTruth
from objdisc.evaluation.matching import MIN_IOU, compute_cluster_purities, match_regions
from objdisc.structures.arrays import Array, group_indices
from objdisc.structures.boxes import compute_areas, compute_intersections, compute_iou

OBJECT_ERROR_TYPES = ("found", "wrong_cluster", "badly_placed", "missed_small", "missed_medium", "missed_large")
REGION_ERROR_TYPES = ("right", "wrong_cluster", "badly_placed", "part", "group", "background")
MIN_LOCALIZATION_ERROR_IOU = 0.3
MIN_CONTAINMENT = 0.8  # the fraction of a box's area that lies inside another box
MAX_SMALL_AREA = 32**2  # COCO's size ranges
MAX_MEDIUM_AREA = 96**2


@dataclass(frozen=True)
class ErrorBreakdown:
    """The fraction of each error type. Each mapping sums to 1, unless there is nothing to count."""

    objects: dict[str, float]  # novel objects; as in the novel AuC, each class has the same weight
    regions: dict[str, float]


def analyze_errors(table: SubmissionTable, ground_truth: GroundTruth, known_mask: Array) -> ErrorBreakdown:
    """Assign each object and each region the first error type that applies, and return the fractions."""
    objects = ground_truth.objects
    matches = match_regions(table, ground_truth)
    clusters = compute_cluster_purities(matches, len(ground_truth.class_names))
    class_index_by_cluster = {cluster.id: cluster.class_index for cluster in clusters}
    predicted_classes = np.array(
        [class_index_by_cluster.get(cluster_id, UNMATCHED) for cluster_id in table.cluster_ids.tolist()], dtype=np.int64
    )
    region_indices_by_image = dict(group_indices(np.where(table.cluster_ids < 0, UNMATCHED, matches.image_indices)))
    object_errors = np.zeros(len(objects), dtype=np.int64)
    region_errors = np.full(len(table), REGION_ERROR_TYPES.index("background"))
    for image_index, object_indices in group_indices(objects.image_indices):
        region_indices = region_indices_by_image.get(image_index, np.zeros(0, dtype=np.int64))
        same_class_mask = objects.class_indices[object_indices, None] == predicted_classes[region_indices]
        object_errors[object_indices], region_errors[region_indices] = _classify_errors(
            objects.boxes[object_indices], table.boxes[region_indices], same_class_mask
        )
    object_weights = ~known_mask[objects.class_indices] / ground_truth.count_objects_per_class()[objects.class_indices]
    return ErrorBreakdown(
        objects=_compute_fractions(OBJECT_ERROR_TYPES, object_errors, object_weights),
        regions=_compute_fractions(REGION_ERROR_TYPES, region_errors),
    )


def _classify_errors(object_boxes: Array, region_boxes: Array, same_class_mask: Array) -> tuple[Array, Array]:
    """Return the error type indices of one image's objects and regions. `same_class_mask` is [objects, regions]."""
    iou = compute_iou(object_boxes, region_boxes)
    intersections = compute_intersections(object_boxes, region_boxes)
    object_areas = compute_areas(object_boxes)
    overlap_masks = [(iou >= MIN_IOU) & same_class_mask, iou >= MIN_IOU, iou >= MIN_LOCALIZATION_ERROR_IOU]
    is_part = (intersections > MIN_CONTAINMENT * compute_areas(region_boxes)).any(axis=0)
    is_group = (intersections > MIN_CONTAINMENT * object_areas[:, None]).sum(axis=0) > 1
    object_errors = _find_first_true(
        *(mask.any(axis=1) for mask in overlap_masks), object_areas < MAX_SMALL_AREA, object_areas < MAX_MEDIUM_AREA
    )
    region_errors = _find_first_true(*(mask.any(axis=0) for mask in overlap_masks), is_part, is_group)
    return object_errors, region_errors


def _find_first_true(*conditions: ArrayLike) -> Array:
    """Return, per element, the index of the first true condition, or `len(conditions)` if all are false."""
    return np.asarray(np.stack([*conditions, np.ones_like(conditions[0])]).argmax(axis=0))


def _compute_fractions(
    error_types: tuple[str, ...], error_indices: Array, weights: Array | None = None
) -> dict[str, float]:
    totals = np.bincount(error_indices, weights, minlength=len(error_types))
    return dict(zip(error_types, (totals / (totals.sum() or 1)).tolist(), strict=True))

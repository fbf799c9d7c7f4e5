"""Average precision, by COCO's rules and by VOC's."""

import contextlib
import io
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from objdisc.data.formats.submission import SubmissionTable
from objdisc.evaluation.ground_truth import UNMATCHED, GroundTruth, GroundTruthObjects
from objdisc.evaluation.matching import MIN_IOU
from objdisc.structures.arrays import Array, group_indices
from objdisc.structures.boxes import compute_iou
from objdisc.structures.detections import DetectionBatch

OFFICIAL_CLUSTER_LIMIT = 80  # the organizers' script ignores this cluster id and all higher ones
MAX_DETECTIONS_PER_IMAGE = 100  # per class, as in COCO
COCO_IOU_THRESHOLDS = np.linspace(MIN_IOU, 0.95, 10)


@dataclass(frozen=True)
class CocoMatches:
    """pycocotools' evaluation of one class. A detection on a crowd, or beyond the limit per image, is in no mask."""

    precision_curves: Array  # [T, 101] for each IoU threshold, at the recalls 0, 0.01, ..., 1
    is_true_positive: Array  # [N] at the first IoU threshold
    is_false_positive: Array  # [N]


def compute_detection_metrics(
    table: SubmissionTable, class_name_by_cluster: Mapping[int, str], ground_truth: GroundTruth, known_mask: Array
) -> dict[str, float]:
    """Return the mAP metrics of docs/scores.md, averaged over the classes that have a non-crowd object.

    Args:
        table: Detections, with scores.
        class_name_by_cluster: The class that each cluster predicts. Detections of other clusters are ignored.
        ground_truth: The objects in the same images.
        known_mask: [C], true for the known classes of `ground_truth`.
    """
    assert table.scores is not None
    class_index_by_cluster = {
        cluster_id: ground_truth.class_names.index(name)
        for cluster_id, name in class_name_by_cluster.items()
        if name in ground_truth.class_names
    }
    predicted_classes = np.array(
        [class_index_by_cluster.get(cluster_id, UNMATCHED) for cluster_id in table.cluster_ids.tolist()], dtype=np.int64
    )
    image_indices = ground_truth.find_image_indices(table.image_ids)
    all_detections = DetectionBatch(
        image_indices=image_indices, boxes=table.boxes, class_ids=table.cluster_ids, scores=table.scores
    )
    all_objects = ground_truth.objects
    present_classes = np.unique(all_objects.class_indices[~all_objects.is_crowd])
    coco_ap, limited_ap, voc_ap = np.zeros((3, len(present_classes)))
    for index, class_index in enumerate(present_classes):
        detections = all_detections[(predicted_classes == class_index) & (image_indices != UNMATCHED)]
        objects = all_objects[all_objects.class_indices == class_index]
        coco_ap[index] = _compute_coco_ap(detections, objects)
        voc_ap[index] = _compute_voc_ap(detections, objects)
        below_limit = detections.class_ids < OFFICIAL_CLUSTER_LIMIT
        limited_ap[index] = coco_ap[index] if below_limit.all() else _compute_coco_ap(detections[below_limit], objects)
    return {
        "map50": _compute_mean_or_zero(coco_ap),
        "map50_known": _compute_mean_or_zero(coco_ap[known_mask[present_classes]]),
        "map50_novel": _compute_mean_or_zero(coco_ap[~known_mask[present_classes]]),
        "map50_first80": _compute_mean_or_zero(limited_ap),
        "map50_voc": _compute_mean_or_zero(voc_ap),
    }


def _compute_mean_or_zero(values: Array) -> float:
    return float(values.sum() / max(len(values), 1))


def _compute_coco_ap(detections: DetectionBatch, objects: GroundTruthObjects) -> float:
    return float(match_detections(detections, objects, COCO_IOU_THRESHOLDS[:1]).precision_curves.mean())


def match_detections(detections: DetectionBatch, objects: GroundTruthObjects, iou_thresholds: Array) -> CocoMatches:
    """Evaluate the detections of one class against its objects, of which at least one is not a crowd."""
    is_true_positive, is_false_positive = np.zeros((2, len(detections)), dtype=bool)
    order = np.lexsort([-detections.scores, detections.image_indices])
    sorted_images = detections.image_indices[order]
    rank_in_image = np.arange(len(sorted_images)) - sorted_images.searchsorted(sorted_images)
    kept_indices = order[rank_in_image < MAX_DETECTIONS_PER_IMAGE]
    detections = detections[kept_indices]
    # pycocotools' cost is per image, so all images without the class become one. Ranks preserve the order of ties.
    image_indices = _merge_images_without_objects(detections, objects)
    ranks = np.argsort(-detections.scores, kind="stable").argsort()
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(
            _build_coco_index(objects.image_indices, objects.boxes, iscrowd=objects.is_crowd),
            _build_coco_index(image_indices, detections.boxes, score=-ranks),
            "bbox",
        )
        parameters = evaluation.params
        parameters.imgIds = [UNMATCHED, *parameters.imgIds]
        parameters.iouThrs = iou_thresholds
        parameters.maxDets = [len(ranks)]
        parameters.areaRng = [[0, np.inf]]
        parameters.areaRngLbl = ["all"]
        evaluation.evaluate()
        evaluation.accumulate()
    for image in filter(None, evaluation.evalImgs):
        indices = kept_indices[np.array(image["dtIds"], dtype=np.int64) - 1]
        is_counted = np.logical_not(image["dtIgnore"][0])
        is_true_positive[indices] = is_counted & (image["dtMatches"][0] > 0)
        is_false_positive[indices] = is_counted & (image["dtMatches"][0] == 0)
    return CocoMatches(evaluation.eval["precision"][:, :, 0, 0, 0], is_true_positive, is_false_positive)


def _build_coco_index(image_indices: Array, boxes: Array, **extra_fields: Array) -> COCO:
    sizes = boxes[:, 2:] - boxes[:, :2]
    annotation_fields = {
        "id": np.arange(len(boxes)) + 1,  # pycocotools reads id 0 as "unmatched"
        "image_id": image_indices,
        "category_id": np.zeros(len(boxes), int),
        "bbox": np.hstack([boxes[:, :2], sizes]),
        "area": sizes.prod(axis=1),
        **extra_fields,
    }
    rows = zip(*(values.tolist() for values in annotation_fields.values()), strict=True)
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_index} for image_index in np.unique(image_indices).tolist()],
        "categories": [{"id": 0}],
        "annotations": [dict(zip(annotation_fields, row, strict=True)) for row in rows],
    }
    coco.createIndex()
    return coco


def _compute_voc_ap(detections: DetectionBatch, objects: GroundTruthObjects) -> float:
    """Return one class's AP at every recall point. A crowd box is treated as VOC treats a difficult object."""
    detections = detections[np.argsort(-detections.scores, kind="stable")]
    object_indices_by_image = dict(group_indices(objects.image_indices))
    best_objects = np.full(len(detections), UNMATCHED)
    for image_index, detection_indices in group_indices(_merge_images_without_objects(detections, objects)):
        if image_index == UNMATCHED:
            continue
        object_indices = object_indices_by_image[image_index]
        iou = compute_iou(detections.boxes[detection_indices], objects.boxes[object_indices])
        is_match = iou.max(axis=1) >= MIN_IOU
        best_objects[detection_indices] = np.where(is_match, object_indices[iou.argmax(axis=1)], UNMATCHED)
    best_objects = best_objects[(best_objects == UNMATCHED) | ~objects.is_crowd[best_objects]]
    is_true_positive = np.zeros(len(best_objects), dtype=bool)
    is_true_positive[np.unique(best_objects, return_index=True)[1]] = True  # only an object's first detection counts
    is_true_positive &= best_objects != UNMATCHED
    precision = is_true_positive.cumsum() / np.arange(1, len(is_true_positive) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(envelope[is_true_positive].sum() / np.count_nonzero(~objects.is_crowd))


def _merge_images_without_objects(detections: DetectionBatch, objects: GroundTruthObjects) -> Array:
    """Return each detection's image index, or `UNMATCHED` if the image has none of `objects`."""
    return np.where(np.isin(detections.image_indices, objects.image_indices), detections.image_indices, UNMATCHED)

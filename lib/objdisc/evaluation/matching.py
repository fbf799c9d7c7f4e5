"""Matching regions to ground-truth objects, and clusters to classes, as the organizers' evaluator does."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from objdisc.data.formats.submission import SubmissionTable
from objdisc.evaluation.ground_truth import UNMATCHED, GroundTruth
from objdisc.structures.arrays import Array, group_indices
from objdisc.structures.boxes import compute_iou

MIN_IOU = 0.5
MIN_IMAGES_PER_CLUSTER = 5


@dataclass(frozen=True)
class Matches:
    """The relation of each region of a submission to the ground truth. An absent index is `UNMATCHED`."""

    image_indices: Array  # [R]
    cluster_ids: Array  # [R]
    overlapped_classes: Array  # [R] of the last object whose IoU is at least MIN_IOU; duplicates have one too
    matched_classes: Array  # [R] of the object that is matched to this region one-to-one


@dataclass(frozen=True)
class MatchedCluster:
    """A cluster with matches in at least `MIN_IMAGES_PER_CLUSTER` images. The evaluator discards all others."""

    id: int
    class_index: int  # the most frequent overlapped class
    purity: float  # the fraction of the regions that overlap that class
    region_count: int
    match_counts: Array  # [C] matched objects per class


def match_regions(table: SubmissionTable, ground_truth: GroundTruth) -> Matches:
    """Match each object, in file order, to the unmatched region of highest IoU. Negative cluster ids match nothing."""
    objects = ground_truth.objects
    image_indices = ground_truth.find_image_indices(table.image_ids)
    overlapped_classes = np.full(len(table), UNMATCHED)
    matched_classes = np.full(len(table), UNMATCHED)
    object_indices_by_image = dict(group_indices(objects.image_indices))
    for image_index, region_indices in group_indices(np.where(table.cluster_ids < 0, UNMATCHED, image_indices)):
        if image_index not in object_indices_by_image:
            continue
        object_indices = object_indices_by_image[image_index]
        iou = compute_iou(objects.boxes[object_indices], table.boxes[region_indices])  # [objects, regions]
        for row in np.flatnonzero(iou.max(axis=1) >= MIN_IOU):
            class_index = objects.class_indices[object_indices[row]]
            overlapped_classes[region_indices[iou[row] >= MIN_IOU]] = class_index
            unmatched_iou = iou[row] * (matched_classes[region_indices] == UNMATCHED)
            if unmatched_iou.max() >= MIN_IOU:
                matched_classes[region_indices[unmatched_iou.argmax()]] = class_index
    return Matches(image_indices, table.cluster_ids, overlapped_classes, matched_classes)


def compute_cluster_purities(matches: Matches, class_count: int) -> list[MatchedCluster]:
    """Return the class and purity of each cluster that the evaluator keeps, by ascending id."""
    clusters = []
    for cluster_id, member_indices in group_indices(matches.cluster_ids):
        matched_indices = member_indices[matches.matched_classes[member_indices] != UNMATCHED]
        if len(set(matches.image_indices[matched_indices])) < MIN_IMAGES_PER_CLUSTER:
            continue
        class_index, majority_count = find_majority_class(matches.overlapped_classes[member_indices])
        match_counts = np.bincount(matches.matched_classes[matched_indices], minlength=class_count)
        purity = majority_count / len(member_indices)
        clusters.append(MatchedCluster(cluster_id, class_index, purity, len(member_indices), match_counts))
    return clusters


def find_majority_class(class_indices: Array) -> tuple[int, int]:
    """Return the most frequent class other than `UNMATCHED`, and its count. A tie goes to the first occurrence."""
    counts = Counter(class_indices[class_indices != UNMATCHED].tolist())
    return counts.most_common(1)[0] if counts else (UNMATCHED, 0)

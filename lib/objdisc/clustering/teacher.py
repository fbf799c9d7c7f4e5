"""Clusters from a teacher model's detections, in place of k-means."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from objdisc.clustering.algorithm import Clustering
from objdisc.clustering.projection import EmbeddingProjection
from objdisc.clustering.region_statistics import MAX_REFERENCE_REGIONS, ClusteringParameters
from objdisc.errors import InputError
from objdisc.structures.arrays import Array, group_indices, l2_normalize
from objdisc.structures.boxes import compute_iou
from objdisc.structures.detections import DetectionBatch
from objdisc.structures.regions import UNASSIGNED, UNKNOWN_CLASS, Regions, RegionStream

# A region whose teacher score is between these two is neither background nor a cluster member.
MIN_TEACHER_SCORE = 0.1
MIN_MEMBER_SCORE = 0.2
MIN_MATCH_IOU = 0.5


@dataclass(frozen=True)
class TeacherAssignment:
    """One cluster for each of the teacher's classes that matches a region.

    A cluster's known class is the one for which the proposal generator gives its members the highest total score.
    """

    clustering: Clustering
    class_indices: Array  # [K] the teacher's class of each cluster, ascending
    is_background: Array  # [R]


def assign_teacher_classes(stream: RegionStream, detections: DetectionBatch, class_count: int) -> TeacherAssignment:
    """Assign each region to the class of the highest-scoring detection that matches it.

    Args:
        detections: The teacher's, with class ids in `range(class_count)`.

    Raises:
        InputError: No region matches a detection that scores `MIN_MEMBER_SCORE` or more.
    """
    projection = EmbeddingProjection.fit(stream.sample(MAX_REFERENCE_REGIONS), ClusteringParameters().whitening)
    detection_indices_by_image = dict(group_indices(detections.image_indices))
    teacher_classes = np.zeros(stream.region_count, np.int64)
    teacher_scores = np.zeros(stream.region_count, np.float32)
    vector_sums = np.zeros((class_count, projection.output_dim))
    known_score_sums = [defaultdict[int, float](float) for _ in range(class_count)]
    for rows, regions in stream.iterate_with_slices():
        teacher_classes[rows], teacher_scores[rows] = _match_detections(regions, detections, detection_indices_by_image)
        member_mask = teacher_scores[rows] >= MIN_MEMBER_SCORE
        members = regions[member_mask]
        member_classes = teacher_classes[rows][member_mask]
        np.add.at(vector_sums, member_classes, projection.project_regions(members))
        if members.known is not None:
            predictions = zip(member_classes, members.known.classes.tolist(), members.known.scores, strict=True)
            for teacher_class, known_class, known_score in predictions:
                known_score_sums[teacher_class][known_class] += known_score

    is_member = teacher_scores >= MIN_MEMBER_SCORE
    class_indices = np.unique(teacher_classes[is_member])
    if not len(class_indices):
        raise InputError(
            f"no region matches a teacher detection with a score of at least {MIN_MEMBER_SCORE}; "
            "try other names or more images"
        )
    clustering = Clustering(
        projection=projection,
        cluster_ids=np.where(is_member, np.searchsorted(class_indices, teacher_classes), UNASSIGNED),
        centroids=l2_normalize(vector_sums[class_indices]),
        known_classes=np.array([_select_known_class(known_score_sums[index]) for index in class_indices]),
    )
    return TeacherAssignment(clustering, class_indices, is_background=teacher_scores < MIN_TEACHER_SCORE)


def _match_detections(
    regions: Regions, detections: DetectionBatch, detection_indices_by_image: dict[int, Array]
) -> tuple[Array, Array]:
    """Return the [R] classes and scores of each region's best matching detection. The score is 0 without a match."""
    classes = np.zeros(len(regions), np.int64)
    scores = np.zeros(len(regions), np.float32)
    for image_index, region_indices in group_indices(regions.image_indices):
        if image_index in detection_indices_by_image:
            image_detections = detections[detection_indices_by_image[image_index]]
            match_mask = compute_iou(regions.boxes[region_indices], image_detections.boxes) >= MIN_MATCH_IOU
            match_scores = match_mask * image_detections.scores
            classes[region_indices] = image_detections.class_ids[match_scores.argmax(axis=1)]
            scores[region_indices] = match_scores.max(axis=1)
    return classes, scores


def _select_known_class(score_sums: dict[int, float]) -> int:
    return max(score_sums, key=score_sums.__getitem__, default=UNKNOWN_CLASS)

"""Metrics of discovered clusters. docs/scores.md defines each key."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from objdisc.data.formats.submission import SubmissionTable
from objdisc.evaluation.ground_truth import UNMATCHED, GroundTruth
from objdisc.evaluation.matching import MIN_IMAGES_PER_CLUSTER, MatchedCluster, Matches, find_majority_class
from objdisc.structures.arrays import Array, group_indices
from objdisc.structures.boxes import compute_iou

TOP_CLUSTER_COUNTS = (100, 200, 500, 1000)
MIN_RECOVERY_PURITY = 0.5
DUPLICATE_IOU = 0.7
MAX_CATCH_ALL_PURITY = 0.3
MIN_CATCH_ALL_FRACTION = 0.05  # of all regions


@dataclass(frozen=True)
class PurityCoverageCurve:
    """One point per cluster, by descending purity."""

    coverage: Array  # [K] cumulative
    purity: Array  # [K] running mean

    @classmethod
    def from_clusters(cls, clusters: Sequence[MatchedCluster], coverage_per_match: Array) -> Self:
        """Build the curve. `coverage_per_match` is [C]: the coverage that one matched object of each class adds."""
        clusters = sorted(clusters, key=lambda cluster: -cluster.purity)
        purity = np.cumsum([cluster.purity for cluster in clusters]) / np.arange(1, len(clusters) + 1)
        return cls(np.cumsum([cluster.match_counts @ coverage_per_match for cluster in clusters]), purity)

    @property
    def max_coverage(self) -> float:
        return float(self.coverage.max(initial=0))

    def compute_area(self, max_cluster_count: int | None = None) -> float:
        """Return the area under the first `max_cluster_count` points, or under all points."""
        return float(np.diff(self.coverage[:max_cluster_count], prepend=0) @ self.purity[:max_cluster_count])


@dataclass(frozen=True)
class DiscoveryCurves:
    """The curves of the clusters of novel classes and of known classes."""

    novel: PurityCoverageCurve
    known: PurityCoverageCurve

    @classmethod
    def from_clusters(cls, clusters: Sequence[MatchedCluster], ground_truth: GroundTruth, known_mask: Array) -> Self:
        """Build both curves. Each class contributes equally to the coverage."""
        object_counts = ground_truth.count_objects_per_class().clip(min=1)
        novel_clusters = [cluster for cluster in clusters if not known_mask[cluster.class_index]]
        known_clusters = [cluster for cluster in clusters if known_mask[cluster.class_index]]
        novel_class_count = (~known_mask).sum() + 1  # the evaluator counts the background as a novel class
        known_class_count = max(known_mask.sum(), 1)
        return cls(
            PurityCoverageCurve.from_clusters(novel_clusters, ~known_mask / object_counts / novel_class_count),
            PurityCoverageCurve.from_clusters(known_clusters, known_mask / object_counts / known_class_count),
        )


def compute_official_metrics(
    matches: Matches, clusters: Sequence[MatchedCluster], ground_truth: GroundTruth, known_mask: Array
) -> dict[str, float]:
    """Return the metrics of the organizers' evaluator."""
    curves = DiscoveryCurves.from_clusters(clusters, ground_truth, known_mask)
    weighted_match_count = sum(cluster.purity * cluster.match_counts.sum() for cluster in clusters)
    localized_images = set(matches.image_indices[matches.overlapped_classes != UNMATCHED])
    return {
        "ranking_score": float(weighted_match_count / len(ground_truth.objects)),
        "novel_auc": curves.novel.compute_area(),
        **{f"novel_auc_top{count}": curves.novel.compute_area(count) for count in TOP_CLUSTER_COUNTS},
        "known_auc": curves.known.compute_area(),
        "discovered_objects": len({cluster.class_index for cluster in clusters if not known_mask[cluster.class_index]}),
        "corloc": len(localized_images) / ground_truth.count_annotated_images(),
        "clusters": len(set(matches.cluster_ids)),
    }


def compute_strict_metrics(matches: Matches, ground_truth: GroundTruth, known_mask: Array) -> dict[str, float]:
    """Return the metrics that duplicate regions and catch-all clusters cannot raise."""
    novel_clusters = []  # class index, hit count, region count
    for _, member_indices in group_indices(matches.cluster_ids):
        matched_classes = matches.matched_classes[member_indices]
        class_index, hit_count = find_majority_class(matched_classes)
        hit_images = set(matches.image_indices[member_indices[matched_classes == class_index]])
        if hit_count and not known_mask[class_index] and len(hit_images) >= MIN_IMAGES_PER_CLUSTER:
            novel_clusters.append((class_index, hit_count, len(member_indices)))
    novel_clusters.sort(key=lambda cluster: (-cluster[1] / cluster[2], -cluster[1]))  # by purity, then by hit count
    class_indices, hit_counts, region_counts = np.array(novel_clusters, dtype=np.int64).reshape(-1, 3).T
    object_counts = ground_truth.count_objects_per_class()
    coverage = hit_counts / object_counts[class_indices] / np.count_nonzero(object_counts[~known_mask])
    return {
        "strict_auc": float(coverage @ (hit_counts.cumsum() / region_counts.cumsum())),
        "well_found_objects": len(set(class_indices[hit_counts / region_counts >= MIN_RECOVERY_PURITY])),
    }


def compute_redundancy_metrics(
    table: SubmissionTable, matches: Matches, clusters: Sequence[MatchedCluster], known_mask: Array
) -> dict[str, float]:
    """Return the measures of duplicate regions and catch-all clusters."""
    overlap_mask = matches.overlapped_classes != UNMATCHED
    boxes_per_image = (table.boxes[region_indices] for _, region_indices in group_indices(table.image_ids))
    return {
        "overlapping_pairs": sum(
            int(np.triu(compute_iou(boxes, boxes) > DUPLICATE_IOU, 1).sum()) for boxes in boxes_per_image
        ),
        "repeated_rows": float((matches.matched_classes[overlap_mask] == UNMATCHED).sum() / (overlap_mask.sum() or 1)),
        "catch_all_clusters": sum(
            not known_mask[cluster.class_index]
            and cluster.region_count > MIN_CATCH_ALL_FRACTION * len(table)
            and cluster.purity < MAX_CATCH_ALL_PURITY
            for cluster in clusters
        ),
    }

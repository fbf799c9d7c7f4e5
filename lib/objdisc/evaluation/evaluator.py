"""The entry points of evaluation. Scores are fractions or integer counts, under the keys of docs/scores.md."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from objdisc.data.formats.submission import DETECTION_COLUMNS, DISCOVERY_COLUMNS, SubmissionTable, read_submission_csv
from objdisc.evaluation.average_precision import compute_detection_metrics
from objdisc.evaluation.discovery_metrics import (
    MIN_RECOVERY_PURITY,
    DiscoveryCurves,
    compute_official_metrics,
    compute_redundancy_metrics,
    compute_strict_metrics,
)
from objdisc.evaluation.ground_truth import GroundTruth
from objdisc.evaluation.matching import MatchedCluster, compute_cluster_purities, match_regions
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import Array


@dataclass(frozen=True)
class ClassResult:
    """How well the clusters recover one ground-truth class."""

    name: str
    is_known: bool
    object_count: int
    coverage: float  # the fraction of the objects that are matched in a cluster of this class
    cluster_count: int  # clusters of which this is the majority class
    best_cluster: MatchedCluster | None  # of those, the one with the highest match count times squared purity

    @property
    def is_recovered(self) -> bool:
        return self.best_cluster is not None and self.best_cluster.purity >= MIN_RECOVERY_PURITY


class ClusterLabel(NamedTuple):
    """A cluster's majority class."""

    class_name: str
    purity: float  # rounded to three decimals


@dataclass(frozen=True)
class EvaluationResult:
    """A run's scores, with the curves and the results per class and per cluster."""

    name: str
    image_count: int  # images with a ground-truth object
    scores: dict[str, float]
    curves: DiscoveryCurves
    classes: list[ClassResult]  # the classes that have an object, in the ground truth's order
    cluster_labels: dict[int, ClusterLabel]  # by cluster id, without the discarded clusters


def compute_scores(
    discovered: SubmissionTable,
    ground_truth: GroundTruth,
    heldout: tuple[SubmissionTable, GroundTruth] | None = None,
    known_class_names: Sequence[str] | None = None,
) -> dict[str, float]:
    """Return every score of a submission.

    Args:
        discovered: The rows of `discovery.csv`.
        ground_truth: The objects in the same images.
        heldout: The rows of `detection.csv` and their ground truth. They add the mAP scores.
        known_class_names: By default, VOC's 20 classes.
    """
    scores, clusters = _evaluate_discovery(discovered, ground_truth, ground_truth.get_known_mask(known_class_names))
    if heldout is None:
        return scores
    detections, heldout_truth = heldout
    class_name_by_cluster = {cluster.id: ground_truth.class_names[cluster.class_index] for cluster in clusters}
    heldout_known_mask = heldout_truth.get_known_mask(known_class_names)
    return scores | compute_detection_metrics(detections, class_name_by_cluster, heldout_truth, heldout_known_mask)


def score_files(
    discovery_path: StoragePath,
    truth_path: StoragePath,
    heldout_paths: tuple[StoragePath, StoragePath] | None = None,
    known_class_names: Sequence[str] | None = None,
    image_ids: Collection[str] | None = None,
) -> dict[str, float]:
    """Read CSV and COCO files and return their `compute_scores`. `image_ids` restricts both ground truths."""
    heldout = None
    if heldout_paths is not None:
        detection_path, heldout_truth_path = heldout_paths
        heldout = (
            read_submission_csv(detection_path, DETECTION_COLUMNS),
            GroundTruth.read(heldout_truth_path, image_ids),
        )
    discovered = read_submission_csv(discovery_path, DISCOVERY_COLUMNS)
    return compute_scores(discovered, GroundTruth.read(truth_path, image_ids), heldout, known_class_names)


def evaluate_run(
    name: str, table: SubmissionTable, ground_truth: GroundTruth, known_class_names: Sequence[str]
) -> EvaluationResult:
    """Evaluate a run's discovered regions in detail. `name` identifies the run in the report."""
    known_mask = ground_truth.get_known_mask(known_class_names)
    scores, clusters = _evaluate_discovery(table, ground_truth, known_mask)
    object_counts = ground_truth.count_objects_per_class().tolist()

    def evaluate_class(class_index: int) -> ClassResult:
        class_clusters = [cluster for cluster in clusters if cluster.class_index == class_index]
        match_count = sum(cluster.match_counts[class_index] for cluster in class_clusters)
        return ClassResult(
            name=ground_truth.class_names[class_index],
            is_known=bool(known_mask[class_index]),
            object_count=object_counts[class_index],
            coverage=float(match_count / object_counts[class_index]),
            cluster_count=len(class_clusters),
            best_cluster=max(
                class_clusters, key=lambda cluster: cluster.match_counts[class_index] * cluster.purity**2, default=None
            ),
        )

    return EvaluationResult(
        name=name,
        image_count=ground_truth.count_annotated_images(),
        scores=scores,
        curves=DiscoveryCurves.from_clusters(clusters, ground_truth, known_mask),
        classes=[evaluate_class(class_index) for class_index, count in enumerate(object_counts) if count],
        cluster_labels={
            cluster.id: ClusterLabel(ground_truth.class_names[cluster.class_index], round(cluster.purity, 3))
            for cluster in clusters
        },
    )


def _evaluate_discovery(
    table: SubmissionTable, ground_truth: GroundTruth, known_mask: Array
) -> tuple[dict[str, float], list[MatchedCluster]]:
    matches = match_regions(table, ground_truth)
    clusters = compute_cluster_purities(matches, len(ground_truth.class_names))
    scores = {
        **compute_official_metrics(matches, clusters, ground_truth, known_mask),
        **compute_strict_metrics(matches, ground_truth, known_mask),
        **compute_redundancy_metrics(table, matches, clusters, known_mask),
    }
    return scores, clusters

"""`name`, which suggests a name for each of a run's clusters, and the image prompts of `--cluster`."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from objdisc.config import ResourceSettings
from objdisc.data.images import ImageRecord
from objdisc.errors import InputError
from objdisc.models.open_vocabulary.prompts import Example
from objdisc.models.open_vocabulary.queries import BoxEmbeddings, QueryEmbeddings
from objdisc.progress import ProgressReporter
from objdisc.report.builder import write_report
from objdisc.report.cluster_names import REVIEW_FILE_NAME, write_suggestions
from objdisc.report.exemplars import select_cluster_exemplars
from objdisc.review.suggestions import Suggestion, Suggestions
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.directory import RunDirectory
from objdisc.search.batch import JobRunner
from objdisc.search.finder import Finder
from objdisc.search.image_search import ImageSearch
from objdisc.storage.hashing import compute_cache_key
from objdisc.storage.locking import lock_directory
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import Array, group_indices
from objdisc.structures.boxes import compute_iou
from objdisc.structures.regions import ClusterAssignments
from objdisc.structures.table import column

MIN_MATCH_IOU = 0.5


@dataclass(frozen=True, kw_only=True)
class ScoredExemplars(ClusterAssignments):
    """Typical regions of clusters, with a score for each class of a vocabulary."""

    class_scores: Array = column("chances")  # [R, classes]


@dataclass(frozen=True)
class NamingSummary:
    confident_count: int
    cluster_count: int
    review_path: StoragePath


def name_clusters(
    run: CompletedRun,
    finder: Finder,
    index_path: StoragePath | None,
    resources: ResourceSettings,
    reporter: ProgressReporter,
) -> NamingSummary:
    """Suggest one of the finder's class names for each cluster, in `suggestions.json`, a review and the report."""
    directory = RunDirectory(run.path.resolve())
    queries = finder.query_embeddings
    clustering_digest = run.cluster_result.digest
    with lock_directory(directory.path):
        exemplars_by_image = _group_exemplars_by_image(run)
        with reporter.track_task("name") as progress:
            search = ImageSearch(finder, list(exemplars_by_image), index_path, JobRunner(resources, progress))
            key = compute_cache_key(search.compute_key(), clustering_digest, run.record.review_state)
            scorer = functools.partial(score_exemplars, queries, exemplars_by_image)
            result = search.score_boxes(scorer, ScoredExemplars, directory.stages_path / f"naming-{key}")
        exemplars = ScoredExemplars.concatenate(list(result.tables.values()))
        clusters = {
            cluster_id: Suggestion.from_scores(exemplars.class_scores[rows], queries.class_names)
            for cluster_id, rows in group_indices(exemplars.cluster_ids)
        }
        suggestions = Suggestions(model=queries.model_name, clustering=clustering_digest, clusters=clusters)
        write_suggestions(run, suggestions)
        write_report(directory, reporter)
    confident_count = sum(suggestion.is_confident for suggestion in clusters.values())
    return NamingSummary(confident_count, len(clusters), run.path / REVIEW_FILE_NAME)


def score_exemplars(
    queries: QueryEmbeddings,
    exemplars_by_image: Mapping[ImageRecord, ClusterAssignments],
    image: ImageRecord,
    box_embeddings: BoxEmbeddings,
) -> ScoredExemplars:
    """Give each exemplar of `image` the maximum class scores of the model's boxes that match it, or else zeros.

    The model runs on the full image, because the context makes its scores more accurate than on a crop.
    """
    exemplars = exemplars_by_image[image]
    match_mask = compute_iou(exemplars.boxes, box_embeddings.boxes) >= MIN_MATCH_IOU  # [R, N]
    matched_indices = np.flatnonzero(match_mask.any(axis=0))
    box_scores = queries.compute_class_scores(box_embeddings[matched_indices]).numpy()
    class_scores = [box_scores[is_match].max(axis=0, initial=0) for is_match in match_mask[:, matched_indices]]
    return ScoredExemplars.from_table(exemplars, class_scores=np.stack(class_scores))


def build_cluster_examples(run: CompletedRun, cluster_id: int) -> list[Example]:
    """Return a cluster's most typical regions as image prompts that have the cluster's name."""
    located = run.locate_images()
    exemplars = select_cluster_exemplars(run, located.changes.missing_indices).get(cluster_id)
    if not exemplars:
        raise InputError(f"{run.path} has no cluster {cluster_id}, or a review has rejected or merged it")
    name = run.detector_metadata.get_cluster_name(cluster_id)
    return [Example(name, located.images[image_index].path, tuple(box.tolist())) for image_index, box in exemplars]


def _group_exemplars_by_image(run: CompletedRun) -> dict[ImageRecord, ClusterAssignments]:
    """Return the exemplars of each image that has any, in the order of the run's images."""
    located = run.locate_images()
    cluster_ids = defaultdict(list)
    boxes = defaultdict(list)
    for cluster_id, exemplars in select_cluster_exemplars(run, located.changes.missing_indices).items():
        for image_index, box in exemplars:
            cluster_ids[image_index].append(cluster_id)
            boxes[image_index].append(box)
    return {
        located.images[image_index]: ClusterAssignments(
            image_indices=np.full(len(boxes[image_index]), image_index),
            boxes=np.stack(boxes[image_index]),
            cluster_ids=np.array(cluster_ids[image_index]),
        )
        for image_index in sorted(boxes)
    }

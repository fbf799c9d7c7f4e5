"""Selection of the regions that represent a cluster."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from objdisc.run_store.clusters import ClusterStore, count_groups
from objdisc.run_store.completed_run import CompletedRun
from objdisc.structures.arrays import Array, group_indices
from objdisc.structures.regions import NamePredictions, Regions

MAX_TYPICAL_COUNT = 12
MAX_BORDERLINE_COUNT = 6
MAX_PROMPT_EXEMPLAR_COUNT = 6


@dataclass(frozen=True, kw_only=True)
class ClusterExemplars:
    """A cluster's typical regions by descending score, followed by its borderline regions by ascending similarity."""

    image_indices: Array  # [N]
    boxes: Array  # [N, 4]
    names: NamePredictions | None = None  # [N]; None if the proposal generator predicts no names
    typical_count: int
    quality: float  # over all members, the mean of score times cosine similarity to the centroid
    nearest_known_class: int | None = None  # None if the proposal generator predicts no classes
    known_class_probability: float = 0.0  # of that class, averaged over all members

    @classmethod
    def from_members(cls, members: Regions, similarities: Array) -> Self:
        """Select from a cluster's regions, given their [R] cosine similarities to its centroid."""
        member_scores = members.scores * similarities.clip(min=0)
        typical_count = min(
            MAX_TYPICAL_COUNT, math.ceil(len(members) * MAX_TYPICAL_COUNT / (MAX_TYPICAL_COUNT + MAX_BORDERLINE_COUNT))
        )
        score_order = np.argsort(-member_scores, kind="stable")
        typical_indices = _move_repeated_images_last(score_order, members.image_indices)[:typical_count]
        similarity_order = np.argsort(similarities, kind="stable")
        borderline_indices = similarity_order[~np.isin(similarity_order, typical_indices)][:MAX_BORDERLINE_COUNT]
        selected_indices = np.concatenate([typical_indices, borderline_indices])
        nearest_known_class, known_class_probability = _find_nearest_known_class(members)
        return cls(
            image_indices=members.image_indices[selected_indices],
            boxes=members.boxes[selected_indices],
            names=None if members.names is None else members.names[selected_indices],
            typical_count=typical_count,
            quality=float(member_scores.mean()) if len(members) else 0.0,
            nearest_known_class=nearest_known_class,
            known_class_probability=known_class_probability,
        )


class Exemplar(NamedTuple):
    """One typical region of a cluster."""

    image_index: int  # into the run's extracted images
    box: Array  # [4]


def iterate_members(clusters: ClusterStore, missing_indices: Sequence[int]) -> Iterator[tuple[Regions, Array]]:
    """Yield each cluster's stored examples, by cluster id, with their cosine similarities to its centroid."""
    centroids = clusters.read_summary().centroids
    projection = clusters.read_projection()
    for group_index in range(count_groups(len(centroids))):
        regions = clusters.read_group_examples(group_index)
        for cluster_id, member_indices in group_indices(regions.cluster_ids):
            members = regions[member_indices].omit_images(missing_indices)
            yield members, projection.project_regions(members) @ centroids[cluster_id]


def read_exemplars(clusters: ClusterStore, missing_indices: Sequence[int]) -> list[ClusterExemplars]:
    """Return the exemplars of every cluster, by cluster id, from the images that are not missing."""
    return [
        ClusterExemplars.from_members(members, similarities)
        for members, similarities in iterate_members(clusters, missing_indices)
    ]


def select_cluster_exemplars(run: CompletedRun, missing_indices: Sequence[int]) -> dict[int, list[Exemplar]]:
    """Return the most typical regions of each reported cluster, by ascending id, for use as image prompts.

    A merge target also gets the regions of the clusters that are merged into it.
    """
    review_state = run.record.review_state
    exemplars_by_cluster: dict[int, list[Exemplar]] = defaultdict(list)
    for cluster_id, exemplars in enumerate(read_exemplars(run.open_cluster_store(), missing_indices)):
        reported_id = review_state.resolve_merged_id(cluster_id)
        if reported_id not in review_state.rejected and exemplars.typical_count:
            count = min(MAX_PROMPT_EXEMPLAR_COUNT, exemplars.typical_count)
            image_indices = exemplars.image_indices[:count].tolist()
            exemplars_by_cluster[reported_id] += map(Exemplar, image_indices, exemplars.boxes[:count], strict=True)
    return dict(sorted(exemplars_by_cluster.items()))


def _find_nearest_known_class(members: Regions) -> tuple[int | None, float]:
    """Return the known class with the highest mean probability, and that probability."""
    if members.known is None or not len(members):
        return None, 0.0
    mean_probabilities = np.bincount(members.known.classes, members.known.probabilities) / len(members)
    return int(mean_probabilities.argmax()), float(mean_probabilities.max())


def _move_repeated_images_last(order: Array, image_indices: Array) -> Array:
    """Stably reorder the region indices in `order`, so that each image's first region precedes all others."""
    first_occurrences = np.sort(np.unique(image_indices[order], return_index=True)[1])
    return np.concatenate([order[first_occurrences], np.delete(order, first_occurrences)])

"""The accumulated effect of a run's reviews."""

import operator
from collections.abc import Collection, Sequence
from typing import Self

from pydantic import Field

from objdisc.errors import InputError
from objdisc.review.schema import RegionExclusion, RegionMove, Review
from objdisc.storage.hashing import KeyRecord, KeyValue
from objdisc.storage.records import Record
from objdisc.structures.regions import UNKNOWN_CLASS

type ClusterNames = Sequence[str | None]  # by cluster id; None for an unnamed cluster


class ReviewState(Record):
    """The `decisions` of `run.json`. A merged or rejected cluster keeps its regions and head; only outputs change."""

    names: dict[int, str] = Field(default_factory=dict)
    merged: dict[int, int] = Field(default_factory=dict)  # source id -> target id; a target is never merged itself
    rejected: list[int] = Field(default_factory=list)
    parts: dict[int, int] = Field(default_factory=dict)  # cluster id -> total part count over all splits
    dropped: list[RegionExclusion] = Field(default_factory=list)
    # These are stored and hashed only if they are not empty, so that the keys of stored runs stay valid.
    moved: list[RegionMove] = Field(default_factory=list, exclude_if=operator.not_)  # the last move of each region
    min_scores: dict[int, float] = Field(default_factory=dict, exclude_if=operator.not_)  # by cluster id

    @property
    def is_empty(self) -> bool:
        return not any(edits for _, edits in self)

    def to_key_record(self) -> KeyRecord:
        """Return the values that identify this state in a cache key."""
        optional_values: dict[str, KeyValue] = {"moved": self.moved, "min_scores": self.min_scores}
        return KeyRecord(
            "Decisions",
            names=self.names,
            merged=self.merged,
            rejected=self.rejected,
            parts=self.parts,
            dropped=self.dropped,
            **{name: value for name, value in optional_values.items() if value},
        )

    def resolve_merged_id(self, cluster_id: int) -> int:
        """Return the id under which a cluster is reported: its merge target, or else `cluster_id`."""
        return self.merged.get(cluster_id, cluster_id)

    def get_cluster_names(self, default_names: ClusterNames) -> list[str | None]:
        """Return each cluster's name from the reviews, or else from `default_names`."""
        return [self.names.get(cluster_id, name) for cluster_id, name in enumerate(default_names)]

    def apply_review(self, review: Review, default_names: ClusterNames) -> Self:
        """Return a new state that includes the edits of `review`.

        Args:
            review: The edits.
            default_names: One entry per cluster of the run: the name of its known class, or None.

        Raises:
            InputError: The review refers to a cluster that does not exist, or splits a merged cluster.
        """
        cluster_count = len(default_names)
        unknown_ids = [cluster_id for cluster_id in review.cluster_ids if cluster_id >= cluster_count]
        if unknown_ids:
            raise InputError(f"there is no cluster {min(unknown_ids)}; expected an id from 0 to {cluster_count - 1}")
        state = self.model_copy(deep=True)
        state._restore_clusters(review.restore, default_names)
        for cluster_id, part_count in review.split.items():
            state._split_cluster(cluster_id, part_count)
        # Merge targets are renamed first, because the new name of a merged cluster is compared with its target's.
        for cluster_id in sorted(review.names, key=state.merged.__contains__):
            state._rename_cluster(cluster_id, review.names[cluster_id], default_names)
        for cluster_ids in review.merge:
            state._merge_clusters(cluster_ids, default_names)
        for cluster_id in review.reject:
            state.merged.pop(cluster_id, None)
            state.rejected = sorted({*state.rejected, cluster_id})
        state._merge_duplicate_names(default_names)
        state.dropped = list(dict.fromkeys([*state.dropped, *review.drop]))
        state.moved = list({(move.image, move.box): move for move in [*state.moved, *review.move]}.values())
        for cluster_id, min_score in review.min_score.items():
            state.min_scores[cluster_id] = max(min_score, state.min_scores.get(cluster_id, 0.0))
        return state

    def remove_cluster(self, cluster_id: int, target_id: int | None, default_names: ClusterNames) -> None:
        """Merge one cluster into `target_id`, or reject it if that is None, without the clusters merged into it.

        The first of those clusters replaces it as their merge target, and takes its name.
        """
        source_ids = sorted(source_id for source_id, merged_id in self.merged.items() if merged_id == cluster_id)
        rejected_ids = set(self.rejected)
        if source_ids:
            successor_id = source_ids[0]
            self.merged |= dict.fromkeys(source_ids, successor_id)
            del self.merged[successor_id]
            name = self.get_cluster_names(default_names)[cluster_id]
            if name:
                self.names[successor_id] = name
            if cluster_id in rejected_ids:
                rejected_ids.add(successor_id)
        if target_id is None:
            self.merged.pop(cluster_id, None)
            self.rejected = sorted(rejected_ids | {cluster_id})
        else:
            self.merged[cluster_id] = self.resolve_merged_id(target_id)
            self.rejected = sorted(rejected_ids - {cluster_id})

    def _restore_clusters(self, cluster_ids: Collection[int], default_names: ClusterNames) -> None:
        self.rejected = [rejected_id for rejected_id in self.rejected if rejected_id not in cluster_ids]
        unmerged_ids = self.merged.keys() & cluster_ids
        self.merged = {key: target_id for key, target_id in self.merged.items() if key not in unmerged_ids}
        # A shared name would merge them again. A known class keeps it, or else a cluster that was not merged.
        names = self.get_cluster_names(default_names)
        for name in filter(None, {names[cluster_id] for cluster_id in unmerged_ids}):
            named_ids = [
                cluster_id
                for cluster_id, other_name in enumerate(names)
                if _is_same_name(name, other_name) and cluster_id not in self.merged
            ]
            named_ids.sort(key=lambda key: (not _is_same_name(name, default_names[key]), key in unmerged_ids))
            for cluster_id in named_ids[1:]:
                self.names.pop(cluster_id, None)

    def _split_cluster(self, cluster_id: int, part_count: int) -> None:
        if part_count <= self.parts.get(cluster_id, 1):
            return
        if cluster_id in self.merged or cluster_id in self.merged.values():
            raise InputError(f"cluster {cluster_id} is merged with another cluster; `restore` it before a `split`")
        self.parts[cluster_id] = part_count

    def _rename_cluster(self, cluster_id: int, name: str, default_names: ClusterNames) -> None:
        # The clusters that were merged into this one by their name must not keep the previous name.
        previous_name = self.names.get(cluster_id)
        for source_id, target_id in self.merged.items():
            if (
                target_id == cluster_id
                and name != previous_name
                and _is_same_name(self.names.get(source_id), previous_name)
            ):
                del self.names[source_id]
        if not name:
            self.names.pop(cluster_id, None)
            return
        self.names[cluster_id] = name
        if cluster_id in self.merged:
            target_name = self.get_cluster_names(default_names)[self.merged[cluster_id]]
            if not _is_same_name(name, target_name):
                del self.merged[cluster_id]

    def _merge_clusters(self, cluster_ids: Sequence[int], default_names: ClusterNames) -> None:
        """Merge into the first cluster that has a name, or else into the first cluster."""
        resolved_ids = [self.resolve_merged_id(cluster_id) for cluster_id in cluster_ids]
        names = self.get_cluster_names(default_names)
        target_id = next((cluster_id for cluster_id in resolved_ids if names[cluster_id]), resolved_ids[0])
        source_ids = set(resolved_ids) - {target_id}
        if not source_ids:
            return
        self.merged |= {
            cluster_id: target_id
            for cluster_id in range(len(names))
            if self.resolve_merged_id(cluster_id) in source_ids
        }
        self.rejected = [cluster_id for cluster_id in self.rejected if cluster_id not in resolved_ids]

    def _merge_duplicate_names(self, default_names: ClusterNames) -> None:
        first_id_by_name: dict[str, int] = {}
        for cluster_id, name in enumerate(self.get_cluster_names(default_names)):
            if name and cluster_id not in self.merged and cluster_id not in self.rejected:
                first_id = first_id_by_name.setdefault(name.casefold(), cluster_id)
                if first_id != cluster_id:
                    self._merge_clusters([first_id, cluster_id], default_names)


def get_known_class_names(known_classes: Sequence[int], class_names: Sequence[str]) -> list[str | None]:
    """Return each cluster's known class name, or None. Of the clusters of one class, only the first gets the name.

    Args:
        known_classes: Each cluster's index into `class_names`, or `UNKNOWN_CLASS`.
        class_names: The names of the known classes.
    """
    names: list[str | None] = []
    used_classes = {UNKNOWN_CLASS}
    for class_index in known_classes:
        names.append(None if class_index in used_classes else class_names[class_index])
        used_classes.add(class_index)
    return names


def _is_same_name(first: str | None, second: str | None) -> bool:
    return bool(first and second and first.casefold() == second.casefold())

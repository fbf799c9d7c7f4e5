"""The edits that change which regions a cluster has, and so require retraining its head."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from objdisc.data.images import ImageRecord
from objdisc.errors import InputError
from objdisc.review.schema import RegionExclusion, RegionMove
from objdisc.review.state import ClusterNames, ReviewState
from objdisc.storage.hashing import KeyRecord
from objdisc.structures.arrays import Array, group_indices
from objdisc.structures.regions import UNASSIGNED, ClusterAssignments

BOX_TOLERANCE_PIXELS = 1.0  # the report rounds boxes to integers


@dataclass(frozen=True)
class MembershipChanges:
    """The drops, moves and splits that one review adds."""

    dropped_indices: list[int] = field(default_factory=list)  # rows of the run's `ClusterAssignments`
    part_counts: dict[int, int] = field(default_factory=dict)  # by cluster id, for its remaining regions
    moves: dict[int, int] = field(default_factory=dict)  # row -> its new cluster id

    @property
    def is_empty(self) -> bool:
        return not (self.dropped_indices or self.part_counts or self.moves)

    def to_key_record(self) -> KeyRecord:
        """Return the values that identify these changes in a cache key."""
        optional_values = {"moves": self.moves} if self.moves else {}
        return KeyRecord("Regrouping", dropped=self.dropped_indices, parts=self.part_counts, **optional_values)


class RegionLocator:
    """Finds the regions that an edit refers to.

    Args:
        read_scores: returns the score of each row of `assignments`. It is called only for a score cut-off.
    """

    def __init__(
        self, assignments: ClusterAssignments, images: Mapping[int, ImageRecord], read_scores: Callable[[], Array]
    ) -> None:
        self.assignments = assignments
        self._read_scores = read_scores
        self._index_by_name = {name: index for index, image in images.items() for name in (image.name, image.id)}
        self._rows_by_image = dict(group_indices(assignments.image_indices))

    def find_rows(self, edit: RegionExclusion | RegionMove, state: ReviewState) -> Array:
        """Return the rows of `assignments` that `edit` matches, or raise `InputError` if there is none."""
        image_index = self._index_by_name.get(edit.image, self._index_by_name.get(edit.image.replace("\\", "/")))
        if image_index is None:
            raise InputError(f"the run has no image {edit.image!r}")
        rows: Array = self._rows_by_image.get(image_index, np.zeros(0, np.int64))
        if edit.box:  # the box identifies the region, even if a split has moved it to another cluster
            rows = rows[np.abs(self.assignments.boxes[rows] - edit.box).max(axis=1) <= BOX_TOLERANCE_PIXELS]
        else:
            cluster_ids = self.assignments.cluster_ids[rows].tolist()
            rows = rows[[edit.cluster in (key, state.resolve_merged_id(key)) for key in cluster_ids]]
        if not len(rows):
            box_text = f" at {list(edit.box)}" if edit.box else ""
            raise InputError(f"cluster {edit.cluster} has no region{box_text} in {edit.image!r}")
        return rows

    def find_low_scores(self, min_scores: Mapping[int, float]) -> Array:
        """Return the rows whose score is under their cluster's entry in `min_scores`."""
        if not min_scores:
            return np.zeros(0, np.int64)
        cluster_ids = self.assignments.cluster_ids
        thresholds = np.array([min_scores.get(cluster_id, 0.0) for cluster_id in range(cluster_ids.max() + 1)])
        return np.flatnonzero(self._read_scores() < thresholds[cluster_ids])


def resolve_membership_changes(
    previous: ReviewState, current: ReviewState, locator: RegionLocator, default_names: ClusterNames
) -> tuple[ReviewState, MembershipChanges]:
    """Compute the changes that lead from `previous`, which the run's clusters already reflect, to `current`.

    A head needs training regions, so no cluster becomes empty. One that would is rejected and keeps its dropped
    regions. If all of its regions are moved, it is merged into one of their targets, and keeps that target's regions.

    Returns:
        `current` with those rejections and merges in place of the edits that they replace, and the changes.

    Raises:
        InputError: An edit matches no region, or a cluster is too small for its split.
    """
    previous_edits = {*previous.dropped, *previous.moved}
    all_edits: list[RegionExclusion | RegionMove] = [*current.moved, *current.dropped]
    rows_by_edit = {edit: locator.find_rows(edit, previous) for edit in all_edits if edit not in previous_edits}
    previous_ids = locator.assignments.cluster_ids
    cluster_ids = previous_ids.astype(np.int64)
    # A move overrides a score cut-off, and a drop overrides a move.
    cluster_ids[locator.find_low_scores(dict(current.min_scores.items() - previous.min_scores.items()))] = UNASSIGNED
    for edit, rows in rows_by_edit.items():
        cluster_ids[rows] = edit.to if isinstance(edit, RegionMove) else UNASSIGNED

    state = current.model_copy(deep=True)
    is_retained = np.zeros(len(cluster_ids), dtype=bool)
    # Retaining regions can empty the cluster that they were moved to, so each iteration searches again.
    while len(empty_ids := np.setdiff1d(previous_ids, cluster_ids)):
        cluster_id = int(empty_ids[0])
        is_member = previous_ids == cluster_id
        target_id = int(cluster_ids[is_member].min())  # UNASSIGNED if any region is dropped
        is_retained |= is_member & (cluster_ids == target_id)
        cluster_ids[is_retained] = previous_ids[is_retained]
        state.remove_cluster(cluster_id, None if target_id == UNASSIGNED else target_id, default_names)
        _revert_entry(state.min_scores, previous.min_scores, cluster_id)
        _revert_entry(state.parts, previous.parts, cluster_id)
    replaced_edits = {edit for edit, rows in rows_by_edit.items() if is_retained[rows].any()}
    state.dropped = [exclusion for exclusion in state.dropped if exclusion not in replaced_edits]
    state.moved = [move for move in state.moved if move not in replaced_edits]

    is_dropped = cluster_ids == UNASSIGNED
    moved_rows = np.flatnonzero((cluster_ids != previous_ids) & ~is_dropped)
    return state, MembershipChanges(
        dropped_indices=np.flatnonzero(is_dropped).tolist(),
        part_counts=_count_new_parts(previous, state, np.bincount(cluster_ids[~is_dropped])),
        moves=dict(zip(moved_rows.tolist(), cluster_ids[moved_rows].tolist(), strict=True)),
    )


def find_split_origins(previous: ReviewState, current: ReviewState, previous_cluster_count: int) -> dict[int, int]:
    """Return the id of the cluster that was split, by the id of each part that one review created."""
    origin_ids = [
        cluster_id
        for cluster_id, part_count in sorted(current.parts.items())
        for _ in range(part_count - previous.parts.get(cluster_id, 1))
    ]
    return dict(enumerate(origin_ids, previous_cluster_count))


def _revert_entry[Value](entries: dict[int, Value], previous_entries: Mapping[int, Value], cluster_id: int) -> None:
    if cluster_id in previous_entries:
        entries[cluster_id] = previous_entries[cluster_id]
    else:
        entries.pop(cluster_id, None)


def _count_new_parts(previous: ReviewState, current: ReviewState, region_counts: Array) -> dict[int, int]:
    part_counts = {}
    for cluster_id, total_part_count in sorted(current.parts.items()):
        part_count = total_part_count - previous.parts.get(cluster_id, 1) + 1
        region_count = int(region_counts[cluster_id])
        if part_count > region_count:
            raise InputError(f"cluster {cluster_id} has {region_count} regions, too few for {part_count} parts")
        if part_count > 1:
            part_counts[cluster_id] = part_count
    return part_counts

"""The `cluster` stage."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from objdisc.clustering.algorithm import Clustering, cluster_regions, compute_region_budget
from objdisc.clustering.faiss_index import get_faiss_device, get_faiss_thread_count
from objdisc.clustering.incremental import RegionIndex, add_regions_to_clusters, edit_clusters
from objdisc.clustering.teacher import assign_teacher_classes
from objdisc.config import ClusterSettings
from objdisc.execution.base import Executor, GpuTask
from objdisc.pipeline.plan import ParentRun, Plan, TeacherPredictions
from objdisc.progress import ProgressCallback
from objdisc.run_store.clusters import ClusterStore
from objdisc.run_store.record import ClusterResult, TeacherSummary
from objdisc.run_store.regions import RegionReader
from objdisc.storage.files import copy_path
from objdisc.storage.hashing import KeyValue
from objdisc.storage.parquet import read_table
from objdisc.structures.arrays import Array
from objdisc.structures.detections import DetectionBatch
from objdisc.structures.regions import UNASSIGNED, ClusterAssignments, ScoredBoxes
from objdisc.structures.table import ImageBoxes


class ClusterStage:
    """Clusters the regions: from scratch, by a teacher's detections, or by updating the parent run's clusters."""

    name = "cluster"
    description = "Group the regions into clusters."
    revision = 3

    def get_key_inputs(self, plan: Plan) -> tuple[KeyValue, ...]:
        changes = () if plan.membership_changes.is_empty else (plan.membership_changes,)
        return (plan.settings.cluster, plan.settings.seed, *changes)

    def is_unchanged(self, plan: Plan, parent: ParentRun) -> bool:
        return plan.keeps_parent_clusters and plan.membership_changes.is_empty

    def run(self, plan: Plan, executor: Executor, progress: ProgressCallback) -> ClusterResult:
        reader = RegionReader(plan.directories["extract"])
        output = ClusterStore(plan.directories[self.name])
        progress(1, 10)
        if plan.teacher:
            return _add_faiss_details(_cluster_by_teacher(plan, plan.teacher, reader, output))
        clusterer = _Clusterer(reader, output, len(plan.images), plan.settings.cluster, plan.settings.seed)

        def run_on_gpu(function: Callable[[], ClusterResult]) -> ClusterResult:
            task = GpuTask(name=self.name, function=function, required_paths=[plan.run.record_path])
            return executor.run_gpu_task(task, progress)

        if not (plan.parent and plan.keeps_parent_clusters):
            return run_on_gpu(clusterer.cluster_all_images)
        previous = ClusterStore(plan.parent.directories[self.name])
        if plan.membership_changes.is_empty:
            result = run_on_gpu(functools.partial(clusterer.add_new_images, previous, plan.first_new_image_index))
        else:
            result = _add_faiss_details(_apply_membership_changes(plan, reader, previous, output))
        result.new_cluster_count = result.cluster_count - previous.read_result().cluster_count
        result.ancestor_digests = previous.read_result().clustering_history
        return result


@dataclass(frozen=True)
class _Clusterer:
    """The clusterings that search all regions, which is faster on a GPU. It holds no plan, so a worker can run it."""

    reader: RegionReader
    output: ClusterStore
    image_count: int
    settings: ClusterSettings
    seed: int

    def cluster_all_images(self) -> ClusterResult:
        regions = self.reader.select_top(compute_region_budget(self.settings, self.image_count))
        clustering = cluster_regions(regions, self.image_count, self.settings, self.seed)
        return _add_faiss_details(self.output.write_clustering(regions, clustering, self.seed))

    def add_new_images(self, previous: ClusterStore, first_new_image_index: int) -> ClusterResult:
        """Members of the previous clusters are included whatever their score, and dropped regions are excluded."""
        dropped_regions = previous.read_dropped_regions()
        decided = previous.read_assignments()
        if dropped_regions is not None:
            unassigned_ids = np.full(len(dropped_regions), UNASSIGNED)
            dropped = ClusterAssignments.from_table(dropped_regions, cluster_ids=unassigned_ids)
            decided = ClusterAssignments.concatenate([decided, dropped])
        decided_index = RegionIndex(decided)
        min_score = self.reader.compute_score_threshold(compute_region_budget(self.settings, self.image_count))

        def find_previous_ids(boxes: ImageBoxes) -> Array:
            rows = decided_index.find(boxes)
            return np.where(rows >= 0, decided.cluster_ids[rows], UNASSIGNED)

        def compute_keep_mask(boxes: ScoredBoxes) -> Array:
            rows = decided_index.find(boxes)
            return np.where(rows >= 0, decided.cluster_ids[rows] != UNASSIGNED, boxes.scores >= min_score)

        regions = self.reader.select(compute_keep_mask)
        clustering = add_regions_to_clusters(
            regions,
            np.concatenate([find_previous_ids(batch) for batch in regions.read_batches()]),
            previous.read_summary().known_classes,
            first_new_image_index,
            self.image_count,
            self.settings,
            self.seed,
        )
        self.output.write_dropped_regions([dropped_regions])
        return _add_faiss_details(self.output.write_clustering(regions, clustering, self.seed))


def _add_faiss_details(result: ClusterResult) -> ClusterResult:
    """Record where Faiss runs in this process."""
    result.faiss_device = get_faiss_device()
    result.thread_count = get_faiss_thread_count()
    return result


def _cluster_by_teacher(
    plan: Plan, teacher: TeacherPredictions, reader: RegionReader, output: ClusterStore
) -> ClusterResult:
    regions = reader.select_top(None)
    assignment = assign_teacher_classes(regions, read_table(teacher.path, DetectionBatch), len(teacher.class_names))
    output.write_background(regions, assignment.is_background)
    result = output.write_clustering(regions, assignment.clustering, plan.settings.seed)
    present_names = [teacher.class_names[index] for index in assignment.class_indices]
    result.teacher = TeacherSummary(
        model_name=teacher.model_name,
        class_names=present_names,
        absent_class_names=[name for name in teacher.class_names if name not in present_names],
        background_count=int(assignment.is_background.sum()),
    )
    return result


def _apply_membership_changes(
    plan: Plan, reader: RegionReader, previous: ClusterStore, output: ClusterStore
) -> ClusterResult:
    """Apply a review's drops, moves and splits."""
    assignments = previous.read_assignments()
    member_index = RegionIndex(assignments)
    regions = reader.select(lambda boxes: member_index.find(boxes) >= 0)
    summary = previous.read_summary()
    clustering = Clustering(
        previous.read_projection(), assignments.cluster_ids, summary.centroids, summary.known_classes
    )
    changes = plan.membership_changes
    edits = edit_clusters(
        regions, clustering, changes.dropped_indices, changes.part_counts, plan.settings.seed, changes.moves
    )

    output.write_dropped_regions([previous.read_dropped_regions(), edits.dropped_regions])
    result = output.write_clustering(regions, edits.clustering, plan.settings.seed)
    result.changed_cluster_ids = edits.changed_cluster_ids
    teacher = previous.read_result().teacher
    if teacher:
        copy_path(previous.background_path, output.background_path)
        result.teacher = teacher
    return result

"""The `reduce` stage."""

import csv
import zipfile
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from objdisc.data.formats.submission import DETECTION_COLUMNS, DISCOVERY_COLUMNS, SubmissionTable, write_submission_csv
from objdisc.data.images import escape_path
from objdisc.data.problems import InputProblem
from objdisc.execution.base import Executor, InferenceResult
from objdisc.pipeline.plan import ParentRun, Plan
from objdisc.progress import ProgressCallback
from objdisc.review.state import ReviewState
from objdisc.run_store.images import MISSING_IMAGE_REASON
from objdisc.run_store.record import BaseResult, ImageChanges, ReduceResult
from objdisc.run_store.regions import list_increments
from objdisc.storage.files import atomic_write, copy_path
from objdisc.storage.hashing import KeyValue
from objdisc.storage.parquet import read_table
from objdisc.structures.detections import DetectionBatch
from objdisc.structures.regions import ClusterAssignments


class ReduceStage:
    """Writes the submission, one shard at a time, with the review's merges and rejections applied."""

    name = "reduce"
    description = "Write the CSVs, the zip and the detector."
    revision = 1

    def get_key_inputs(self, plan: Plan) -> tuple[KeyValue, ...]:
        return _get_input_key(plan.image_changes, plan.input_problems)

    def is_unchanged(self, plan: Plan, parent: ParentRun) -> bool:
        return self.get_key_inputs(plan) == _get_input_key(parent.record.image_changes, parent.record.input_problems)

    def run(self, plan: Plan, executor: Executor, progress: ProgressCallback) -> ReduceResult:
        output_path = plan.directories[self.name].path
        shards = (read_table(path, ClusterAssignments) for path in plan.directories["cluster"].list_shard_paths())
        discovery_tables = (
            SubmissionTable.from_assignments(shard.omit_images(plan.image_changes.missing_indices), plan.images)
            for shard in shards
        )
        detection_tables = (
            SubmissionTable.from_detections(read_table(path, DetectionBatch), plan.heldout_images)
            for path in plan.directories["detect"].list_shard_paths()
        )
        outputs = [
            ("discovery.csv", DISCOVERY_COLUMNS, discovery_tables),
            ("detection.csv", DETECTION_COLUMNS, detection_tables),
        ]
        row_counts = []
        with (
            atomic_write(output_path / "submission.zip") as archive_path,
            zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED) as archive,
        ):
            for file_name, columns, tables in outputs:
                with atomic_write(output_path / file_name) as csv_path:
                    reviewed_tables = (_apply_review(table, plan.review_state) for table in tables)
                    row_counts.append(write_submission_csv(reviewed_tables, columns, csv_path))
                    archive.write(csv_path, file_name)
                progress(len(row_counts), len(outputs))
        copy_path(plan.directories["detect"].path / "detector", output_path / "detector")

        skipped_images = _list_skipped_images(plan)
        if skipped_images:
            with (
                atomic_write(output_path / "skipped.csv") as path,
                path.open("w", encoding="utf-8", newline="") as file,
            ):
                csv.writer(file, lineterminator="\n").writerows([("image_id", "reason"), *skipped_images])
        return ReduceResult(
            discovery_row_count=row_counts[0],
            detection_row_count=row_counts[1],
            skipped_image_count=len(skipped_images),
        )


def _get_input_key(changes: ImageChanges, problems: Sequence[InputProblem]) -> tuple[KeyValue, ...]:
    # File names, unlike paths, survive a move.
    problem_keys = sorted((problem.path.rpartition("/")[2], problem.reason) for problem in problems)
    return (*changes.get_key_inputs(), *([problem_keys] if problems else []))


def _apply_review(table: SubmissionTable, review_state: ReviewState) -> SubmissionTable:
    distinct_ids, inverse_indices = np.unique(table.cluster_ids, return_inverse=True)
    merged_ids = np.array([review_state.resolve_merged_id(cluster_id) for cluster_id in distinct_ids.tolist()])
    cluster_ids = merged_ids[inverse_indices]
    return replace(table, cluster_ids=cluster_ids)[~np.isin(cluster_ids, review_state.rejected)]


def _list_skipped_images(plan: Plan) -> list[tuple[str, str]]:
    """Return each input that was skipped or corrected, by its image id or else its path, with the reason."""
    skipped_images = list(plan.directories["base"].read_metadata(BaseResult).skip_reasons.items())
    for directory in (*list_increments(plan.directories["extract"]), plan.directories["detect"]):
        skipped_images += directory.read_metadata(InferenceResult).skip_reasons.items()
    skipped_images += [(plan.images[index].id, MISSING_IMAGE_REASON) for index in plan.image_changes.missing_indices]
    skipped_images += [(problem.path, problem.reason) for problem in plan.input_problems]
    return [(escape_path(name), escape_path(reason)) for name, reason in skipped_images]

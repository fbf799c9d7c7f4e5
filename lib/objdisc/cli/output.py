"""Progress bars, tables and summaries."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import rich.progress
from pydantic import JsonValue
from rich.console import Console
from rich.table import Table

from objdisc.evaluation.evaluator import EvaluationResult
from objdisc.inference.writers import PredictionSummary, PredictionWriter
from objdisc.progress import ProgressCallback
from objdisc.report.builder import get_report_path
from objdisc.report.cluster_names import REVIEW_FILE_NAME
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.directory import has_other_result
from objdisc.run_store.record import ClusterResult, ReduceResult, RunRecord
from objdisc.run_store.status import RunStatus
from objdisc.storage.paths import StoragePath
from objdisc.workflows.update import RunUpdate

if TYPE_CHECKING:
    from objdisc.workflows.estimate import ResourceEstimate

LOG_LINE_INTERVAL_SECONDS = 30
_HIDDEN_RESULT_KEYS = (
    "seconds",
    "digest",
    "ancestors",
    "taught",
    "earlier",
    "semantic_dim",
    "worker_gigabytes",
    "driver_gigabytes",
)

# File and class names are the user's text, not markup.
stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


class TerminalReporter:
    """Shows a progress bar on a terminal, and otherwise prints a line at intervals."""

    @contextmanager
    def track_task(self, name: str) -> Iterator[ProgressCallback]:
        with rich.progress.Progress(console=stderr, transient=True, disable=not stderr.is_terminal) as progress_bar:
            task_id = progress_bar.add_task(name, total=None)
            next_line_time = 0.0

            def show_progress(completed: int, total: int, /, **metrics: float) -> None:
                nonlocal next_line_time
                progress_bar.update(task_id, completed=completed, total=total)
                if not stderr.is_terminal and time.monotonic() >= next_line_time:
                    stderr.print(f"{name:8} {completed}/{total}{_format_details(metrics)}")
                    next_line_time = time.monotonic() + LOG_LINE_INTERVAL_SECONDS

            yield show_progress

    def report_stage_result(self, name: str, result: Mapping[str, JsonValue], reused: bool) -> None:
        state = "already done" if reused else f"done in {result['seconds']:.0f} s"
        stderr.print(f"{name:8} {state}{_format_details(result)}")


def print_status(status: RunStatus) -> None:
    """Print the state of each stage, and how the last run ended."""
    for name, state in status.states.items():
        description: str = state
        if name in status.results:
            description = (
                f"done in {status.results[name].seconds:.0f} s{_format_details(status.results[name].to_json())}"
            )
        elif state in ("running", "stopped"):
            description = f"{state} at {status.percent}%"
        stdout.print(f"{name:8} {description}")
    if status.error:
        stdout.print(f"The last run ended with: {status.error}")
    if status.log_path and status.log_path.is_file():
        stdout.print(f"Its log is {status.log_path}" if status.error else f"The last run's log is {status.log_path}")
    if status.is_running:
        stdout.print("A run is using this directory.")
    elif len(status.results) < len(status.states):
        stdout.print("No run is using this directory. Completed work will be reused.")


def print_estimate(estimate: ResourceEstimate) -> None:
    """Print the estimated time of each stage, and the totals."""
    for name, seconds in estimate.seconds.items():
        stdout.print(f"{name:8} {seconds / 60:7.1f} minutes")
    total_minutes = sum(estimate.seconds.values()) / 60
    stdout.print(f"Time: {total_minutes:.1f} minutes from scratch, with {estimate.worker_count} workers.")
    stdout.print(
        f"Memory: {estimate.driver_gigabytes:.1f} GB for the driver and {estimate.worker_gigabytes:.1f} GB per worker, "
        "besides Ray's own."
    )
    stdout.print(
        f"Disk: {estimate.run_directory_gigabytes:.2f} GB in the run directory, "
        f"and {estimate.temporary_gigabytes:.2f} GB of temporary files."
    )


def print_summary(record: RunRecord, run_path: StoragePath) -> None:
    """Print what a run found, and where its outputs are."""
    stages = record.stages
    if stages.cluster and stages.reduce:
        _print_outputs(record, stages.cluster, stages.reduce, run_path)
    results = stages.to_results()
    minutes = sum(result.seconds for result in results.values()) / 60
    stdout.print(f"Stages done: {', '.join(results)} ({minutes:.1f} minutes of work). Results are in {run_path}")
    if stages.reduce:
        print_report_path(run_path)


def print_report_path(run_path: StoragePath) -> None:
    """Tell the user where a run's report is."""
    stdout.print(f"Open {get_report_path(run_path)} to see what was found.")


def print_update(update: RunUpdate, run_path: StoragePath) -> None:
    """Print what a review or an addition changed, and then the run's summary."""
    snapshot_path = update.record.snapshot_path
    if snapshot_path and has_other_result(update.previous_record, update.record, "detect"):
        results = (record.stages.cluster or ClusterResult() for record in (update.previous_record, update.record))
        new_ids = range(*(result.cluster_count for result in results))
        if len(new_ids) == 1:
            stdout.print(f"The new cluster is {new_ids[0]}.")
        elif new_ids:
            stdout.print(f"The new clusters are {new_ids[0]}-{new_ids[-1]}.")
        stdout.print(f"The previous state is in {run_path / snapshot_path}, and `objdisc undo` restores it.")
    elif update.record.image_changes == update.previous_record.image_changes:
        stdout.print("Nothing changed: the run already has all of that.")
    print_summary(update.record, run_path)


def print_predictions(writer: PredictionWriter, summary: PredictionSummary) -> None:
    """Print the skipped images, and what `predict` or `find` wrote."""
    for reason in summary.skip_reasons.values():
        stderr.print(f"skipped: {reason}")
    file_paths = [str(path) for path in (writer.csv_path, writer.coco_path) if path]
    if file_paths:
        stderr.print(f"Wrote {summary.detection_count} detections to {' and '.join(file_paths)}")
    if writer.image_directory:
        stderr.print(f"Drew the images in {writer.image_directory}")


def print_selfcheck(evaluation: EvaluationResult) -> None:
    """Print whether each hidden class was recovered."""
    table = Table("Hidden class", box=None)
    for heading in ("Objects", "Found", "Clusters", "Best cluster", "Its purity", "Came back"):
        table.add_column(heading, justify="right")
    hidden_classes = [result for result in evaluation.classes if not result.is_known]
    for result in hidden_classes:
        best = result.best_cluster
        table.add_row(
            result.name,
            str(result.object_count),
            f"{result.coverage:.0%}",
            str(result.cluster_count),
            str(best.id) if best else "",
            f"{best.purity:.0%}" if best else "",
            "yes" if result.is_recovered else "no",
        )
    stdout.print(table)
    stdout.print(
        f"{sum(result.is_recovered for result in hidden_classes)} of {len(hidden_classes)} hidden classes came back. "
        f"Novel AuC is {evaluation.scores['novel_auc']:.1%}, and strict AuC {evaluation.scores['strict_auc']:.1%}."
    )


def print_scores(scores: Mapping[str, float]) -> None:
    """Print counts as they are, and fractions as percentages."""
    table = Table(show_header=False, box=None)
    table.add_column()
    table.add_column(justify="right")
    for name, value in scores.items():
        table.add_row(name, str(value) if isinstance(value, int) else f"{value:.2%}")
    stdout.print(table)


def _print_outputs(record: RunRecord, clusters: ClusterResult, outputs: ReduceResult, run_path: StoragePath) -> None:
    review = record.review_state
    if not review.is_empty:
        stdout.print(
            f"Reviews have named {len(review.names)}, merged {len(review.merged)} into others, "
            f"rejected {len(review.rejected)}, split {len(review.parts)} and made {len(review.dropped)} drops, "
            f"{len(review.moved)} moves and {len(review.min_scores)} score cut-offs."
        )
        _print_classes(CompletedRun.load(run_path))
    elif clusters.teacher:
        stdout.print(f"Taught {len(clusters.teacher.class_names)} classes, on {outputs.discovery_row_count} regions.")
        if clusters.teacher.absent_class_names:
            stdout.print(f"The teacher had no confident region of: {', '.join(clusters.teacher.absent_class_names)}")
    else:
        stdout.print(
            f"Found {clusters.cluster_count} clusters, {clusters.known_cluster_count} of them known classes, "
            f"in {outputs.discovery_row_count} regions."
        )
    if record.weights.proposal_model_digest and not clusters.teacher:
        stdout.print(f"Suggested names: {run_path / REVIEW_FILE_NAME}")
    if record.inputs.heldout:
        stdout.print(f"{outputs.detection_row_count} detections.")
    else:
        stdout.print("No --heldout images, so no detections.")
    if outputs.skipped_image_count:
        stdout.print(f"Skipped or corrected {outputs.skipped_image_count} inputs: see {run_path / 'skipped.csv'}")
    if record.settings.preset == "challenge":
        eligibility = "eligible" if record.leaderboard_eligible else "not eligible"
        stdout.print(f"The weights are {eligibility} for the leaderboard: {'; '.join(record.leaderboard_reasons)}.")


def _print_classes(run: CompletedRun) -> None:
    """Print the named classes that the detector reports, by descending region count, and count the other clusters."""
    metadata = run.detector_metadata
    region_counts = Counter(run.discovery_table.cluster_ids.tolist())
    named_ids = [cluster_id for cluster_id in metadata.thresholds if metadata.cluster_names[cluster_id]]
    unnamed_count = len(metadata.thresholds) - len(named_ids)
    stdout.print(f"Named classes: {len(named_ids)}. Unnamed clusters: {unnamed_count}.")
    table = Table("Class", box=None)
    for heading in ("Cluster", "Regions", "Images"):
        table.add_column(heading, justify="right")
    for cluster_id in sorted(named_ids, key=lambda cluster_id: -region_counts[cluster_id]):
        image_count = len(np.unique(run.image_indices[run.discovery_table.cluster_ids == cluster_id]))
        table.add_row(
            metadata.cluster_names[cluster_id], *map(str, (cluster_id, region_counts[cluster_id], image_count))
        )
    if named_ids:
        stdout.print(table)


def _format_details(values: Mapping[str, JsonValue]) -> str:
    details = [
        f"{key.replace('_', ' ')}: {_format_value(value)}"
        for key, value in values.items()
        if key not in _HIDDEN_RESULT_KEYS
    ]
    return f" ({', '.join(details)})" if details else ""


def _format_value(value: JsonValue) -> str:
    if isinstance(value, list | dict):
        return str(len(value))
    return f"{value:.2f}" if isinstance(value, float) else str(value)

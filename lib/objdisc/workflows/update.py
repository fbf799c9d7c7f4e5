"""Changes to a finished run: `review`, `add`, `undo` and `report`."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from objdisc.data.sources import list_images
from objdisc.errors import InputError
from objdisc.evaluation.evaluator import EvaluationResult
from objdisc.pipeline.incremental import plan_addition, plan_review
from objdisc.pipeline.plan import Plan
from objdisc.pipeline.runner import execute_plan
from objdisc.progress import ProgressReporter
from objdisc.report.builder import update_report, write_report
from objdisc.report.scores import ScoringInputs
from objdisc.review.schema import Review
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.directory import RunDirectory
from objdisc.run_store.images import RunImages
from objdisc.run_store.inputs import RunInputs
from objdisc.run_store.migration import migrate_clusters
from objdisc.run_store.record import RunRecord
from objdisc.run_store.relocation import relink_images
from objdisc.run_store.status import StatusWriter
from objdisc.storage.locking import lock_directory
from objdisc.storage.paths import StoragePath, parse_path


@dataclass(frozen=True)
class RunUpdate:
    previous_record: RunRecord
    record: RunRecord


def apply_review(run_path: StoragePath, review: Review, reporter: ProgressReporter) -> RunUpdate:
    """Apply a review to a finished run. Only the heads of changed clusters are retrained."""
    return _update_run(run_path, lambda run: plan_review(run, review), reporter)


def add_images(run_path: StoragePath, sources: Sequence[StoragePath], reporter: ProgressReporter) -> RunUpdate:
    """Extract the images of `sources` that a finished run lacks, and add their regions to its clusters."""
    recorded_path = RunInputs.from_record(CompletedRun.load(run_path).record).images
    for source in sources if recorded_path and not recorded_path.exists() else ():
        with suppress(InputError):  # unless the source is where the run's images were moved to
            relink_run(run_path, source)
            break
    return _update_run(run_path, lambda run: plan_addition(run, sources), reporter)


def relink_run(run_path: StoragePath, images_path: StoragePath) -> None:
    """Record that a finished run's images are now at `images_path`, or raise `InputError` if none of them is."""
    run = _open_finished_run(run_path)
    with lock_directory(run.path):
        completed = CompletedRun.load(run.path)
        completed = replace(completed, record=relink_images(completed.record, images_path))
        located = RunImages.from_listing(completed.manifest, list_images(images_path), completed.catalog)
        if not located.available_images:
            raise InputError(f"{images_path} has none of the images of {run_path}")
        completed.catalog.write(run.stages_path)
        run.write_record(completed.record)


def undo_last_update(run_path: StoragePath, reporter: ProgressReporter) -> tuple[RunRecord, str]:
    """Restore a run's state before its last review or addition.

    Returns:
        The restored record, and the relative path of a snapshot of the state that was undone.
    """
    run = _open_finished_run(run_path)
    with lock_directory(run.path):
        run.finish_publishing()
        current_record = run.read_record()
        snapshot_path = current_record.snapshot_path
        if not snapshot_path:
            raise InputError(f"{run.path} has had no review and no added images")
        record = CompletedRun.load(run.path / snapshot_path).record
        recorded_path = RunInputs.from_record(record).images
        if recorded_path and not recorded_path.exists() and current_record.inputs.images:
            record = relink_images(record, parse_path(current_record.inputs.images))
        directories = run.get_recorded_directories(record)
        if not directories["reduce"].is_complete():
            raise InputError(
                f"the working files of {run.path / snapshot_path} are missing; it can still be used in place"
            )
        undone_path = run.create_snapshot()
        run.publish(record, run.path / snapshot_path)
        StatusWriter(run, {name: directory.path.name for name, directory in directories.items()})
        update_report(run, reporter)
    return record, undone_path


def rewrite_report(
    run_path: StoragePath,
    reporter: ProgressReporter,
    truth_path: StoragePath | None = None,
    known_class_names: Sequence[str] | None = None,
    other_run_path: StoragePath | None = None,
) -> list[EvaluationResult]:
    """Write a finished run's report again. With a `truth_path`, it and later reports of the run have scores.

    Both runs are scored on the first run's images. `known_class_names` defaults to that run's known classes.

    Returns:
        The evaluation of the run, and then that of the other run. It is empty without `truth_path`.
    """
    run_directory = _open_finished_run(run_path)
    with lock_directory(run_directory.path):
        migrate_clusters(run_directory)
        evaluations = []
        if truth_path:
            inputs = ScoringInputs(
                truth_path=str(truth_path.resolve()),
                known_class_names=known_class_names,
                other_run_path=str(other_run_path.resolve()) if other_run_path else None,
            )
            evaluations = inputs.evaluate(CompletedRun.load(run_path))
            inputs.write(run_directory.path)
        else:
            ScoringInputs.remove(run_directory.path)
        write_report(run_directory, reporter, evaluations)
    return evaluations


def _open_finished_run(run_path: StoragePath) -> RunDirectory:
    return RunDirectory(CompletedRun.load(run_path).path.resolve())


def _update_run(
    run_path: StoragePath, create_plan: Callable[[RunDirectory], Plan], reporter: ProgressReporter
) -> RunUpdate:
    run = _open_finished_run(run_path)

    def migrate_and_plan() -> Plan:
        migrate_clusters(run)
        return create_plan(run)

    return RunUpdate(run.read_record(), execute_plan(run, migrate_and_plan, reporter))

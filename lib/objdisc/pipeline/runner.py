"""Running the incomplete stages of a plan, and recording the outcome in `run.json`."""

import logging
import platform
import time
from collections.abc import Callable, Sequence
from importlib.metadata import distributions

import objdisc
from objdisc.data.manifest import write_manifest
from objdisc.execution.base import Executor, get_peak_gigabytes
from objdisc.execution.build import open_executor
from objdisc.models.spec import get_model_eligibility
from objdisc.models.weights import Eligibility
from objdisc.pipeline.plan import Plan
from objdisc.pipeline.stage import Stage
from objdisc.pipeline.stages import STAGES
from objdisc.progress import ProgressCallback, ProgressReporter
from objdisc.report.builder import update_report
from objdisc.run_store.directory import RunDirectory, has_other_result
from objdisc.run_store.record import RunRecord, StageResult, StageResults, WeightsRecord
from objdisc.run_store.status import StatusWriter
from objdisc.storage.hashing import compute_cache_key
from objdisc.storage.locking import lock_directory

logger = logging.getLogger(__name__)

_RECORDED_LIBRARIES = ("ray", "torch", "torchvision", "timm", "faiss-gpu", "faiss-cpu", "numpy", "pyarrow", "pillow")


def execute_plan(
    run: RunDirectory, create_plan: Callable[[], Plan], reporter: ProgressReporter, last_stage_name: str | None = None
) -> RunRecord:
    """Run a plan's incomplete stages, publish the outputs, update the report, and return the new record.

    Args:
        create_plan: called while the run directory is locked, so that it sees a stable state.
        last_stage_name: the stage to stop after. A plan with a parent run always runs to the end.
    """
    with lock_directory(run.path) as check_lock:
        run.finish_publishing()
        plan = create_plan()
        if not run.read_record().setting_values:
            run.write_record(_build_record(plan))
        plan.catalog.write(run.stages_path)
        stages = STAGES
        if last_stage_name and not plan.parent:
            stages = STAGES[: [stage.name for stage in STAGES].index(last_stage_name) + 1]
        status = StatusWriter(run, plan.keys)
        with status.record_outcome():
            _run_stages(plan, stages, reporter, status, check_lock)
            plan = plan.resolve_directories()
            record = _build_record(plan)
            if record.stages.extract:
                write_manifest(plan.directories["extract"].path, plan.images)
            if record.stages.detect and plan.heldout_images:
                write_manifest(plan.directories["detect"].path, plan.heldout_images)
            if plan.parent:
                previous_record = plan.parent.record
                # If only `reduce` differs, it reflects the input files, which an undo cannot restore.
                needs_snapshot = previous_record.stages.reduce and has_other_result(previous_record, record, "detect")
                record.is_continued = True
                record.snapshot_path = run.create_snapshot() if needs_snapshot else previous_record.snapshot_path
            check_lock()
            # The outputs and their record change together, so a failed run leaves the last good ones in place.
            run.publish(record)
            update_report(run, reporter)
    return record


def run_stage(stage: Stage, plan: Plan, executor: Executor, progress: ProgressCallback) -> StageResult:
    """Run one stage, add its time and memory to its result, and mark its directory as complete."""
    directory = plan.directories[stage.name]
    worker_gigabytes = 0.0

    def track_memory(completed: int, total: int, /, **metrics: float) -> None:
        nonlocal worker_gigabytes
        worker_gigabytes = max(worker_gigabytes, metrics.get("worker_gigabytes", 0))
        progress(completed, total, **metrics)

    logger.info("starting %s in %s", stage.name, directory.path)
    start_time = time.monotonic()
    directory.mark_incomplete()
    result = stage.run(plan, executor, track_memory)
    result.seconds = round(time.monotonic() - start_time, 2)
    result.driver_gigabytes = get_peak_gigabytes()
    if worker_gigabytes:
        result.worker_gigabytes = worker_gigabytes
    directory.mark_complete(result)
    logger.info("completed %s in %.1f s", stage.name, result.seconds)
    return result


def _run_stages(
    plan: Plan,
    stages: Sequence[Stage],
    reporter: ProgressReporter,
    status: StatusWriter,
    check_lock: Callable[[], None],
) -> None:
    def run_tracked_stage(stage: Stage, executor: Executor) -> StageResult:
        status.report_progress(stage.name, 0, 1)
        with reporter.track_task(stage.name) as show_progress:
            export_metrics = executor.create_metrics_callback(stage.name)

            def report_progress(completed: int, total: int, /, **metrics: float) -> None:
                check_lock()
                status.report_progress(stage.name, completed, total)
                show_progress(completed, total, **metrics)
                export_metrics(completed, total, **metrics)

            result = run_stage(stage, plan, executor, report_progress)
            export_metrics(1, 1)
        return result

    with open_executor(plan.settings.resources, plan.get_storage_paths()) as executor:
        for stage in stages:
            plan = plan.resolve_directories()
            directory = plan.directories[stage.name]
            is_reused = directory.is_complete()
            result = directory.read_metadata(StageResult) if is_reused else run_tracked_stage(stage, executor)
            reporter.report_stage_result(stage.name, result.to_json(), is_reused)


def _build_record(plan: Plan) -> RunRecord:
    results = {
        name: directory.read_metadata(StageResult).model_copy(update={"directory": f"stages/{directory.path.name}"})
        for name, directory in plan.directories.items()
        if directory.is_complete()
    }
    stage_results = StageResults.from_results(results)
    eligibility = _get_run_eligibility(plan, stage_results)
    spec = plan.extractor_spec
    weights = WeightsRecord(name=spec.backbone.settings.name, sha256=spec.backbone.sha256)
    if spec.proposal_model_digest:
        weights.proposal_model_digest = spec.proposal_model_digest
    if spec.separate_embedder_backbone:
        weights.embedder_sha256 = spec.separate_embedder_backbone.sha256
    libraries = (library for name in _RECORDED_LIBRARIES for library in distributions(name=name))
    return RunRecord(
        location=str(plan.run.path),
        inputs=plan.inputs.to_record(),
        input_problems=plan.input_problems,
        image_changes=plan.image_changes,
        added_images=[str(path.resolve()) for path in plan.inputs.added_images],
        heldout_key=compute_cache_key(plan.heldout_images),
        review_state=plan.review_state,
        setting_values=plan.settings.model_dump(mode="json"),
        versions={
            "objdisc": objdisc.__version__,
            "python": platform.python_version(),
            **{library.name: library.version for library in libraries},
        },
        weights=weights,
        leaderboard_eligible=eligibility.is_eligible,
        leaderboard_reasons=list(eligibility.reasons),
        stages=stage_results,
    )


def _get_run_eligibility(plan: Plan, results: StageResults) -> Eligibility:
    components = [get_model_eligibility(plan.settings)]
    if results.cluster and results.cluster.teacher:
        teacher_name = results.cluster.teacher.model_name
        components.append(
            Eligibility(False, [f"the heads learnt from {teacher_name}, which learnt from text and labels"])
        )
    if not plan.review_state.is_empty:
        components.append(
            Eligibility(False, ["a review has changed the clusters, with a person's or a text model's knowledge"])
        )
    return Eligibility.from_components(components)

"""`teach`: an open-vocabulary model's detections become the pseudo-labels of a run's detector."""

from objdisc.clustering.teacher import MIN_TEACHER_SCORE
from objdisc.config import Settings
from objdisc.errors import InputError
from objdisc.pipeline.plan import TeacherPredictions
from objdisc.pipeline.planner import add_teacher, build_plan
from objdisc.pipeline.runner import execute_plan
from objdisc.progress import ProgressReporter
from objdisc.run_store.directory import RunDirectory
from objdisc.run_store.inputs import RunInputs
from objdisc.run_store.record import RunRecord
from objdisc.search.batch import JobRunner
from objdisc.search.finder import Finder
from objdisc.search.image_search import ImageSearch
from objdisc.storage.artifacts import Artifact
from objdisc.storage.locking import lock_directory
from objdisc.storage.parquet import serialize_table
from objdisc.storage.paths import StoragePath
from objdisc.structures.detections import DetectionBatch
from objdisc.workflows.discover import open_output_directory


def distill_detector(
    finder: Finder,
    inputs: RunInputs,
    settings: Settings,
    run_path: StoragePath,
    index_path: StoragePath | None,
    reporter: ProgressReporter,
) -> RunRecord:
    """Run the pipeline with the finder's classes as its clusters, and return the run's record."""
    run = open_output_directory(run_path)
    if not run.read_record().review_state.is_empty:
        raise InputError(
            f"new clusters would discard the review of {run_path}; choose another --out, or `objdisc undo` the review"
        )
    plan = build_plan(inputs, settings, run)
    with lock_directory(run.path), reporter.track_task("teacher") as progress:
        plan.catalog.write(run.stages_path)
        search = ImageSearch(finder, plan.images, index_path, JobRunner(settings.resources, progress))
        predictions_path = _write_teacher_predictions(search, run)
    teacher_plan = add_teacher(plan, TeacherPredictions(finder.model.name, finder.names, predictions_path))
    return execute_plan(run, lambda: teacher_plan, reporter)


def _write_teacher_predictions(search: ImageSearch, run: RunDirectory) -> StoragePath:
    """Store the search's detections from `MIN_TEACHER_SCORE`, unless the run has them, and return their path."""
    directory = run.stages_path / f"teacher-{search.compute_key()}"
    artifact = Artifact(directory / "lessons.parquet")
    if not artifact.is_complete():
        tables = list(search.detect_objects(directory).tables.values())
        if not tables:
            raise InputError(f"the teacher detected nothing in {len(search.images)} images; try other prompts")
        detections = DetectionBatch.concatenate(tables)
        artifact.write(serialize_table(detections[detections.scores >= MIN_TEACHER_SCORE]))
    return artifact.path

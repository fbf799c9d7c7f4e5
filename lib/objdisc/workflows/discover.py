"""Discovery runs: `run`, the stage commands, `challenge` and `demo`."""

from pathlib import Path

from objdisc.config import Settings, resolve_settings
from objdisc.data.download import get_challenge_data
from objdisc.data.sources import list_images
from objdisc.data.synthetic import LABELED_SHAPES, write_synthetic_dataset
from objdisc.errors import InputError
from objdisc.evaluation.evaluator import score_files
from objdisc.execution.ray.session import validate_persistent_path
from objdisc.models.spec import validate_backbones
from objdisc.pipeline.incremental import plan_incremental_run
from objdisc.pipeline.planner import build_plan
from objdisc.pipeline.runner import execute_plan
from objdisc.progress import ProgressReporter
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.directory import RunDirectory
from objdisc.run_store.images import RunImages
from objdisc.run_store.inputs import RunInputs
from objdisc.run_store.record import RunRecord
from objdisc.run_store.relocation import relink_images
from objdisc.storage.paths import StoragePath, parse_path
from objdisc.workflows.update import rewrite_report

# The demo's images are small and simple, and this preset needs the smallest download.
_DEMO_SETTINGS = {"preset": "self_supervised", "trunk": {"grid": 16}, "base": {"mosaics": [1], "min_steps": 300}}


def open_output_directory(output_path: StoragePath) -> RunDirectory:
    """Return the run directory at `output_path`, or raise `InputError` if Ray would delete it."""
    run = RunDirectory(output_path.resolve())
    validate_persistent_path(run.path)
    return run


def run_discovery(
    inputs: RunInputs,
    settings: Settings,
    output_path: StoragePath,
    reporter: ProgressReporter,
    last_stage_name: str | None = None,
) -> RunRecord:
    """Bring the run at `output_path` up to date, as far as `last_stage_name` if it is given."""
    if inputs.images is None and last_stage_name != "base":
        raise InputError(f"{last_stage_name or 'run'} needs --images")
    run = open_output_directory(output_path)
    plan = build_plan(_include_added_images(inputs, run), settings, run)
    return execute_plan(run, lambda: plan_incremental_run(plan), reporter, last_stage_name)


def run_challenge(
    data_directory: Path, settings: Settings, output_path: StoragePath, reporter: ProgressReporter
) -> tuple[RunRecord, dict[str, float]]:
    """Download the official data if necessary, run on it, and return the record and the scores."""
    validate_backbones(settings)
    paths = get_challenge_data(data_directory)
    inputs = RunInputs(paths["labeled"], paths["images"], paths["heldout"])
    record = run_discovery(inputs, settings, output_path, reporter)
    image_ids = None
    if settings.limit:  # objects in unused images do not count as missed
        images = [*CompletedRun.load(output_path).manifest, *list_images(paths["heldout"])[: settings.limit]]
        image_ids = {image.id for image in images}
    heldout_paths = (output_path / "detection.csv", paths["heldout_truth"])
    return record, score_files(output_path / "discovery.csv", paths["truth"], heldout_paths, image_ids=image_ids)


def run_demo(output_path: Path, reporter: ProgressReporter) -> tuple[RunRecord, dict[str, float]]:
    """Draw a synthetic data set, run on it, add the scores to the report, and return the record and the scores."""
    data_directory = output_path / "scenes"
    discovery_truth = data_directory / "truth/discovery.json"
    heldout_truth = data_directory / "truth/heldout.json"
    if not heldout_truth.exists():
        write_synthetic_dataset(data_directory, labeled_count=60, discovery_count=128, heldout_count=32)
    inputs = RunInputs(data_directory / "labeled", data_directory / "discovery", data_directory / "heldout")
    record = run_discovery(inputs, resolve_settings(_DEMO_SETTINGS), output_path, reporter)
    rewrite_report(output_path, reporter, discovery_truth)
    heldout_paths = (output_path / "detection.csv", heldout_truth)
    return record, score_files(output_path / "discovery.csv", discovery_truth, heldout_paths, list(LABELED_SHAPES))


def _include_added_images(inputs: RunInputs, run: RunDirectory) -> RunInputs:
    """Keep the sources of `objdisc add` if `--images` is the recorded path, or has images of the recorded run."""
    record = run.read_record()
    if not record.added_images or not inputs.images:
        return inputs
    if inputs.to_record().images != record.inputs.images:
        manifest = run.read_manifest(record)
        located = RunImages.from_listing(manifest, list_images(inputs.images), run.read_catalog(manifest))
        if not located.available_images:
            return inputs
        record = relink_images(record, inputs.images)
    return inputs.with_added_images(map(parse_path, record.added_images))

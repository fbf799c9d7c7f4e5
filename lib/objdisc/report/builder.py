"""Keeps a run's `report/` directory consistent with its results."""

from collections.abc import Sequence

from objdisc.errors import InputError
from objdisc.evaluation.evaluator import EvaluationResult
from objdisc.progress import ProgressReporter
from objdisc.report.assets import ASSET_NAME_PATTERN, get_cluster_assets, remove_stale_assets, update_assets
from objdisc.report.cluster_names import update_suggestions
from objdisc.report.html import ReportPage, render_page
from objdisc.report.scores import ScoringInputs
from objdisc.review.membership import find_split_origins
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.directory import RunDirectory
from objdisc.storage.artifacts import ArtifactDirectory
from objdisc.storage.files import copy_path, write_bytes
from objdisc.storage.hashing import compute_cache_key
from objdisc.storage.paths import StoragePath

PAGE_REVISION = 2  # pages up to release 0.7 key their pending edits by the page version, which hashes this
GENERATOR_SIGNATURE = b'<meta name="generator" content="objdisc '  # followed by the page version


def get_report_path(run_path: StoragePath) -> StoragePath:
    """Return the path of a run's `index.html`."""
    return run_path / "report/index.html"


def update_report(run: RunDirectory, reporter: ProgressReporter) -> None:
    """Write the report if it is missing or stale. If the run has no results, delete a generated page."""
    page_path = get_report_path(run.path)
    content = page_path.read_bytes() if page_path.is_file() else b""
    stages = run.read_record().stages
    if stages.cluster is None or stages.reduce is None:
        if GENERATOR_SIGNATURE in content:
            page_path.unlink(missing_ok=True)
    elif not _is_page_current(content, CompletedRun.load(run.path)):
        write_report(run, reporter)


def write_report(run: RunDirectory, reporter: ProgressReporter, evaluations: Sequence[EvaluationResult] = ()) -> None:
    """Write the page of a completed run, and its assets unless they are cached. A user's page is backed up first.

    Args:
        evaluations: this run's, and optionally that of a run to compare with. By default they are computed from the
            run's `ScoringInputs`, if it has any.
    """
    completed_run = CompletedRun.load(run.path)
    suggestions = update_suggestions(completed_run)
    suggested_names = suggestions.get_confident_names() if suggestions and suggestions.is_automatic else None
    asset_names, summary = update_assets(completed_run, suggested_names, reporter)
    scoring_error = None
    try:
        evaluations = evaluations or _evaluate_stored_inputs(completed_run)
    except (InputError, OSError) as error:  # a ground truth that has moved must not fail a review
        scoring_error = str(error)
    page = ReportPage(
        title=run.path.name,
        version=_compute_page_version(completed_run),
        first_clustering_digest=completed_run.cluster_result.clustering_history[0],
        asset_names=asset_names,
        summary=summary,
        region_count=completed_run.reduce_result.discovery_row_count,
        skipped_image_count=completed_run.reduce_result.skipped_image_count,
        review_state=completed_run.record.review_state,
        split_origins=_read_split_origins(completed_run),
        suggestions=suggestions,
        evaluations=evaluations,
        scoring_error=scoring_error,
    )
    page_path = get_report_path(run.path)
    if page_path.is_file() and GENERATOR_SIGNATURE not in page_path.read_bytes():
        copy_path(page_path, get_report_path(run.make_backup_path()))
    write_bytes(page_path, render_page(page).encode(errors="replace"))
    remove_stale_assets(page_path.parent, asset_names)


def _compute_page_version(run: CompletedRun) -> str:
    return compute_cache_key(PAGE_REVISION, run.reduce_result.directory)


def _is_page_current(content: bytes, run: CompletedRun) -> bool:
    """Return whether the page shows the run's results, and every directory that it refers to is complete."""
    asset_names = {get_cluster_assets(run).path.name, *ASSET_NAME_PATTERN.findall(content.decode(errors="replace"))}
    return GENERATOR_SIGNATURE + _compute_page_version(run).encode() in content and all(
        ArtifactDirectory(get_report_path(run.path).parent / name).is_complete() for name in asset_names
    )


def _evaluate_stored_inputs(run: CompletedRun) -> list[EvaluationResult]:
    inputs = ScoringInputs.read(run.path)
    return inputs.evaluate(run) if inputs else []


def _read_split_origins(run: CompletedRun) -> dict[int, int]:
    """Return the id of the cluster that each part was split from, as far back as the run's snapshots exist."""
    origins: dict[int, int] = {}
    record = run.record
    visited_paths = set()  # a deleted snapshot's number is reused, so a snapshot can refer to itself
    while record.review_state.parts and record.snapshot_path and record.snapshot_path not in visited_paths:
        visited_paths.add(record.snapshot_path)
        try:
            previous = CompletedRun.load(run.path / record.snapshot_path)
        except InputError:
            break
        cluster_count = previous.cluster_result.cluster_count
        origins |= find_split_origins(previous.record.review_state, record.review_state, cluster_count)
        record = previous.record
    return origins

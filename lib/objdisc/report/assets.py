"""The directories beside the page. Each is cached under a key of its inputs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from objdisc.progress import ProgressReporter
from objdisc.report.previews import PreviewIndex, write_previews
from objdisc.report.regions import REGIONS_SCRIPT_NAME, format_regions_script, list_regions
from objdisc.report.summary import ReportSummary, build_report_summary
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.record import ExtractResult
from objdisc.storage.artifacts import ArtifactDirectory
from objdisc.storage.files import list_files, remove_directory, write_bytes
from objdisc.storage.hashing import KEY_LENGTH, KeyValue, compute_cache_key
from objdisc.storage.paths import StoragePath
from objdisc.storage.records import Record

# Increment a revision when the page can no longer read that directory as an earlier release wrote it.
ASSET_REVISIONS = {"clusters": 2, "images": 1, "regions": 1}
ASSET_NAME_PATTERN = re.compile(f"(?:{'|'.join(ASSET_REVISIONS)})-[0-9a-f]{{{KEY_LENGTH}}}")


@dataclass(frozen=True)
class AssetNames:
    """The names of the directories that a page uses."""

    clusters: str  # the sprite sheets and the details script
    images: str | None  # the previews; None if none of the run's images was found
    regions: str  # the regions script


def get_cluster_assets(run: CompletedRun) -> ArtifactDirectory:
    """Return the directory of the sprite sheets, whose marker is the `ReportSummary`."""
    return _get_asset_directory(run, "clusters", run.cluster_result.directory)


def update_assets(
    run: CompletedRun, suggested_names: Mapping[int, str] | None, reporter: ProgressReporter
) -> tuple[AssetNames, ReportSummary]:
    """Write the directories that are missing or damaged. `suggested_names` only affect the summary's groups."""
    cluster_assets = get_cluster_assets(run)
    if not cluster_assets.is_complete():
        with reporter.track_task("report") as progress:
            summary = build_report_summary(
                run.open_cluster_store(),
                run.locate_images(),
                run.base_result.class_names,
                cluster_assets.path,
                progress,
                suggested_names,
            )
        cluster_assets.mark_complete(summary)
    summary = cluster_assets.read_metadata(ReportSummary)

    image_assets = _update_previews(run, reporter)
    previews = image_assets.read_metadata(PreviewIndex) if image_assets else PreviewIndex()
    region_assets = _get_asset_directory(run, "regions", run.cluster_result.directory, previews.original_sizes)
    if not region_assets.is_complete():
        tables = list_regions(run.open_cluster_store(), summary, previews, run.record.image_changes.missing_indices)
        write_bytes(region_assets.path / REGIONS_SCRIPT_NAME, format_regions_script(tables, previews).encode())
        region_assets.mark_complete(Record())
    image_name = image_assets.path.name if image_assets else None
    return AssetNames(cluster_assets.path.name, image_name, region_assets.path.name), summary


def remove_stale_assets(report_directory: StoragePath, current: AssetNames) -> None:
    """Delete the generated directories other than `current`."""
    for name in {relative_path.partition("/")[0] for relative_path in list_files(report_directory)}:
        if name not in (current.clusters, current.images, current.regions) and ASSET_NAME_PATTERN.fullmatch(name):
            remove_directory(report_directory / name)


def _update_previews(run: CompletedRun, reporter: ProgressReporter) -> ArtifactDirectory | None:
    """The previews do not depend on the clusters, so a review keeps them."""
    directory = _get_asset_directory(run, "images", run.extract_result.directory)
    if not directory.is_complete():
        available_images = run.locate_images(is_required=False).available_images
        skipped_indices = _find_skipped_images(run)  # one that crashed a worker would crash this process too
        images = {index: image for index, image in available_images.items() if index not in skipped_indices}
        if not images:
            return None
        with reporter.track_task("previews") as progress:
            directory.mark_complete(write_previews(images, directory.path, progress))
    return directory


def _find_skipped_images(run: CompletedRun) -> set[int]:
    """Return the indices of the images that `extract` could not process."""
    increments = run.list_extract_increments()
    results = [increment.read_metadata(ExtractResult) for increment in increments if increment.has_marker()]
    skipped_ids = {image_id for result in (run.extract_result, *results) for image_id in result.skip_reasons}
    return {index for index, image in enumerate(run.manifest) if image.id in skipped_ids}


def _get_asset_directory(run: CompletedRun, kind: str, *key_inputs: KeyValue) -> ArtifactDirectory:
    key = compute_cache_key(ASSET_REVISIONS[kind], *key_inputs, *run.record.image_changes.get_key_inputs())
    return ArtifactDirectory(run.path / "report" / f"{kind}-{key}")

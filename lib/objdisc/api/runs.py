"""`objdisc.run` and `objdisc.Run`. docs/python.md describes them."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa
from pydantic import JsonValue, ValidationError

from objdisc.api.notebook import render_run
from objdisc.api.tables import build_cluster_table, build_region_table
from objdisc.config import Preset
from objdisc.errors import InputError, format_validation_error
from objdisc.evaluation.detector_metrics import DetectorMetrics
from objdisc.progress import ProgressCallback, ignore_progress
from objdisc.review.schema import Review, read_review
from objdisc.run_store.completed_run import CompletedRun
from objdisc.run_store.images import MISSING_IMAGE_REASON
from objdisc.run_store.inputs import RunInputs
from objdisc.storage.paths import StoragePath, parse_path
from objdisc.structures.arrays import Array
from objdisc.workflows.discover import run_discovery
from objdisc.workflows.evaluate import evaluate_detector
from objdisc.workflows.export import DEFAULT_FORMATS, DEFAULT_VALIDATION_FRACTION, DatasetOptions, export_run
from objdisc.workflows.settings import build_settings, read_recorded_preset
from objdisc.workflows.stored_regions import read_region_embeddings
from objdisc.workflows.update import add_images, apply_review, relink_run, undo_last_update

if TYPE_CHECKING:
    from objdisc.inference.detector import Detector

type PathLike = str | os.PathLike[str] | StoragePath


def run(
    images: PathLike,
    out: PathLike,
    *,
    labeled: PathLike | None = None,
    heldout: PathLike | None = None,
    preset: Preset | None = None,
    clusters: int | None = None,
    limit: int | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
) -> Run:
    """Discover classes in `images` and train their detector, in the run directory `out`. Completed work is reused.

    The parameters are the options of `objdisc run`. `config` is a YAML file, or a mapping with the same content.
    """
    run_path = parse_path(out)
    settings = build_settings(config, preset, clusters, limit, read_recorded_preset(run_path))
    inputs = RunInputs(_parse_optional_path(labeled), parse_path(images), _parse_optional_path(heldout))
    run_discovery(inputs, settings, run_path, _SilentReporter())
    return Run.load(run_path)


class Run:
    """A finished run. Create one with `objdisc.run` or `Run.load`. A notebook shows its largest clusters."""

    def __init__(self, completed: CompletedRun) -> None:
        self._completed = completed

    @classmethod
    def load(cls, path: PathLike, images: PathLike | None = None) -> Self:
        """Open a finished run. `images` is the new path of its images, if they were moved, and is recorded."""
        run_path = parse_path(path).resolve()
        if images:
            relink_run(run_path, parse_path(images))
        return cls(CompletedRun.load(run_path))

    @property
    def path(self) -> StoragePath:
        return self._completed.path

    @cached_property
    def regions(self) -> pa.Table:
        """The rows of `discovery.csv`, with each region's `name` and `score`."""
        return build_region_table(self._completed)

    @cached_property
    def clusters(self) -> pa.Table:
        """One row for each cluster that is neither rejected nor merged into another."""
        return build_cluster_table(self._completed)

    @cached_property
    def embeddings(self) -> Array:
        """The float32 embeddings, with one row for each of `regions`."""
        return read_region_embeddings(self._completed)

    def load_detector(self, device: str | None = None) -> Detector:
        """Load the run's current detector. The default device is a GPU if there is one."""
        from objdisc.inference.detector import Detector  # imports torch

        return Detector.load(self.path, device)

    def review(self, review: PathLike | Mapping[str, Any]) -> Self:
        """Apply a review file, or a mapping with its sections, such as `{"names": {3: "fish"}, "reject": [7]}`."""
        edits = _parse_review(review) if isinstance(review, Mapping) else read_review(parse_path(review))
        apply_review(self.path, edits, _SilentReporter())
        return self._reload()

    def add(self, *sources: PathLike) -> Self:
        """Add the images that the run lacks, from directories or single files."""
        add_images(self.path, [parse_path(source) for source in sources], _SilentReporter())
        return self._reload()

    def undo(self) -> Self:
        """Revert the last review or addition."""
        undo_last_update(self.path, _SilentReporter())
        return self._reload()

    def evaluate(self, labels: PathLike, *, coco: PathLike | None = None, device: str | None = None) -> DetectorMetrics:
        """Measure the detector on COCO, VOC or YOLO labels. `coco` receives its detections as COCO results."""
        return evaluate_detector(self.path, parse_path(labels), _parse_optional_path(coco), device, ignore_progress)

    def export(
        self,
        out: PathLike | None = None,
        *,
        formats: str | Sequence[str] = DEFAULT_FORMATS,
        clusters: Iterable[int] | None = None,
        classes: str | Sequence[str] | None = None,
        min_score: float = 0,
        val_fraction: float = DEFAULT_VALIDATION_FRACTION,
    ) -> StoragePath:
        """Write data sets and the detector, with the options of `objdisc export`, and return their directory."""
        options = DatasetOptions(
            class_order=None if classes is None else _parse_names(classes),
            min_score=min_score,
            validation_fraction=val_fraction,
        )
        completed = CompletedRun.load(self.path)
        output_directory = _parse_optional_path(out) or self.path / "export"
        cluster_ids = None if clusters is None else _select_clusters(completed, clusters)
        summary = export_run(completed, output_directory, _parse_names(formats), cluster_ids, options)
        for image_id in summary.missing_image_ids:
            warnings.warn(f"skipped {image_id}: {MISSING_IMAGE_REASON}", stacklevel=2)
        for name in summary.unmatched_class_names:
            warnings.warn(f"no cluster is named {name!r}, so that class has no boxes", stacklevel=2)
        return output_directory

    def __repr__(self) -> str:
        return f"Run.load({str(self.path)!r})"

    def _repr_html_(self) -> str:
        return render_run(self._completed, self.clusters, self.regions)

    def _reload(self) -> Self:
        completed = CompletedRun.load(self.path)
        vars(self).clear()  # the cached properties
        self._completed = completed
        return self


class _SilentReporter:
    """Shows nothing. The stages report their start and end to the logger `objdisc`."""

    def track_task(self, name: str) -> AbstractContextManager[ProgressCallback]:
        return nullcontext(ignore_progress)

    def report_stage_result(self, name: str, result: Mapping[str, JsonValue], reused: bool) -> None:
        pass


def _parse_optional_path(path: PathLike | None) -> StoragePath | None:
    return parse_path(path) if path else None


def _parse_names(names: str | Sequence[str]) -> Sequence[str]:
    return names.split(",") if isinstance(names, str) else names


def _parse_review(sections: Mapping[str, Any]) -> Review:
    try:
        return Review.model_validate(sections)
    except ValidationError as error:
        raise InputError(f"invalid review: {format_validation_error(error)}") from error


def _select_clusters(completed: CompletedRun, clusters: Iterable[int]) -> list[int]:
    cluster_count = len(completed.detector_metadata.cluster_names)
    cluster_ids = [int(cluster_id) for cluster_id in clusters]
    if not cluster_ids or not all(0 <= cluster_id < cluster_count for cluster_id in cluster_ids):
        raise InputError(f"clusters must be ids from 0 to {cluster_count - 1}, got {cluster_ids}")
    return completed.select_reported_clusters(cluster_ids)

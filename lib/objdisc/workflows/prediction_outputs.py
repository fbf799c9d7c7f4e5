"""Checking the output paths of `predict`, `find` and `evaluate`, before a model is loaded."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from objdisc.data.images import ImageRecord
from objdisc.errors import InputError
from objdisc.inference.writers import PredictionWriter, is_coco_results, is_detection_csv
from objdisc.run_store.directory import PUBLISHED_OUTPUTS, RunDirectory
from objdisc.storage.output_directories import validate_output_directory
from objdisc.storage.outputs import get_file_identity, validate_output_file
from objdisc.storage.paths import StoragePath, parse_path


def validate_prediction_outputs(
    writer: PredictionWriter,
    images: Sequence[ImageRecord],
    other_input_paths: Sequence[StoragePath] = (),
    index_path: StoragePath | None = None,
) -> None:
    """Raise `InputError` if two outputs overlap, or one would replace anything but an earlier output of its kind."""
    options = {
        "--out": writer.csv_path,
        "--coco": writer.coco_path,
        "--draw": writer.image_directory,
        "--yolo": writer.yolo_directory,
        "--index": index_path,
    }
    paths = {option: path for option, path in options.items() if path}
    for (inner_option, inner_path), (outer_option, outer_path) in itertools.permutations(paths.items(), 2):
        if get_file_identity(outer_path) in map(get_file_identity, _iterate_ancestors(inner_path.resolve())):
            raise InputError(
                f"{inner_option} {inner_path} is the same as or inside {outer_option} {outer_path}; "
                "give each output its own path"
            )
    for path in writer.output_paths:
        _require_outside_run_results(path)
    for file_path, is_replaceable in ((writer.csv_path, is_detection_csv), (writer.coco_path, is_coco_results)):
        if file_path:
            input_paths = itertools.chain(other_input_paths, (parse_path(image.path) for image in images))
            validate_output_file(file_path, is_replaceable, input_paths)
    for directory in filter(None, (writer.image_directory, writer.yolo_directory)):
        validate_output_directory(directory)


def _require_outside_run_results(path: StoragePath) -> None:
    """Protect every run's files by their location, since its `detection.csv` has the same format as `--out`."""
    absolute_path = path.absolute() if isinstance(path, Path) else path
    for ancestor in (*_iterate_ancestors(absolute_path), *_iterate_ancestors(path.resolve())):
        run = RunDirectory(ancestor.parent)
        if ancestor.name in (*PUBLISHED_OUTPUTS, run.stages_path.name) and run.record_path.is_file():
            raise InputError(f"{path} belongs to the run {run.path}; specify another output path")


def _iterate_ancestors(path: StoragePath) -> Iterator[StoragePath]:
    """Yield `path`, and then each directory above it."""
    yield path
    while path != path.parent:
        path = path.parent
        yield path

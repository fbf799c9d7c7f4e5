"""Updating the recorded input paths of a run that was moved or copied."""

import copy
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from objdisc.data.images import ImageRecord
from objdisc.run_store.record import RunRecord
from objdisc.storage.files import list_files
from objdisc.storage.paths import StoragePath, get_relative_path, parse_path


@dataclass(frozen=True)
class Move:
    """A directory's previous and current paths. Other paths may have kept their position relative to it."""

    previous: StoragePath
    current: StoragePath

    def find_path(self, path: StoragePath) -> StoragePath:
        """Return the new location of `path` if it was moved or copied along, and otherwise `path`."""
        shared_count = sum(itertools.takewhile(bool, map(operator.eq, path.parts, self.previous.parts, strict=False)))
        candidate = self.current
        for _ in self.previous.parts[shared_count:]:
            candidate = candidate.parent
        for part in path.parts[shared_count:]:
            candidate /= part
        if candidate == path or not candidate.exists():
            return path
        return candidate if not path.exists() or _is_copy(candidate, path) else path


def apply_move(record: RunRecord, move: Move) -> RunRecord:
    """Return `record` with the new paths of the inputs and the weights that were moved along."""

    def find_path(path: Any) -> Any:
        return path and str(move.find_path(parse_path(path)))

    inputs = record.inputs.model_copy(update={name: find_path(path) for name, path in record.inputs})
    settings: dict[str, Any] = copy.deepcopy(record.setting_values)
    for backbone in filter(None, (settings.get("trunk"), settings.get("embedder", {}).get("trunk"))):
        backbone["weights"] = find_path(backbone.get("weights"))
    proposals = settings.get("proposals", {})
    if Path(proposals.get("model", "")).is_absolute():  # otherwise it is a name on the hub
        proposals["model"] = find_path(proposals["model"])
    added_images = [find_path(path) for path in record.added_images]
    return record.model_copy(update={"inputs": inputs, "added_images": added_images, "setting_values": settings})


def relink_images(record: RunRecord, images_path: StoragePath) -> RunRecord:
    """Return `record` with `images_path` as its `--images`, and with the other inputs that were moved along."""
    images_path = images_path.resolve()
    if record.inputs.images:
        record = apply_move(record, Move(parse_path(record.inputs.images), images_path))
    return record.model_copy(update={"inputs": record.inputs.model_copy(update={"images": str(images_path)})})


def relocate_record(
    record: RunRecord, run_path: StoragePath, read_manifest: Callable[[], Sequence[ImageRecord]]
) -> RunRecord:
    """Return the record of a run that is now at the absolute `run_path`, with the current paths of its inputs."""
    if record.location not in (None, str(run_path)):
        record = apply_move(record, Move(parse_path(record.location), run_path))
        record.location = str(run_path)
    if not record.inputs.images or parse_path(record.inputs.images).exists():
        return record
    # Format 2 has no location. A directory near the run counts if it has the same name and most of the images.
    for candidate in _list_candidates(parse_path(record.inputs.images), run_path):
        stored_files = {(parse_path(image.path).name, image.size) for image in read_manifest()}
        files = {(file.name, file.stat().st_size) for file in list_files(candidate).values()}
        if 2 * len(files & stored_files) > len(stored_files):
            return relink_images(record, candidate)
    return record


def _list_candidates(images_path: StoragePath, run_path: StoragePath) -> Iterator[StoragePath]:
    """Yield the existing directories that are a suffix of `images_path` below `run_path` or one of its ancestors."""
    ancestor = run_path
    for _ in run_path.parts[1:]:
        for start in range(1, len(images_path.parts)):
            candidate = ancestor / "/".join(images_path.parts[start:])
            if candidate.is_dir():
                yield candidate
        ancestor = ancestor.parent


def _is_copy(candidate: StoragePath, original: StoragePath) -> bool:
    """Return whether the two paths have a file with the same relative path and size."""
    files = [original] if original.is_file() else (path for path in original.rglob("*") if path.is_file())
    for file in files:
        counterpart = candidate / get_relative_path(file, original)
        if counterpart.is_file() and counterpart.stat().st_size == file.stat().st_size:
            return True
    return False

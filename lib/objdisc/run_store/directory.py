"""The run directory: its record, its stage directories and its published outputs."""

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from objdisc.data.catalog import ImageCatalog
from objdisc.data.images import ImageRecord
from objdisc.data.manifest import read_manifest
from objdisc.errors import InputError
from objdisc.inference.metadata import METADATA_FILE_NAME, PENDING_DIRECTORY_NAME, DetectorMetadata
from objdisc.run_store.detector_edits import merge_edits
from objdisc.run_store.record import RUN_FORMAT, ReduceResult, RunRecord, StageResult
from objdisc.run_store.relocation import relocate_record
from objdisc.storage.artifacts import ArtifactDirectory
from objdisc.storage.files import copy_path, list_files, remove_directory
from objdisc.storage.hashing import compute_cache_key, compute_file_digest
from objdisc.storage.paths import StoragePath
from objdisc.storage.records import read_versioned_record, write_versioned_record

PUBLISHED_OUTPUTS = ("discovery.csv", "detection.csv", "submission.zip", "skipped.csv", "detector")
_METADATA_PATH = f"detector/{METADATA_FILE_NAME}"
_SNAPSHOTS_DIRECTORY_NAME = "earlier"


@dataclass(frozen=True)
class RunDirectory:
    """A run's directory, through which its stages exchange data. docs/formats.md describes it."""

    path: StoragePath

    @property
    def record_path(self) -> StoragePath:
        return self.path / "run.json"

    @property
    def stages_path(self) -> StoragePath:
        return self.path / "stages"

    def read_record(self) -> RunRecord:
        """Read `run.json`, with the current paths of inputs that were moved with the run. It is empty for a new run.

        Raises:
            InputError: if the directory has no record and a run would overwrite files in it.
        """
        if self.record_path.exists():
            record = read_versioned_record(self.record_path, RunRecord, RUN_FORMAT)
            return relocate_record(record, self._root_path, lambda: self.read_manifest(record))
        if self.path.is_file():
            raise InputError(f"{self.path} is a file; a run needs a directory")
        for name in PUBLISHED_OUTPUTS:
            if (self.path / name).exists():
                raise InputError(f"{self.path} is not a run directory, and a run would overwrite its {name}")
        return RunRecord()

    def write_record(self, record: RunRecord) -> None:
        """Replace `run.json`."""
        write_versioned_record(self.record_path, record, RUN_FORMAT)

    def resolve_stage_directories(self, keys: Mapping[str, str]) -> dict[str, ArtifactDirectory]:
        """Return each stage's directory, given the stages that are complete now.

        Training and k-means can give different outputs for equal inputs on different hardware. Those stages record a
        digest of their output, which is hashed into the names of later directories, so that results never mix.

        Args:
            keys: a cache key for each stage, in pipeline order. A full directory name is used as it is.
        """
        directories = {}
        digests: list[str] = []
        for stage_name, key in keys.items():
            is_directory_name = key.startswith(f"{stage_name}-")
            suffix = compute_cache_key(key, digests) if digests else key
            directory = ArtifactDirectory(self.stages_path / (key if is_directory_name else f"{stage_name}-{suffix}"))
            directories[stage_name] = directory
            digest = directory.read_metadata(StageResult).digest
            if digest:
                digests.append(digest)
        return directories

    def get_recorded_directories(self, record: RunRecord) -> dict[str, ArtifactDirectory]:
        """Return the directory of each stage that `record` lists."""
        results = record.stages.to_results()
        return {name: ArtifactDirectory(self.path / result.directory) for name, result in results.items()}

    def read_manifest(self, record: RunRecord) -> list[ImageRecord]:
        """Read the images to which the regions of `record` refer. The list is empty if there is no manifest."""
        return read_manifest(self._root_path / record.stages.extract.directory) if record.stages.extract else []

    def read_catalog(self, manifest: Sequence[ImageRecord]) -> ImageCatalog:
        """Read the run's catalog, and add the images of `manifest`, which it lacks if the run has format 2."""
        catalog = ImageCatalog.read(self._root_path / "stages")
        catalog.add_origins("unlabeled", manifest)
        return catalog

    def get_outputs_path(self, record: RunRecord) -> StoragePath:
        """Return the directory that has the complete outputs of the current `record`."""
        return self.path / PENDING_DIRECTORY_NAME if record.is_publishing else self.path

    def publish(self, record: RunRecord, snapshot_path: StoragePath | None = None) -> None:
        """Make `record` current, with the outputs of its `reduce` stage, if any, at the top of the directory.

        The new outputs are first copied to a pending directory. One write of `run.json` then commits to them, so
        readers find either the old or the new results whenever the process is killed.

        Args:
            snapshot_path: the snapshot that `record` comes from, if this is an undo.
        """
        previous_record = self.read_record()
        stage_outputs = self._list_stage_outputs(record.stages.reduce)
        if not has_other_result(previous_record, record, "reduce"):
            _copy_files(
                {name: path for name, path in stage_outputs.items() if not (self.path / name).exists()}, self.path
            )
            self.write_record(record)
            return
        pending_path = self.path / PENDING_DIRECTORY_NAME
        remove_directory(pending_path)
        _copy_files(stage_outputs, pending_path)
        if _have_same_cluster_ids(previous_record, record):
            self._merge_detector_edits(previous_record, snapshot_path)
        self.write_record(record.model_copy(update={"is_publishing": True}))
        self._replace_outputs(self._list_stage_outputs(previous_record.stages.reduce))
        self.write_record(record)
        remove_directory(pending_path)

    def finish_publishing(self) -> None:
        """Complete an interrupted `publish`, if there is one. The directory must be locked."""
        record = self.read_record()
        if record.is_publishing:
            self._replace_outputs({})
            self.write_record(record.model_copy(update={"is_publishing": False}))
        remove_directory(self.path / PENDING_DIRECTORY_NAME)

    def create_snapshot(self) -> str:
        """Copy the outputs, the report and the record to a new directory, and return its relative path."""
        candidates = (f"{_SNAPSHOTS_DIRECTORY_NAME}/{number}" for number in itertools.count(1))
        snapshot_path = next(candidate for candidate in candidates if not (self.path / candidate).exists())
        for name in (*PUBLISHED_OUTPUTS, "report", self.record_path.name):
            if (self.path / name).exists():
                copy_path(self.path / name, self.path / snapshot_path / name)
        return snapshot_path

    def make_backup_path(self) -> StoragePath:
        """Return an unused directory for user files that would otherwise be overwritten."""
        return self.stages_path / f"kept-{time.time_ns()}"

    def _list_stage_outputs(self, result: ReduceResult | None) -> dict[str, StoragePath]:
        return _list_outputs(self.path / result.directory) if result else {}

    @property
    def _root_path(self) -> StoragePath:
        """A snapshot shares the working files of the run that contains it."""
        path = self.path.resolve()
        is_snapshot = path.parent.name == _SNAPSHOTS_DIRECTORY_NAME and (path.parent.parent / "run.json").is_file()
        return path.parent.parent if is_snapshot else path

    def _merge_detector_edits(self, previous_record: RunRecord, snapshot_path: StoragePath | None) -> None:
        """Apply the user's edits of the published `detector.json` to the pending one."""
        original_path = self._list_stage_outputs(previous_record.stages.reduce).get(_METADATA_PATH)
        if not original_path or not (self.path / _METADATA_PATH).is_file():
            return
        pending_path = self.path / PENDING_DIRECTORY_NAME
        original, edited, target, pending = (
            DetectorMetadata.read(path / "detector")
            for path in (original_path.parent.parent, self.path, snapshot_path or pending_path, pending_path)
        )
        merged = merge_edits(original, edited, target, is_undo=snapshot_path is not None)
        if merged != pending:
            merged.write(pending_path / "detector")

    def _replace_outputs(self, previous_outputs: dict[str, StoragePath]) -> None:
        """Replace the published files by the pending ones. A file that has no other copy is backed up."""
        pending_outputs = _list_outputs(self.path / PENDING_DIRECTORY_NAME)
        backup_path = self.make_backup_path()
        for name, path in reversed(_list_outputs(self.path).items()):
            copies = (outputs[name] for outputs in (previous_outputs, pending_outputs) if name in outputs)
            if compute_file_digest(path) not in map(compute_file_digest, copies):
                copy_path(path, backup_path / name)
            path.unlink(missing_ok=True)
        _copy_files(pending_outputs, self.path)


def has_other_result(first: RunRecord, second: RunRecord, stage_name: str) -> bool:
    """Return whether two records describe different executions of a stage."""
    first_result, second_result = (record.stages.to_json().get(stage_name) for record in (first, second))
    return first_result != second_result


def _have_same_cluster_ids(first: RunRecord, second: RunRecord) -> bool:
    if not (first.stages.cluster and second.stages.cluster and second.stages.reduce):
        return False
    return not set(first.stages.cluster.clustering_history).isdisjoint(second.stages.cluster.clustering_history)


def _list_outputs(directory: StoragePath) -> dict[str, StoragePath]:
    """Return the output files by relative path. `detector.json` is last, since it marks a detector as complete."""
    files = {name: directory / name for name in PUBLISHED_OUTPUTS if (directory / name).is_file()}
    files |= {f"detector/{name}": path for name, path in list_files(directory / "detector").items()}
    return dict(sorted(files.items(), key=lambda item: item[0] == _METADATA_PATH))


def _copy_files(files: Mapping[str, StoragePath], directory: StoragePath) -> None:
    for name, path in files.items():
        copy_path(path, directory / name)

"""Files and directories with completion markers. A marker is a JSON file that is written last."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from objdisc.storage.files import TEMPORARY_SUFFIX, list_files, map_in_threads, write_bytes
from objdisc.storage.paths import StoragePath
from objdisc.storage.records import OpenRecord, Record, parse_record, read_json_or_empty, write_json

DIRECTORY_MARKER_NAME = "done.json"


class ShardMetadata(OpenRecord):
    """The marker of a Parquet shard."""

    row_count: Annotated[int, Field(alias="rows")]


class ShardedMetadata(OpenRecord):
    """The marker of a directory of shards."""

    shard_count: Annotated[int, Field(alias="shards")]


@dataclass(frozen=True)
class Artifact:
    """A file that is reused when its stage resumes. Its marker stores its size and optional metadata."""

    path: StoragePath

    @property
    def marker_path(self) -> StoragePath:
        return self.path.parent / f"{self.path.stem}.json"

    def write(self, content: bytes, metadata: Record | None = None) -> None:
        """Write the file, and then its marker."""
        write_bytes(self.path, content)
        write_json(self.marker_path, (metadata.to_json() if metadata else {}) | {"bytes": len(content)})

    def is_complete(self) -> bool:
        """Return whether the marker exists and the file has the size that the marker records."""
        marker = read_json_or_empty(self.marker_path)
        try:
            return bool(marker) and self.path.stat().st_size == marker.get("bytes")
        except FileNotFoundError:
            return False

    def read_metadata[RecordType: Record](self, record_type: type[RecordType]) -> RecordType:
        """Read the metadata of a complete artifact."""
        return parse_record(record_type, read_json_or_empty(self.marker_path), self.marker_path)

    def remove(self) -> None:
        """Delete the marker and the file, if they exist."""
        self.marker_path.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)


@dataclass(frozen=True)
class ArtifactDirectory:
    """The output of one task, usually Parquet shards. Its marker stores every file's size and the task's result."""

    path: StoragePath

    @property
    def marker_path(self) -> StoragePath:
        return self.path / DIRECTORY_MARKER_NAME

    def get_shard(self, index: int) -> Artifact:
        """Return the shard with this index, whether or not it has been written."""
        return Artifact(self.path / f"{index:06}.parquet")

    def list_shard_paths(self) -> list[StoragePath]:
        """Return the non-empty shards of a complete directory, in order."""
        shards = [self.get_shard(index) for index in range(self.read_metadata(ShardedMetadata).shard_count)]
        row_counts = map_in_threads(lambda shard: shard.read_metadata(ShardMetadata).row_count, shards)
        return [shard.path for shard, row_count in zip(shards, row_counts, strict=True) if row_count]

    def mark_complete(self, metadata: Record) -> None:
        """Delete the temporary files of killed writers, and write the marker."""
        for path in self.path.rglob(f".*{TEMPORARY_SUFFIX}"):
            path.unlink(missing_ok=True)
        write_json(self.marker_path, metadata.to_json() | {"files": self._get_file_sizes()})

    def mark_incomplete(self) -> None:
        """Delete the marker, if it exists."""
        self.marker_path.unlink(missing_ok=True)

    def has_marker(self) -> bool:
        """Return whether the directory was completed. Its files may have been damaged since."""
        return bool(read_json_or_empty(self.marker_path))

    def is_complete(self) -> bool:
        """Return whether the marker exists and every file has the size that the marker records."""
        marker = read_json_or_empty(self.marker_path)
        return bool(marker) and marker.get("files", {}).items() <= self._get_file_sizes().items()

    def read_metadata[RecordType: Record](self, record_type: type[RecordType]) -> RecordType:
        """Read the metadata of a directory that has a marker."""
        marker = read_json_or_empty(self.marker_path)
        marker.pop("files", None)
        return parse_record(record_type, marker, self.marker_path)

    def _get_file_sizes(self) -> dict[str, int]:
        return {
            name: path.stat().st_size
            for name, path in sorted(list_files(self.path).items())
            if "/." not in f"/{name}" and name != DIRECTORY_MARKER_NAME  # hidden files are Ray's or a file browser's
        }


def find_incomplete_indices(artifacts: Sequence[Artifact]) -> list[int]:
    """Return the indices of the artifacts that are missing or damaged."""
    complete_flags = map_in_threads(Artifact.is_complete, artifacts)
    return [index for index, is_complete in enumerate(complete_flags) if not is_complete]

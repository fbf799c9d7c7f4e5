import json

import pytest

from objdisc.storage.artifacts import ArtifactDirectory, ShardedMetadata, ShardMetadata, find_incomplete_indices
from objdisc.storage.files import list_files, write_bytes


def write_shards(path, row_counts):
    directory = ArtifactDirectory(path)
    for index, row_count in enumerate(row_counts):
        directory.get_shard(index).write(b"content", ShardMetadata(row_count=row_count))
    directory.mark_complete(ShardedMetadata(shard_count=len(row_counts)))
    return directory


@pytest.mark.parametrize("file_name", ["000001.parquet", "000001.json"])
@pytest.mark.parametrize("is_missing", [False, True])
def test_corrupt_shard_makes_directory_incomplete(storage_directory, file_name, is_missing):
    directory = write_shards(storage_directory, [1, 1, 1])
    assert directory.is_complete()
    assert directory.read_metadata(ShardedMetadata).to_json() == {"shards": 3}

    if is_missing:
        (storage_directory / file_name).unlink(missing_ok=False)
    else:
        write_bytes(storage_directory / file_name, b"{")

    assert not directory.is_complete()
    assert directory.has_marker()
    assert find_incomplete_indices([directory.get_shard(index) for index in range(3)]) == [1]


def test_marker_keys_are_stable(tmp_path):
    write_shards(tmp_path, [5])

    shard_marker = (tmp_path / "000000.json").read_bytes()
    assert json.loads(shard_marker) == {"rows": 5, "bytes": 7}
    assert json.loads((tmp_path / "done.json").read_text()) == {
        "shards": 1,
        "files": {"000000.json": len(shard_marker), "000000.parquet": 7},
    }


def test_shard_listing_omits_empty_shards(tmp_path):
    paths = write_shards(tmp_path, [2, 0, 1]).list_shard_paths()

    assert [path.name for path in paths] == ["000000.parquet", "000002.parquet"]


def test_completion_removes_temporary_files_and_ignores_hidden_files(storage_directory):
    write_bytes(storage_directory / ".0123.draft", b"partial")
    write_bytes(storage_directory / ".DS_Store", b"")

    directory = write_shards(storage_directory, [1])
    (storage_directory / ".DS_Store").unlink(missing_ok=False)

    assert directory.is_complete()
    assert list_files(storage_directory).keys() == {"000000.parquet", "000000.json", "done.json"}


def test_mark_incomplete_keeps_shards(tmp_path):
    directory = write_shards(tmp_path, [1])

    directory.mark_incomplete()

    assert not directory.is_complete()
    assert directory.get_shard(0).is_complete()

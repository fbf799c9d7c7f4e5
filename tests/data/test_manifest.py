import os

import pytest

from objdisc.data.images import ImageRecord
from objdisc.data.manifest import read_manifest, write_manifest

IMAGES = [
    ImageRecord("9", "/data/9.jpg", 1000, 10**18 + 1),
    ImageRecord("two\nlines", os.fsdecode(b"/data/caf\xe9.jpg"), 7, 0),
]


def test_manifest_round_trips(storage_directory):
    write_manifest(storage_directory, IMAGES)

    assert read_manifest(storage_directory) == IMAGES


def test_manifest_line_format_is_stable(tmp_path):
    write_manifest(tmp_path, IMAGES[:1])

    assert (tmp_path / "images.jsonl").read_text() == '["9", "/data/9.jpg", 1000, 1000000000000000001]'


def test_complete_manifest_is_not_overwritten(tmp_path):
    write_manifest(tmp_path, IMAGES)
    write_manifest(tmp_path, IMAGES[:1])

    assert read_manifest(tmp_path) == IMAGES


@pytest.mark.parametrize(
    "corrupt", [lambda path: path.unlink(), lambda path: path.write_text("[")], ids=["missing", "truncated"]
)
def test_corrupt_manifest_reads_as_empty_until_rewritten(tmp_path, corrupt):
    write_manifest(tmp_path, IMAGES)
    corrupt(tmp_path / "images.jsonl")
    assert read_manifest(tmp_path) == []

    write_manifest(tmp_path, IMAGES)
    assert read_manifest(tmp_path) == IMAGES

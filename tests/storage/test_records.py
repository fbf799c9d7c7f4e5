import json
from typing import Annotated

import pytest
from pydantic import Field

from objdisc.errors import InputError
from objdisc.storage.records import (
    OpenRecord,
    Record,
    read_json_or_empty,
    read_versioned_record,
    write_versioned_record,
)


class ExampleRecord(Record):
    row_count: Annotated[int, Field(alias="rows")]
    names: dict[int, str] = Field(default_factory=dict)


class ExampleOpenRecord(OpenRecord):
    row_count: Annotated[int, Field(alias="rows")]
    seconds: float = 0.0


def test_record_is_stored_by_alias_with_defaults():
    assert ExampleRecord(row_count=3).to_json() == {"rows": 3, "names": {}}


def test_open_record_preserves_exactly_its_keys():
    content = {"rows": 3, "from_another_release": [1, 2]}

    assert ExampleOpenRecord.model_validate(content).to_json() == content


def test_versioned_record_round_trips(storage_directory):
    path = storage_directory / "record.json"
    record = ExampleRecord(row_count=3, names={7: "café"})

    write_versioned_record(path, record, file_format=2)

    assert list(json.loads(path.read_bytes()).items()) == [("format", 2), ("rows", 3), ("names", {"7": "café"})]
    assert read_versioned_record(path, ExampleRecord, max_format=2) == record


def test_rewritten_open_record_gets_new_format(tmp_path):
    path = tmp_path / "record.json"
    path.write_text('{"format": 1, "rows": 3}')

    write_versioned_record(path, read_versioned_record(path, ExampleOpenRecord, max_format=2), file_format=2)

    assert json.loads(path.read_text()) == {"format": 2, "rows": 3}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not written by objdisc"),
        ("[1]", "not written by objdisc"),
        ('{"rows": 3}', "not written by objdisc"),
        ('{"format": 3, "rows": 3}', "has format 3 and this release reads up to 2"),
        ('{"format": 1, "rows": "many"}', "is damaged: rows"),
    ],
)
def test_invalid_versioned_record_is_rejected(tmp_path, text, message):
    (tmp_path / "record.json").write_text(text)

    with pytest.raises(InputError, match=message):
        read_versioned_record(tmp_path / "record.json", ExampleRecord, max_format=2)


def test_missing_json_reads_as_empty(storage_directory):
    assert read_json_or_empty(storage_directory / "record.json") == {}


@pytest.mark.parametrize("content", [b"", b'{"rows": 3', b"\xff\xfe\xfd"])
def test_corrupt_json_reads_as_empty(tmp_path, content):
    (tmp_path / "record.json").write_bytes(content)

    assert read_json_or_empty(tmp_path / "record.json") == {}

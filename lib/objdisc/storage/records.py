"""Typed JSON files."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from objdisc.errors import InputError, format_validation_error
from objdisc.storage.files import write_bytes
from objdisc.storage.parsing import parse_json
from objdisc.storage.paths import StoragePath


class Record(BaseModel):
    """The schema of a stored JSON object. A field's alias, or else its name, is the stored key."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    def to_json(self) -> dict[str, Any]:
        """Return the object as it is stored."""
        return self.model_dump(mode="json")


class OpenRecord(Record):
    """A record that writes back exactly the keys that it was read with, including those of other releases."""

    model_config = ConfigDict(extra="allow")

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


def write_json(path: StoragePath, content: Mapping[str, Any]) -> None:
    """Write a JSON object atomically."""
    write_bytes(path, f"{json.dumps(content, indent=2)}\n".encode())


def read_json_or_empty(path: StoragePath) -> dict[str, Any]:
    """Read a JSON object. A missing or truncated file gives an empty one."""
    try:
        return dict(parse_json(path.read_bytes()))
    except FileNotFoundError, ValueError, TypeError:
        return {}


def parse_record[RecordType: Record](
    record_type: type[RecordType], content: Mapping[str, Any], path: StoragePath
) -> RecordType:
    """Validate `content`, which was read from `path`, or raise `InputError`."""
    try:
        return record_type.model_validate(content)
    except ValidationError as error:
        raise InputError(f"{path} is damaged: {format_validation_error(error)}") from error


def read_versioned_json(path: StoragePath, max_format: int) -> dict[str, Any]:
    """Read a JSON object whose `format` key is between 1 and `max_format`, or raise `InputError`."""
    try:
        content: dict[str, Any] = parse_json(path.read_bytes())
        file_format = content["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged or was not written by objdisc") from error
    if file_format not in range(1, max_format + 1):
        raise InputError(
            f"{path} has format {file_format!r} and this release reads up to {max_format}; upgrade objdisc"
        )
    return content


def read_versioned_record[RecordType: Record](
    path: StoragePath, record_type: type[RecordType], max_format: int
) -> RecordType:
    """Read and validate a record whose `format` key is between 1 and `max_format`."""
    return parse_record(record_type, read_versioned_json(path, max_format), path)


def write_versioned_record(path: StoragePath, record: Record, file_format: int) -> None:
    """Write `record` with a `format` key."""
    write_json(path, {"format": file_format} | record.to_json() | {"format": file_format})

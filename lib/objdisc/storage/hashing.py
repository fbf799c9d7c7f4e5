"""File digests and cache keys.

Cache keys name the directories of stored runs, so their serialization is a storage format. It accepts only literals
and `KeyRecord`s, whose names are strings in the source. Renaming a class or a field therefore cannot change a key.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from objdisc.storage.paths import READ_CHUNK_BYTES, StoragePath, retry_transient_errors

KEY_LENGTH = 16
_SCALAR_TYPES = frozenset({type(None), bool, int, float, str, bytes})


class KeyRecord:
    """Named values in a cache key. Changing `tag`, a keyword or their order changes the key."""

    def __init__(self, tag: str, /, **values: KeyValue) -> None:
        self.tag = tag
        self.values = values


class SupportsKey(Protocol):
    def to_key_record(self) -> KeyRecord:
        """Return the values that identify this object in a cache key."""


type KeyValue = bool | int | float | str | bytes | Sequence[KeyValue] | Mapping[Any, KeyValue] | SupportsKey | None


def compute_cache_key(*values: KeyValue) -> str:
    """Return a short hash of `values`. A list and a tuple with equal items hash differently."""
    return hashlib.sha256(_serialize(values).encode()).hexdigest()[:KEY_LENGTH]


@retry_transient_errors
def compute_file_digest(path: StoragePath) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(READ_CHUNK_BYTES):  # `hashlib.file_digest` reads 256 kB at a time
            digest.update(chunk)
    return digest.hexdigest()


def _serialize(value: Any) -> str:
    value_type = type(value)  # exact, because a subclass such as numpy's float64 has another repr
    if value_type in _SCALAR_TYPES:
        return repr(value)
    if value_type is list:
        return f"[{', '.join(map(_serialize, value))}]"
    if value_type is tuple:
        return f"({', '.join(map(_serialize, value))}{',' if len(value) == 1 else ''})"
    if value_type is dict:
        return f"{{{', '.join(f'{_serialize(key)}: {_serialize(item)}' for key, item in value.items())}}}"
    if not hasattr(value, "to_key_record"):
        raise TypeError(f"a cache key takes literals and objects with to_key_record(), got {value_type.__name__}")
    record = value.to_key_record()
    return f"{record.tag}({', '.join(f'{name}={_serialize(item)}' for name, item in record.values.items())})"

"""Reading, writing, copying and listing files, on a local disk or in object storage."""

import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from objdisc.errors import InputError, format_cause
from objdisc.storage.parsing import YamlLoader, parse_yaml
from objdisc.storage.paths import READ_CHUNK_BYTES, RemotePath, StoragePath, get_relative_path, retry_transient_errors

TEMPORARY_SUFFIX = ".draft"
IO_THREAD_COUNT = 16  # hides the latency of object storage
DECODE_THREAD_COUNT = 4  # for tasks that each hold a decoded image or similar in memory


def read_text(path: StoragePath) -> str:
    """Read a UTF-8 file, with or without a byte order mark."""
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_yaml(path: StoragePath, loader: YamlLoader = yaml.SafeLoader) -> Any:
    """Read a YAML or JSON file with `parse_yaml`, or raise `InputError`."""
    content = path.read_bytes()
    try:
        return parse_yaml(content, loader)
    except yaml.reader.ReaderError as error:
        raise InputError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error
    except yaml.YAMLError as error:
        cause = format_cause(error).replace(' in "<byte string>",', " at")
        hint = "; indent with spaces, not tabs" if re.search(rb"\n *\t", content) and "token" in cause else ""
        raise InputError(f"{path} is not YAML that can be read: {cause}{hint}") from error


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], max_workers: int = IO_THREAD_COUNT
) -> list[Result]:
    """Apply `function` to `items` in a thread pool, and return the results in order."""
    with ThreadPoolExecutor(max_workers) as pool:
        return list(pool.map(function, items))


def list_files(directory: StoragePath) -> dict[str, StoragePath]:
    """Return the files at any depth, by relative path. A missing directory has none."""
    return {str(get_relative_path(path, directory)): path for path in directory.rglob("*") if path.is_file()}


@contextmanager
def atomic_write(path: StoragePath) -> Iterator[Path]:
    """Yield a temporary local path, whose file replaces `path` if the block raises no exception."""
    if isinstance(path, RemotePath):
        with tempfile.TemporaryDirectory(prefix="objdisc-") as temporary_directory:
            yield Path(temporary_directory, path.name)
            path.upload(Path(temporary_directory, path.name))
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: StoragePath, content: bytes) -> None:
    """Write a file atomically, creating its parent directories."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)


@retry_transient_errors
def copy_path(source: StoragePath, target: StoragePath) -> None:
    """Copy a file, or all files of a directory. Each file is written atomically."""
    if source.is_dir():
        for relative_path, file in list_files(source).items():
            copy_path(file, target / relative_path)
        return
    with atomic_write(target) as temporary_path, source.open("rb") as reader, temporary_path.open("wb") as writer:
        shutil.copyfileobj(reader, writer, READ_CHUNK_BYTES)


@contextmanager
def as_local_path(path: StoragePath) -> Iterator[Path]:
    """Yield `path` if it is local, and otherwise a temporary local copy."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="objdisc-") as temporary_directory:
        copy_path(path, Path(temporary_directory, path.name))
        yield Path(temporary_directory, path.name)


def remove_directory(directory: StoragePath) -> None:
    """Delete a directory and its contents, if it exists."""
    for path in list_files(directory).values():
        path.unlink(missing_ok=True)
    if isinstance(directory, Path) and directory.exists():
        shutil.rmtree(directory)

"""Output files at paths that a user chose, where there may be an input, a link, a pipe or an earlier output."""

import os
import shutil
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from objdisc.errors import InputError
from objdisc.storage.files import atomic_write
from objdisc.storage.paths import StoragePath

MAX_LINK_DEPTH = 40  # Linux's limit


def validate_output_file(
    path: StoragePath, is_replaceable: Callable[[StoragePath], bool], input_paths: Iterable[StoragePath]
) -> None:
    """Raise `InputError` unless `open_output_file` can write `path` without destroying an input or an unrelated file.

    Args:
        is_replaceable: receives the path of an existing regular file that is not empty, and returns whether its
            content is the caller's own kind of output. A `ValueError`, as from parsing, counts as false.
        input_paths: the files that the caller reads. They are iterated only if `path` exists.
    """
    if path.is_dir():
        raise InputError(f"{path} is a directory; specify the path of a file")
    require_writable(path)
    if not path.exists():
        return
    if get_file_identity(path) in map(get_file_identity, input_paths):
        raise InputError(f"{path} is an input of this command; specify another output path")
    if is_stream(path) or not path.stat().st_size:
        return
    try:
        is_own_output = is_replaceable(path)
    except ValueError, RecursionError:
        is_own_output = False
    if not is_own_output:
        raise InputError(
            f"{path} exists and is not an earlier output of this command; delete it or specify another path"
        )


@contextmanager
def open_output_file(path: StoragePath) -> Iterator[BinaryIO]:
    """Open `path` for binary writing, through any symbolic links.

    A regular file is replaced atomically if the block raises no exception, and keeps its permissions. A pipe, a device
    or an open descriptor such as /dev/stdout is written directly.
    """
    if isinstance(path, Path) and (is_stream(path) or (path.exists() and not is_renamable(path.resolve()))):
        descriptor = _find_descriptor(path)
        # Reopening a descriptor's path would truncate a file that the shell appends to, and fails for a socket.
        with path.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb") as file:
            yield file
        return
    with atomic_write(path.resolve()) as temporary_path, temporary_path.open("wb") as file:
        if isinstance(path, Path) and path.exists():
            shutil.copymode(path, temporary_path)
        yield file


def get_file_identity(path: StoragePath) -> Hashable:
    """Return a value that is equal for two paths of the same file, also through links or before the file exists."""
    if not isinstance(path, Path):
        return path.bucket_uri, path.key
    if not path.exists():
        return path.resolve()
    status = path.stat()
    return status.st_dev, status.st_ino


def require_writable(path: StoragePath) -> None:
    """Raise `InputError` if a local `path` can be neither written nor created."""
    if not isinstance(path, Path):
        return
    existing_path = path
    if not path.exists():
        target_path = path.resolve()
        existing_path = next(parent for parent in (target_path, *target_path.parents) if os.path.lexists(parent))
        if not existing_path.is_dir():
            raise InputError(f"cannot create {path}: {existing_path} is not a directory; specify another path")
    if _find_descriptor(path) is None and not os.access(existing_path, os.W_OK):
        raise InputError(f"cannot write {path}: {existing_path} is read-only; specify another path")


def is_renamable(path: Path) -> bool:
    """Return whether a rename can replace the existing `path`, which fails for a mount or in a read-only directory."""
    return not path.is_mount() and os.access(path.parent, os.W_OK)


def is_stream(path: StoragePath) -> bool:
    """Return whether `path` is a pipe, a device or an open descriptor, which a write does not replace."""
    if not isinstance(path, Path) or not path.exists():
        return False
    return not (path.is_file() or path.is_dir()) or _find_descriptor(path) is not None


def _find_descriptor(path: Path) -> int | None:
    """Return the file descriptor that `path` links to, such as 1 for /dev/stdout."""
    for _ in range(MAX_LINK_DEPTH):
        if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None

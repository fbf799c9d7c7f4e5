"""Output directories that appear complete or not at all.

The files are written to a hidden staging directory, which one rename then publishes. Where that is impossible, as in
object storage or at a mount point, the files are moved in, and a journal lets the next writer roll them back.
"""

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from objdisc.errors import InputError
from objdisc.storage.files import TEMPORARY_SUFFIX, list_files, map_in_threads, remove_directory
from objdisc.storage.hashing import compute_cache_key
from objdisc.storage.locking import LOCK_NAME, lock_directory
from objdisc.storage.outputs import is_renamable, require_writable
from objdisc.storage.paths import StoragePath, get_relative_path, retry_transient_errors, to_arrow_path
from objdisc.storage.records import read_json_or_empty, write_json

STAGING_PREFIX = ".objdisc-"
JOURNAL_NAME = ".objdisc-incomplete"


def validate_output_directory(directory: StoragePath) -> None:
    """Raise `InputError` unless `directory` can be created, or has no files but those of an interrupted writer."""
    if (directory.exists() and not directory.is_dir()) or _has_other_files(directory):
        raise InputError(f"{directory} is in use; specify a new or empty directory")
    require_writable(directory)


@contextmanager
def create_output_directory(directory: StoragePath) -> Iterator[StoragePath]:
    """Yield a staging directory, whose files become those of `directory` if the block raises no exception.

    Raises:
        InputError: if `validate_output_directory` refuses `directory`, or another process is writing it.
    """
    validate_output_directory(directory)
    target = directory.resolve()
    is_renamed = isinstance(target, Path) and _can_rename_onto(target)
    staging_directory = (target.parent if is_renamed else target) / _get_staging_name(target)
    content_directory = staging_directory / "content"
    with _lock_staging_directory(staging_directory, directory) as check_lock:
        _roll_back_journal(target)
        _remove_tree(content_directory)
        try:
            validate_output_directory(directory)  # another process may have finished before the lock was taken
            yield content_directory
            check_lock()
            validate_output_directory(directory)
            if not (is_renamed and _try_rename(content_directory, target)):
                _move_with_journal(content_directory, target)
        finally:
            check_lock()  # after a takeover, the staged files are the new holder's
            _remove_tree(content_directory)


def _get_staging_name(directory: StoragePath) -> str:
    return f"{STAGING_PREFIX}{compute_cache_key(directory.name)}{TEMPORARY_SUFFIX}"


def _read_journal(directory: StoragePath) -> set[str]:
    return set(read_json_or_empty(directory / JOURNAL_NAME).get("files", ()))


def _has_other_files(directory: StoragePath) -> bool:
    if not directory.is_dir():
        return False
    own_names = {JOURNAL_NAME, *_read_journal(directory)}
    staging_name = _get_staging_name(directory.resolve())
    for path in directory.rglob("*"):
        relative_path = get_relative_path(path, directory)
        # A link to a directory counts as a file, because a write would follow it.
        is_directory = isinstance(path, Path) and path.is_dir(follow_symlinks=False)
        if not is_directory and relative_path.parts[0] != staging_name and str(relative_path) not in own_names:
            return True
    return False


def _can_rename_onto(target: Path) -> bool:
    if not target.exists():
        return True
    # A rename would leave the user's shell in a deleted directory, or change the directory's owner.
    is_held = target.samefile(os.curdir) or target.stat().st_uid != os.geteuid()
    return is_renamable(target) and not is_held and not any(target.iterdir())


@contextmanager
def _lock_staging_directory(staging_directory: StoragePath, directory: StoragePath) -> Iterator[Callable[[], None]]:
    with ExitStack() as stack:
        try:
            check_lock = stack.enter_context(lock_directory(staging_directory))
        except InputError as error:
            raise InputError(f"another process is writing {directory}; wait for it, or choose another --out") from error
        try:
            yield check_lock
        finally:
            if isinstance(staging_directory, Path):
                (staging_directory / LOCK_NAME).unlink(missing_ok=True)
                with suppress(OSError):  # the next writer may already be using it
                    staging_directory.rmdir()


def _try_rename(content_directory: StoragePath, target: StoragePath) -> bool:
    """Rename a local directory onto a missing or empty `target`, whose permissions it takes."""
    if not (isinstance(content_directory, Path) and isinstance(target, Path)):
        return False
    if target.exists():
        with suppress(PermissionError):
            os.chown(content_directory, -1, target.stat().st_gid)
        shutil.copymode(target, content_directory)
    try:
        content_directory.rename(target)
    except OSError as error:
        if error.errno in (errno.EBUSY, errno.EXDEV):  # a bind mount, which `is_renamable` cannot always detect
            return False
        raise
    return True


def _move_with_journal(content_directory: StoragePath, target: StoragePath) -> None:
    """Move hidden files first, then the subdirectories, and last the top-level files, which readers open first."""
    file_names = sorted(list_files(content_directory))
    groups: dict[tuple[bool, bool, str], list[str]] = {}
    for name in file_names:
        top_name = PurePosixPath(name).parts[0]
        groups.setdefault((not name.startswith("."), name == top_name, top_name), []).append(name)
    write_json(content_directory / JOURNAL_NAME, {"files": file_names})
    try:
        _move_file(content_directory / JOURNAL_NAME, target / JOURNAL_NAME)
        for _, names in sorted(groups.items()):
            map_in_threads(lambda name: _move_file(content_directory / name, target / name), names)
        (target / JOURNAL_NAME).unlink(missing_ok=True)
    finally:
        _roll_back_journal(target)


@retry_transient_errors
def _move_file(source: StoragePath, target: StoragePath) -> None:
    """Move a file. In object storage this is a server-side copy, and the source remains."""
    if isinstance(source, Path) and isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
        source.move(target)
        return
    filesystem, source_key = to_arrow_path(source)
    filesystem.copy_file(source_key, to_arrow_path(target)[1])


def _roll_back_journal(target: StoragePath) -> None:
    """Delete the files that an interrupted `_move_with_journal` published, if there are any."""
    if not (target / JOURNAL_NAME).is_file():
        return
    journal_names = _read_journal(target)
    published_paths = [path for name, path in list_files(target).items() if name in journal_names]
    map_in_threads(lambda path: path.unlink(missing_ok=True), published_paths)
    if isinstance(target, Path):
        subdirectories = {parent for name in journal_names for parent in Path(name).parents[:-1]}
        for subdirectory in sorted(subdirectories, reverse=True):
            with suppress(OSError):  # it is missing, or has a user's file
                (target / subdirectory).rmdir()
    (target / JOURNAL_NAME).unlink(missing_ok=True)


@retry_transient_errors
def _remove_tree(directory: StoragePath) -> None:
    if isinstance(directory, Path):
        remove_directory(directory)
    elif directory.is_dir():
        filesystem, prefix = to_arrow_path(directory)
        filesystem.delete_dir(prefix)  # in batches, where `remove_directory` makes requests for each file

"""Finding the visible files of a directory tree, through symbolic links."""

import heapq
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from objdisc.data.images import escape_path
from objdisc.data.problems import InputProblem
from objdisc.storage.paths import RemotePath, StoragePath

GENERATED_MARKER_NAME = ".made-by-objdisc"


class FileEntry(NamedTuple):
    """A file of a directory tree. Entries sort by path."""

    relative_parts: tuple[str, ...]
    path: StoragePath  # below the root as it was specified
    is_in_linked_directory: bool = False


@dataclass(frozen=True)
class DirectoryTree:
    """The files of a directory tree, and the paths that could not be traversed."""

    files: list[FileEntry] = field(default_factory=list)
    problems: list[InputProblem] = field(default_factory=list)

    def add_problem(self, path: StoragePath, reason: str) -> None:
        """Record that `path` is not read."""
        self.problems.append(InputProblem(escape_path(str(path)), reason))


def scan_directory(root: StoragePath) -> DirectoryTree:
    """Find the files at any depth of `root`, sorted by path. A directory is visited once, however many links reach it.

    Omits hidden files, such as macOS's `._name.jpg`, and subdirectories that contain `GENERATED_MARKER_NAME`.
    A missing directory has no files.
    """
    tree = _scan_remote_directory(root) if isinstance(root, RemotePath) else _scan_local_directory(root)
    tree.files.sort()
    return tree


def _scan_remote_directory(root: RemotePath) -> DirectoryTree:
    entries = [FileEntry(path.parts[len(root.parts) :], path) for path in root.rglob("*")]
    generated_directories = {parts[:-1] for parts, *_ in entries if parts[-1] == GENERATED_MARKER_NAME}

    def is_visible(parts: tuple[str, ...]) -> bool:
        is_generated = any(parts[:depth] in generated_directories for depth in range(1, len(parts)))
        return not is_generated and not any(part.startswith(".") for part in parts)

    return DirectoryTree([entry for entry in entries if is_visible(entry.relative_parts)])


def _scan_local_directory(root: Path) -> DirectoryTree:
    tree = DirectoryTree()
    visited_directories: set[Path] = set()
    # A min-heap by link count, so that a directory is listed under the path with the fewest links.
    pending: list[tuple[int, tuple[str, ...], Path]] = [(0, (), root)] if root.is_dir() else []
    while pending:
        link_count, directory_parts, directory = heapq.heappop(pending)
        resolved_directory = directory.resolve()
        if resolved_directory in visited_directories:
            continue
        skip_reason = _find_link_skip_reason(directory, root) if link_count and directory.is_symlink() else None
        if skip_reason:
            tree.add_problem(directory, skip_reason)
            continue
        visited_directories.add(resolved_directory)
        try:
            entries = list(os.scandir(directory))
        except OSError as error:
            tree.add_problem(directory, f"the directory cannot be read: {error.strerror}")
            continue
        if directory_parts and any(entry.name == GENERATED_MARKER_NAME for entry in entries):
            continue
        for entry in entries:
            if entry.name.startswith("."):
                continue
            parts = (*directory_parts, entry.name)
            path = directory / entry.name
            if entry.is_symlink() and not path.exists():
                tree.add_problem(path, "the link is broken: its target is missing or inaccessible")
            elif entry.is_dir():
                heapq.heappush(pending, (link_count + entry.is_symlink(), parts, path))
            elif entry.is_file():
                tree.files.append(FileEntry(parts, path, link_count > 0))
    return tree


def _find_link_skip_reason(link: Path, root: Path) -> str | None:
    target = link.resolve()
    resolved_root = root.resolve()
    if resolved_root.is_relative_to(target) or link.parent.resolve().is_relative_to(target):
        return "the link is not followed, because its target contains it"
    for directory in (target, *target.parents):
        if not resolved_root.is_relative_to(directory) and (directory / GENERATED_MARKER_NAME).exists():
            return "the link is not followed, because objdisc generated its target"
    return None

"""Resolving the directories and list files that a YOLO data set declares."""

from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from objdisc.data.annotations import LabelError
from objdisc.data.formats.matching import find_splits, join_path, select_images
from objdisc.data.formats.reading import Reading
from objdisc.data.formats.yolo_config import DatasetConfig
from objdisc.errors import InputError
from objdisc.storage.files import map_in_threads, read_text
from objdisc.storage.paths import StoragePath


def find_dataset_root(config: DatasetConfig) -> StoragePath:
    """Return the directory that `path` names or, if that is not on this machine, the names file's own."""
    directory = join_path(config.path.parent, config.dataset_path)
    return directory if directory.is_dir() else config.path.parent


def list_declared_images(reading: Reading, config: DatasetConfig, is_directory: bool) -> dict[StoragePath, None]:
    """Return the images of `train` and `val`, as an ordered set.

    Args:
        is_directory: whether the user gave the directory of `config`, which may then hold a copy of the data set.
    """
    image_paths: list[StoragePath] = []
    test_paths = [path for entry in config.splits.get("test", []) for path in _find_entry(config, entry, is_directory)]
    for key, entry in config.training_entries:
        paths = _find_entry(config, entry, is_directory)
        path = paths[0] if paths else None
        if len(paths) > 1:
            raise LabelError(
                f"{config.path}: `{key}` could mean {path} or {paths[1]}; correct `path` and `{key}` to name one"
            )
        if path is None:
            reason = f"`{key}` names {entry!r}, which does not exist"
            if key == "train" and len(config.splits[key]) == 1:
                raise InputError(f"{config.path}: {reason}; give its path relative to {find_dataset_root(config)}")
            reading.reject(config.path, reason)
        elif path.is_dir():
            # A test directory that lies inside this one is still not trained on.
            omitted = [test.parts for test in test_paths if len(test.parts) > len(path.parts)]
            image_paths += [
                image_path
                for image_path in select_images(reading.list_files(path))
                if not any(image_path.parts[: len(parts)] == parts for parts in omitted)
            ]
        else:
            image_paths += select_images([path]) or _read_image_list(reading, path, config)
    return dict.fromkeys(image_paths)


def _find_entry(config: DatasetConfig, entry: str, is_directory: bool) -> list[StoragePath]:
    """Return the distinct existing paths that `entry` can mean."""
    root = find_dataset_root(config)
    # Roboflow writes ../train/images for a directory that is beside data.yaml.
    candidates = [join_path(root, entry), join_path(root, entry.removeprefix("../"))]
    if is_directory:
        candidates.append(join_path(config.path.parent, entry))
    paths = list({path.resolve(): path for path in reversed(candidates) if path.exists()}.values())
    relocated_paths = _iterate_relocations(entry, (root, config.path.parent))
    return paths or [path for path in relocated_paths if path.exists()][:1]


def _read_image_list(reading: Reading, list_path: StoragePath, config: DatasetConfig) -> list[StoragePath]:
    reading.known_paths.add(list_path)
    directories = list(dict.fromkeys((list_path.parent, find_dataset_root(config), config.path.parent)))
    lines = [line.strip().replace("\\", "/") for line in read_text(list_path).splitlines() if line.strip()]

    def find_image(line: str) -> StoragePath | None:
        return next((path for path in _iterate_relocations(line, directories) if path.is_file()), None)

    paths = map_in_threads(find_image, lines)
    for line, path in zip(lines, paths, strict=True):
        if path is None:
            reading.reject(list_path, f"it lists {line!r}, which does not exist")
    return [path for path in paths if path]


def _iterate_relocations(entry: str, directories: Sequence[StoragePath]) -> Iterator[StoragePath]:
    """Yield `entry` under each directory, and then its shorter ends, as it may be from another machine or directory.

    An end keeps the last split name, since `images` is not `val/images`.
    """
    parts = PurePosixPath(entry).parts
    split_indices = [index for index, part in enumerate(parts) if find_splits([part])]
    for start in range(split_indices[-1] + 1 if split_indices else len(parts)):
        for directory in directories:
            yield join_path(directory, PurePosixPath(*parts[start:]))

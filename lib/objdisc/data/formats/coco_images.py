"""Finding the image files that a COCO file names."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from objdisc.data.formats.matching import join_path, normalize_name, select_images
from objdisc.data.formats.reading import Reading
from objdisc.storage.files import map_in_threads
from objdisc.storage.paths import StoragePath


def find_coco_root(directory: StoragePath) -> StoragePath:
    """Return the directory that holds the images of the COCO files in `directory`."""
    return directory.parent if directory.name.lower() == "annotations" else directory


def find_image_paths(
    names: Sequence[PurePosixPath], coco_path: StoragePath, reading: Reading
) -> list[StoragePath | str]:
    """Return the image file for each `file_name` in `names`, or else the reason why it has none.

    A name is relative to the root, to `images/`, or to the directory of the subset in `instances_SUBSET.json`.
    A name that is not there may be from another machine, and is matched by its end.
    """
    root = find_coco_root(coco_path.parent)
    subset = coco_path.stem.removeprefix("instances_")
    subdirectories = (f"images/{subset}", subset, f"{subset}/images", f"{subset}/data", "images")
    best_directory = root
    found_paths: dict[PurePosixPath, StoragePath] = {}
    for directory in (root, *(root / name for name in subdirectories)):
        if len(found_paths) < len(names) and directory.is_dir():
            paths = [join_path(directory, name) for name in names]
            is_present = map_in_threads(lambda path: path.is_file(), paths)
            if sum(is_present) > len(found_paths):
                best_directory = directory
                found_paths = dict(itertools.compress(zip(names, paths, strict=True), is_present))
    missing_names = [name for name in names if name not in found_paths]
    # Subsets repeat file names, so an image that is missing from its subset is not looked for in another.
    search_directory = root if best_directory == root / "images" else best_directory
    search_results = _search_images(missing_names, search_directory, set(found_paths.values()), reading)
    return [found_paths.get(name) or search_results[name] for name in names]


def _search_images(
    names: Sequence[PurePosixPath], directory: StoragePath, used_paths: set[StoragePath], reading: Reading
) -> dict[PurePosixPath, StoragePath | str]:
    """Match each name to the image under `directory` whose path has the longest end in common with it."""
    if not names:
        return {}
    paths_by_end = defaultdict(list)
    directory_names: set[str] = set()
    for path in select_images(reading.list_files(directory)):
        parts = _normalize_parts(path.parts[len(directory.parts) :])
        directory_names.update(parts[:-1])
        for start in range(len(parts)):
            paths_by_end[parts[start:]].append(path)

    directory_names.discard("images")

    results: dict[PurePosixPath, StoragePath | str] = {}
    names_by_path = defaultdict(list)
    for name in names:
        parts = _normalize_parts(name.parts)
        start = next((start for start in range(len(parts)) if parts[start:] in paths_by_end), len(parts))
        paths = paths_by_end.get(parts[start:], [])
        results[name] = f"the image {str(name)!r} is missing from {directory}"
        if len(paths) > 1:
            first, second = map(reading.format_path, paths[:2])
            results[name] = f"the image {str(name)!r} could be {first} or {second}; put its directory in file_name"
        # If the name's own directory is here, an image in another one is a different image.
        elif paths and paths[0] not in used_paths and not (start and parts[start - 1] in directory_names):
            names_by_path[paths[0]].append((start - len(parts), name))
    for path, ranked_names in names_by_path.items():
        (best_rank, best_name), *others = sorted(ranked_names)
        if not others or others[0][0] != best_rank:
            results[best_name] = path
    return results


def _normalize_parts(parts: Sequence[str]) -> tuple[str, ...]:
    return tuple(map(normalize_name, parts))

"""Matching label files to images, in time linear in their number."""

import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from objdisc.data.formats.reading import Reading
from objdisc.data.sources import IMAGE_SUFFIXES
from objdisc.storage.paths import StoragePath

IMAGE_DIRECTORY_NAMES = ("images", "jpegimages")
_SPLITS_BY_NAME = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
# Beside a file of another type with the same stem, these are the original or a preview, which tools do not label.
_SECONDARY_SUFFIXES = (".avif", ".gif", ".heic", ".heif", ".hif", ".jfif")
_MAX_TIED_IMAGES = 4  # bounds the work for a label file that is equally close to many images
_SIMILAR, _BESIDE, _PARALLEL = range(3)  # how a label file's directory relates to its image's

type SearchPolicy = Literal["never", "fallback", "always"]
type _Parts = tuple[str, ...]
type _AffixIndex = dict[tuple[_Parts, _Parts], dict[frozenset[str], list[StoragePath]]]


class _Match(NamedTuple):
    """The images that suit a label file best. A higher `rank` is better."""

    rank: tuple[int, ...]  # `_PARALLEL`, `_BESIDE` or `_SIMILAR`, and then the number of shared directories
    image_paths: Sequence[StoragePath]


def select_images(paths: Iterable[StoragePath]) -> list[StoragePath]:
    """Return the paths that have an image suffix."""
    return [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]


def normalize_name(name: str) -> str:
    """Return a file name as Windows and macOS compare it, without letter case or Unicode composition."""
    return unicodedata.normalize("NFC", name).casefold()


def join_path(directory: StoragePath, path: PurePosixPath | str) -> StoragePath:
    """Join `path` to the absolute `directory`, and remove `..` without following links, as an object store needs."""
    return directory / posixpath.normpath(PurePosixPath(*directory.parts, path))


def find_splits(parts: Iterable[str]) -> frozenset[str]:
    """Return which of train, val and test are among the directory names `parts`."""
    return frozenset(_SPLITS_BY_NAME[part.lower()] for part in parts if part.lower() in _SPLITS_BY_NAME)


def replace_directory_name(parts: _Parts, old_names: Collection[str], new_name: str) -> _Parts | None:
    """Replace the last of `parts` that is one of the lowercase `old_names`. Returns None if there is none."""
    for index in reversed(range(len(parts))):
        if parts[index].lower() in old_names:
            return (*parts[:index], new_name, *parts[index + 1 :])
    return None


class _ImageIndex:
    """Finds the images for a label file's directory and stem without comparing it to each image of that stem."""

    def __init__(self, image_paths: Iterable[StoragePath], label_directory_name: str) -> None:
        self._label_directory_name = label_directory_name
        self._paths_by_stem: dict[str, list[StoragePath]] = defaultdict(list)
        self._paths_by_location: dict[tuple[_Parts | None, str], list[StoragePath]] = defaultdict(list)
        self._similarity_indices: dict[str, _AffixIndex] = {}
        for path in image_paths:
            stem = normalize_name(path.stem)
            self._paths_by_stem[stem].append(path)
            self._paths_by_location[path.parts[:-1], stem].append(path)
            parallel_parts = replace_directory_name(path.parts[:-1], IMAGE_DIRECTORY_NAMES, "")
            if parallel_parts:
                self._paths_by_location[parallel_parts, stem].append(path)

    def find_conventional(self, directory: _Parts, stem: str) -> _Match | None:
        """Look in the image directory that is parallel to `directory`, and then in `directory` itself."""
        parallel_parts = replace_directory_name(directory, (self._label_directory_name,), "")
        for tier, parts in ((_PARALLEL, parallel_parts), (_BESIDE, directory)):
            paths = self._paths_by_location.get((parts, normalize_name(stem)))
            if paths:
                return _Match((tier,), paths)
        return None

    def find_similar(self, directory: _Parts, stem: str, root_depth: int) -> _Match | None:
        """Look for the most shared leading and trailing directories, and then the shortest path, in the same split."""
        stem = normalize_name(stem)
        if stem not in self._paths_by_stem:
            return None
        if stem not in self._similarity_indices:
            self._similarity_indices[stem] = _index_by_affixes(self._paths_by_stem[stem], root_depth)
        label_splits = find_splits(directory[root_depth:])
        candidates: list[tuple[int, int, StoragePath]] = []
        for prefix, suffix in _list_affixes(directory[root_depth:]):
            for splits, paths in self._similarity_indices[stem].get((prefix, suffix), {}).items():
                if splits <= label_splits or label_splits <= splits:
                    candidates += [(len(prefix) + len(suffix), -len(path.parts), path) for path in paths]
        if not candidates:
            return None
        best = max(candidate[:2] for candidate in candidates)
        best_paths = dict.fromkeys(candidate[2] for candidate in candidates if candidate[:2] == best)
        return _Match((_SIMILAR, best[0]), list(best_paths))


def match_labels(
    reading: Reading,
    image_names: Mapping[StoragePath, str],
    image_paths: Sequence[StoragePath],
    label_directory_name: str,
    *,
    search: SearchPolicy,
) -> dict[StoragePath, StoragePath]:
    """Return the image of each label file that has one, and report the other label files to `reading`.

    Args:
        image_names: by label file, the image's file name as the label file states it, or "".
        label_directory_name: the lowercase name of the directory that is parallel to `images`.
        search: when to use a label file that is neither parallel to its image nor beside it. "fallback" means only
            if no other label file has an image.
    """
    index = _ImageIndex(image_paths, label_directory_name)
    matches = {}
    for label_path, image_name in image_names.items():
        directory = label_path.parts[:-1]
        for stem in _list_stems(label_path, image_name):
            match = index.find_conventional(directory, stem)
            if not match and search != "never":
                match = index.find_similar(directory, stem, len(reading.root.parts))
            if match:
                matches[label_path] = match._replace(image_paths=_break_tie(match.image_paths, stem, image_name))
                break

    conventional_matches = {path: match for path, match in matches.items() if match.rank[0] != _SIMILAR}
    matches = conventional_matches if conventional_matches and search == "fallback" else _omit_distant_matches(matches)
    used_directories = {label_path.parts[:-1] for label_path in matches}
    labels_by_image = defaultdict(list)
    for label_path in image_names:
        match = matches.get(label_path)
        if match and len(match.image_paths) == 1:
            is_named_alike = normalize_name(label_path.stem) == normalize_name(match.image_paths[0].stem)
            rank = (is_named_alike, match.rank, label_path.stem == match.image_paths[0].stem)
            labels_by_image[match.image_paths[0]].append((rank, label_path))
        elif match:
            first, second = map(reading.format_path, match.image_paths[:2])
            reading.reject(label_path, f"its image could be {first} or {second}; rename or remove one")
        elif label_path.parts[:-1] in used_directories or not matches:
            reading.reject(label_path, f"its image is missing: none named {label_path.stem!r} goes with its directory")
        else:
            reading.report(label_path, "it is not in a label directory of any of the data set's images")

    images_by_label = {}
    for image_path, ranked_labels in labels_by_image.items():
        (best_rank, best_path), *others = sorted(ranked_labels, key=lambda item: item[0], reverse=True)
        if not others or others[0][0] != best_rank:
            images_by_label[best_path] = image_path
            for _, label_path in others:
                reading.report(label_path, f"its image has the label file {reading.format_path(best_path)}")
            continue
        reading.known_paths.update(label_path for _, label_path in others)
        other_name = reading.format_path(others[0][1])
        reading.reject(best_path, f"{other_name} labels {reading.format_path(image_path)} too; remove one of the two")
    return {label_path: images_by_label[label_path] for label_path in image_names if label_path in images_by_label}


def _list_stems(label_path: StoragePath, image_name: str) -> list[str]:
    """Return the stems that the image may have. `a.jpg.xml` goes with `a.jpg`."""
    names = map(PurePosixPath, (label_path.stem, image_name))
    return [label_path.stem, *(name.stem for name in names if name.suffix.lower() in IMAGE_SUFFIXES)]


def _break_tie(paths: Sequence[StoragePath], stem: str, image_name: str) -> Sequence[StoragePath]:
    if len(paths) == 1:
        return paths
    ranks = [
        (path.stem == stem, path.name == image_name, path.suffix.lower() not in _SECONDARY_SUFFIXES) for path in paths
    ]
    best_rank = max(ranks)
    return [path for path, rank in zip(paths, ranks, strict=True) if rank == best_rank]


def _omit_distant_matches(matches: Mapping[StoragePath, _Match]) -> dict[StoragePath, _Match]:
    """Omit a search result if its image's directory has a closer label directory, as `labels` is beside a backup."""
    best_ranks: dict[_Parts, tuple[int, ...]] = {}
    for rank, image_paths in matches.values():
        directory = image_paths[0].parts[:-1]
        best_ranks[directory] = max(rank, best_ranks.get(directory, rank))
    return {
        label_path: match
        for label_path, match in matches.items()
        if match.rank[0] != _SIMILAR or match.rank == best_ranks[match.image_paths[0].parts[:-1]]
    }


def _index_by_affixes(paths: Iterable[StoragePath], root_depth: int) -> _AffixIndex:
    """Group `paths` by leading and trailing directories, and by split. A group keeps a few of its shortest paths."""
    index: _AffixIndex = defaultdict(dict)
    for path in sorted(paths, key=lambda path: len(path.parts)):
        directory = path.parts[root_depth:-1]
        splits = find_splits(directory)
        for affixes in _list_affixes(directory):
            group = index[affixes].setdefault(splits, [])
            if len(group) < _MAX_TIED_IMAGES:
                group.append(path)
    return index


def _list_affixes(parts: _Parts) -> list[tuple[_Parts, _Parts]]:
    bounds = range(len(parts) + 1)
    return [(parts[:prefix_end], parts[suffix_start:]) for prefix_end in bounds for suffix_start in bounds]

"""Recognizing images by their content, wherever their files are.

Stored work refers to an image by its *origin*: the path, size and modification time of the file in which its content
was first seen. A catalog maps content back to that origin, so cache keys survive a move, a copy or a `touch`.
"""

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal, Self

from objdisc.data.images import FileVersion, ImageRecord
from objdisc.storage.files import map_in_threads, write_bytes
from objdisc.storage.hashing import compute_file_digest
from objdisc.storage.paths import StoragePath, parse_path
from objdisc.storage.records import Record, read_versioned_record

CATALOG_FORMAT = 1
CATALOG_NAME = "catalog.json"
_FIXED_SIZE_SUFFIXES = (".bmp", ".tif", ".tiff")  # often uncompressed, so an edit keeps the file's size

type ImageRole = Literal["labeled", "unlabeled", "heldout"]
type _MatchKey = Callable[[FileVersion], Hashable | None]


class _CatalogRecord(Record):
    format: int = CATALOG_FORMAT
    files: list[tuple[str, int, int, str]]  # path, size, modification time and SHA-256, which is empty if unknown
    origins: dict[ImageRole, list[int]]  # indices into `files`


class ImageCatalog:
    """The origins of the images in each role, and a cache of file digests."""

    def __init__(self) -> None:
        self._origins: defaultdict[ImageRole, dict[FileVersion, None]] = defaultdict(dict)  # ordered sets
        self._digests: dict[FileVersion, str] = {}
        self._used_versions: dict[FileVersion, None] = {}
        self._is_modified = False

    @classmethod
    def read(cls, directory: StoragePath) -> Self:
        """Read the catalog in `directory`. It is empty if there is none."""
        catalog = cls()
        if (directory / CATALOG_NAME).is_file():
            record = read_versioned_record(directory / CATALOG_NAME, _CatalogRecord, CATALOG_FORMAT)
            versions = [FileVersion(*row[:3]) for row in record.files]
            catalog._digests = {version: row[3] for version, row in zip(versions, record.files, strict=True) if row[3]}
            for role, indices in record.origins.items():
                catalog._origins[role] = dict.fromkeys(versions[index] for index in indices)
        return catalog

    def write(self, directory: StoragePath) -> None:
        """Store the origins, and the digests of the files that were just used, if anything is new."""
        if not self._is_modified:
            return
        all_origins = (origin for origins in self._origins.values() for origin in origins)
        indices = {version: index for index, version in enumerate(dict.fromkeys([*all_origins, *self._used_versions]))}
        record = _CatalogRecord(
            files=[(*version, self._digests.get(version, "")) for version in indices],
            origins={role: [indices[origin] for origin in origins] for role, origins in self._origins.items()},
        )
        write_bytes(directory / CATALOG_NAME, json.dumps(record.model_dump(), separators=(",", ":")).encode())
        self._is_modified = False

    def add_origins(self, role: ImageRole, images: Iterable[ImageRecord]) -> None:
        """Record the identities of `images`, without reading their files."""
        origins = self._origins[role]
        previous_count = len(origins)
        origins.update(dict.fromkeys(image.identity for image in images))
        self._is_modified |= len(origins) > previous_count

    def identify_images(self, role: ImageRole, images: Sequence[ImageRecord]) -> list[ImageRecord]:
        """Return `images` with their origins. An image with unknown content becomes an origin itself."""
        matches = self.match_images(images, list(self._origins[role]))
        identified = [replace(image, origin=matches.get(image.version)) for image in images]
        self.add_origins(role, identified)
        return identified

    def match_images(
        self, images: Sequence[ImageRecord], origins: Sequence[FileVersion]
    ) -> dict[FileVersion, FileVersion]:
        """Pair the files of `images` one to one with the `origins` of equal content, and return the origin of each.

        Among duplicates, the most similar paths are paired first.
        """
        self.compute_digests(images)
        files = list(dict.fromkeys(image.version for image in images))
        matches: dict[FileVersion, FileVersion] = {}

        def pair_remaining(get_key: _MatchKey, candidates: Iterable[FileVersion]) -> dict[FileVersion, FileVersion]:
            taken = set(matches.values())
            remaining_origins = [origin for origin in candidates if origin not in taken]
            return _pair_by_key([file for file in files if file not in matches], remaining_origins, get_key)

        matches |= pair_remaining(lambda version: version, origins)
        for depth in (3, 2, 1, 0):
            matches |= pair_remaining(functools.partial(self._get_content_key, depth), origins)

        # Releases before 0.7.0 stored no digests, so the name and the size stand in for the content. Those can agree
        # by chance, and count only if they do for most of the remaining origins.
        taken_origins = set(matches.values())
        unhashed_origins = [origin for origin in origins if origin not in self._digests and origin not in taken_origins]
        guesses = pair_remaining(_get_name_key, unhashed_origins)
        if 2 * len(guesses) > min(len(unhashed_origins), len(files) - len(matches)):
            matches |= guesses
            self._digests |= {origin: self._digests[file] for file, origin in guesses.items() if file in self._digests}
            self._is_modified = True
        return matches

    def compute_digests(self, images: Sequence[ImageRecord]) -> set[str]:
        """Return the digests of the readable `images`. A file is read only if this version of it is unknown."""
        versions = dict.fromkeys(image.version for image in images)
        self._used_versions.update(versions)
        unknown_versions = [version for version in versions if version not in self._digests]
        if unknown_versions:
            map_in_threads(self._hash_file, unknown_versions)
        return {self._digests[version] for version in versions if version in self._digests}

    def _hash_file(self, version: FileVersion) -> None:
        with suppress(FileNotFoundError, PermissionError):  # decoding reports such a file
            self._digests[version] = compute_file_digest(parse_path(version.path))
            self._is_modified = True

    def _get_content_key(self, depth: int, version: FileVersion) -> Hashable | None:
        digest = self._digests.get(version)
        return (digest, *version.path.split("/")[::-1][:depth]) if digest else None


class ImageContentSet:
    """Images that are compared by content. Files are hashed only when their sizes are equal."""

    def __init__(self, catalog: ImageCatalog, images: Iterable[ImageRecord]) -> None:
        self._catalog = catalog
        self._images_by_size: defaultdict[int, list[ImageRecord]] = defaultdict(list)
        self._paths = set()
        self._digests_by_size: dict[int, set[str]] = {}
        for image in images:
            self._images_by_size[image.size].append(image)
            self._paths.add(image.path)

    def __contains__(self, image: ImageRecord) -> bool:
        """Return whether the set has the file of `image`, or a copy of it."""
        if image.path in self._paths:
            return True
        if image.size not in self._images_by_size:
            return False
        return not self._get_digests(image.size).isdisjoint(self._catalog.compute_digests([image]))

    def _get_digests(self, size: int) -> set[str]:
        if size not in self._digests_by_size:
            self._digests_by_size[size] = self._catalog.compute_digests(self._images_by_size[size])
        return self._digests_by_size[size]


def _pair_by_key(
    files: Sequence[FileVersion], origins: Sequence[FileVersion], get_key: _MatchKey
) -> dict[FileVersion, FileVersion]:
    """Pair files with origins that have the same key, in order. A key of None pairs with nothing."""
    origins_by_key = defaultdict(list)
    for origin in reversed(origins if files else []):
        origins_by_key[get_key(origin)].append(origin)
    origins_by_key.pop(None, None)
    return {file: candidates.pop() for file in files if (candidates := origins_by_key.get(get_key(file)))}


def _get_name_key(version: FileVersion) -> Hashable:
    name = version.path.rpartition("/")[2]
    return name, version.size, version.modified_ns if name.lower().endswith(_FIXED_SIZE_SUFFIXES) else 0

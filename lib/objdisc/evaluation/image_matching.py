"""Matching the `image_id`s of a submission to the images of a COCO file."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from objdisc.data.formats.coco import CocoImage
from objdisc.data.image_ids import assign_image_ids
from objdisc.errors import InputError

_INTEGER = re.compile(r"0*([0-9]+)(?:\.0*)?")


class _SchemeMatch(NamedTuple):
    """The result of reading all ids in one way."""

    scheme_name: str
    indices_by_id: dict[str, set[int]]  # only the ids that match an image
    score: tuple[int, int]  # the ids that match one image, and those of them that match it literally


def normalize_image_id(image_id: str) -> str:
    """Return one spelling for `0997`, `997` and `997.0`, and for the forms of a path on different systems."""
    image_id = image_id.strip()
    integer_match = _INTEGER.fullmatch(image_id)
    if integer_match:
        return integer_match[1]
    return unicodedata.normalize("NFC", image_id).replace("\\", "/").removeprefix("./")


def match_image_ids(
    image_ids: Collection[str], images: Sequence[CocoImage], prefers_file_names: bool
) -> dict[str, int]:
    """Return an index into `images` for each of the distinct `image_ids` that names one.

    The ids may be COCO ids, relative paths, file names or file stems. The scheme that matches the most applies to all.

    Args:
        prefers_file_names: Whether the ids are read as COCO ids only if no other scheme matches any.

    Raises:
        InputError: No id matches, or an id may name two images.
    """
    paths = [image.path for image in images]
    schemes: dict[str, Iterable[Collection[str]]] = {
        "relative path": map(_get_path_ids, paths),
        "file name": (_get_path_ids(PurePosixPath(path.name)) for path in paths),
        "file stem": ([path.stem] for path in paths),
    }
    matches = [_match_scheme(name, scheme, image_ids) for name, scheme in schemes.items()]
    if not (prefers_file_names and any(match.indices_by_id for match in matches)):
        matches.append(_match_scheme("COCO id", ([image.id] for image in images), image_ids))
    best_match = max(matches, key=lambda match: (match.score, len(match.indices_by_id)))
    if image_ids and not best_match.indices_by_id:
        raise InputError(f"it lists none of the rows' images, such as {min(image_ids)!r}")
    for match in matches:
        if match.score == best_match.score and match.score[0] and match.indices_by_id != best_match.indices_by_id:
            raise InputError(
                f"image_id is ambiguous: as a {best_match.scheme_name} and as a {match.scheme_name}, it refers to "
                "different images; write each image's file_name as its image_id"
            )
    for image_id, indices in best_match.indices_by_id.items():
        if len(indices) > 1:
            raise InputError(
                f"image_id {image_id!r} is ambiguous: {len(indices)} images have that {best_match.scheme_name}"
            )
    return {image_id: index for image_id, (index,) in best_match.indices_by_id.items()}


def _get_path_ids(path: PurePosixPath) -> list[str]:
    return [path.as_posix(), *assign_image_ids([path])] if path.name else []


def _match_scheme(name: str, ids_by_image: Iterable[Collection[str]], image_ids: Collection[str]) -> _SchemeMatch:
    literal_indices = defaultdict(set)
    normalized_indices = defaultdict(set)
    for index, scheme_ids in enumerate(ids_by_image):
        for scheme_id in scheme_ids:
            literal_indices[scheme_id].add(index)
            normalized_indices[normalize_image_id(scheme_id)].add(index)
    indices_by_id = {}
    for image_id in sorted(image_ids):
        indices = literal_indices.get(image_id) or normalized_indices.get(normalize_image_id(image_id))
        if indices:
            indices_by_id[image_id] = indices
    matched_ids = [image_id for image_id, indices in indices_by_id.items() if len(indices) == 1]
    return _SchemeMatch(name, indices_by_id, (len(matched_ids), len(literal_indices.keys() & matched_ids)))

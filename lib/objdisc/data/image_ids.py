"""Assigning the `image_id`s of the output files."""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import PurePath

from objdisc.data.images import ImageRecord, escape_path

_COCO_STEM = re.compile(r"(?:COCO_[a-z]+[0-9]+_)?([0-9]{1,15})")


def assign_image_ids(relative_paths: Sequence[PurePath]) -> list[str]:
    """Return COCO's integer ids if every file name has a distinct one, and otherwise the relative paths."""
    matches = (_COCO_STEM.fullmatch(path.stem) for path in relative_paths)
    integer_ids = [str(int(match[1])) for match in matches if match]
    if len(set(integer_ids)) == len(relative_paths):
        return integer_ids
    return [_make_path_id(path) for path in relative_paths]


def assign_unused_ids(
    images: Sequence[ImageRecord], previous_images: Collection[ImageRecord], directory_name: str | None = None
) -> list[ImageRecord]:
    """Return `images` with ids that none of `previous_images` has.

    Args:
        directory_name: The name of the directory of `images`, or None if it is that of `previous_images`. It becomes
            the prefix of the ids, unless all ids are distinct integers.
    """
    used_ids = {name for image in previous_images for name in (image.id, image.name)} if images else set()
    may_keep_ids = directory_name is None or all(image.id.isdigit() for image in (*previous_images, *images))
    if may_keep_ids and used_ids.isdisjoint(image.id for image in images):
        return list(images)

    base_prefix = directory_name or "added"
    prefixes = itertools.chain([base_prefix], (f"{base_prefix}-{number}" for number in itertools.count(2)))
    while True:
        prefix = next(prefixes)
        prefixed_images = [replace(image, id=_make_path_id(PurePath(prefix, image.name))) for image in images]
        if used_ids.isdisjoint(image.id for image in prefixed_images):
            return prefixed_images


def get_integer_ids(images: Sequence[ImageRecord]) -> list[int]:
    """Return the integer ids that COCO's tools require. Other images are numbered after the highest, or from 1."""
    unused_ids = itertools.count(max((int(image.id) for image in images if image.id.isdigit()), default=0) + 1)
    return [int(image.id) if image.id.isdigit() else next(unused_ids) for image in images]


def _make_path_id(path: PurePath) -> str:
    # "./" names the same file, and keeps a spreadsheet from reading "=1+1.jpg" as a formula.
    return re.sub(r"^(?=[-=+@\s])", "./", escape_path(path.as_posix()))

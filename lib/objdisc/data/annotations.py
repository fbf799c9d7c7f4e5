"""Annotated images, independent of their file format."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from objdisc.data.images import ImageRecord
from objdisc.data.problems import InputProblem
from objdisc.errors import InputError
from objdisc.storage.hashing import KeyRecord
from objdisc.structures.arrays import Array
from objdisc.structures.boxes import Box

# Of the coordinates and the scores in CSV and JSON outputs.
BOX_DECIMALS = 2
SCORE_DECIMALS = 6

type CocoId = int | str  # as a COCO file stores it


@dataclass(frozen=True)
class Annotation:
    """The class name and the box of one object."""

    name: str
    box: Box

    def to_key_record(self) -> KeyRecord:
        """Return the values that identify this annotation in a cache key."""
        return KeyRecord("LabeledObject", name=self.name, box=self.box)


@dataclass(frozen=True)
class AnnotatedImage:
    """An image of the labeled set."""

    record: ImageRecord
    annotations: tuple[Annotation, ...]
    declared_size: tuple[float, float] = (0, 0)  # width and height in the annotation file; zeros if it has none
    is_normalized: bool = False  # whether boxes are in fractions of the image size instead of pixels
    is_known_upright: bool = False  # whether the labeling tool applies EXIF rotation, whatever size it declares
    file_name: str = ""  # the path relative to the data set's directory
    crowd_annotations: tuple[Annotation, ...] = ()  # only evaluation uses them

    def iterate_visible_annotations(self, size: tuple[int, int]) -> Iterator[Annotation]:
        """Yield the annotations that have an area inside an image of `size`, clipped and normalized by that size."""
        divisors = ((1, 1) if self.is_normalized else size) * 2
        for annotation in self.annotations:
            x1, y1, x2, y2 = (
                min(max(coordinate / divisor, 0), 1)
                for coordinate, divisor in zip(annotation.box, divisors, strict=True)
            )
            if x1 < x2 and y1 < y2:
                yield Annotation(annotation.name, (x1, y1, x2, y2))

    def to_key_record(self) -> KeyRecord:
        """Return the values that identify this image and its annotations in a cache key."""
        return KeyRecord("LabeledImage", file=self.record, objects=self.annotations)


@dataclass(frozen=True)
class CocoIds:
    """The ids of one COCO file."""

    image_ids: dict[str, CocoId]  # by `ImageRecord.id`
    category_ids: dict[str, CocoId]  # by name, also for the categories that have no box


@dataclass(frozen=True)
class LabeledDataset:
    """The images that have boxes, and everything in the data set that is skipped or corrected."""

    format_name: str
    images: list[AnnotatedImage]
    problems: list[InputProblem]
    errors: list[InputProblem] = field(default_factory=list)  # the problems that make a label unusable
    background_images: list[AnnotatedImage] = field(default_factory=list)  # labeled as having at most crowd boxes
    coco_ids: CocoIds | None = None  # None unless the labels are one COCO file


class LabelError(InputError):
    """A labeled set cannot be used. `dataset` holds what was read, with all of its problems."""

    def __init__(self, message: str, dataset: LabeledDataset | None = None) -> None:
        super().__init__(message)
        self.dataset = dataset


@dataclass(frozen=True)
class ExportedImage:
    """An image in the `images` directory of an exported data set, with its boxes."""

    id: int
    stem: str
    suffix: str
    size: tuple[int, int]  # width, height
    boxes: Array  # [N, 4] in pixels
    class_ids: list[int]
    scores: Array | None = None  # [N], NaN where a box has none
    is_validation: bool = False

    @property
    def file_name(self) -> str:
        return self.stem + self.suffix


def group_by_split(images: Sequence[ExportedImage]) -> dict[str, list[ExportedImage]]:
    """Return the images of the splits `train` and `val`."""
    return {
        "train": [image for image in images if not image.is_validation],
        "val": [image for image in images if image.is_validation],
    }


def make_annotation(name: str, box: Box, source: object) -> Annotation:
    """Validate a class name and a box, or raise an `InputError` that starts with `source`."""
    if not name or re.search(r"[\x00-\x08\x0b-\x1f]", name):
        raise InputError(f"{source}: the class name {name!r} is empty or contains a control character")
    x1, y1, x2, y2 = box
    if not (0 <= x2 - x1 < math.inf and 0 <= y2 - y1 < math.inf):
        raise InputError(f"{source}: the box of {name!r} must be finite with x1 <= x2 and y1 <= y2, got {list(box)}")
    return Annotation(name, box)


def check_bad_label_rate(bad_count: float, total_count: int, errors: Sequence[InputProblem]) -> None:
    """Raise `InputError` if the labels of more than half of `total_count` images are bad."""
    if 2 * bad_count > total_count:
        raise InputError(
            f"most labels are bad ({bad_count / total_count:.0%}; `objdisc check` lists all); for example, {errors[0]}"
        )


def list_class_names(images: Sequence[AnnotatedImage]) -> list[str]:
    """Return the distinct class names, sorted."""
    return sorted({annotation.name for image in images for annotation in image.annotations})

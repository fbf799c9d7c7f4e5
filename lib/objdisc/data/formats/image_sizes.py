"""The checks and corrections of labels that need the decoded image."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from PIL import ExifTags

from objdisc.data.annotations import AnnotatedImage, Annotation, ExportedImage, check_bad_label_rate
from objdisc.data.images import UnreadableImageError, check_decode_failure_rate, escape_path, to_upright_rgb
from objdisc.data.problems import InputProblem
from objdisc.storage.files import DECODE_THREAD_COUNT, map_in_threads
from objdisc.structures.boxes import Box

BORDER_TOLERANCE = 2  # pixels by which rounding and 1-based coordinates may move a box outside its image
# By EXIF orientation, the steps from stored to upright pixels: mirror x, mirror y, swap the axes.
_TRANSFORMS = {
    2: (True, False, False),
    3: (True, True, False),
    4: (False, True, False),
    5: (False, False, True),
    6: (False, True, True),
    7: (True, True, True),
    8: (True, False, True),
}


class SizedImage(NamedTuple):
    """A labeled image whose boxes refer to the upright image, and the size of that."""

    image: AnnotatedImage
    size: tuple[int, int]

    def to_exported_image(self, image_id: int, stem: str, ids_by_class_name: Mapping[str, int]) -> ExportedImage:
        """Return the visible boxes in pixels, for a writer."""
        annotations = list(self.image.iterate_visible_annotations(self.size))
        boxes = np.reshape([annotation.box for annotation in annotations], (-1, 4)) * (self.size * 2)
        class_ids = [ids_by_class_name[annotation.name] for annotation in annotations]
        return ExportedImage(image_id, stem, "", self.size, boxes, class_ids)


@dataclass
class Measurements:
    """The labeled images that can be used, and what is skipped or corrected."""

    image_count: int
    images: list[SizedImage] = field(default_factory=list)
    problems: list[InputProblem] = field(default_factory=list)
    decode_errors: dict[str, str] = field(default_factory=dict)  # by path
    bad_label_count: float = 0  # in images; one whose labels are partly usable counts as a fraction
    errors: list[InputProblem] = field(default_factory=list)  # the problems that make a label unusable

    def report(self, image: AnnotatedImage, reason: str, bad_fraction: float = 0) -> None:
        """Record a problem that makes `bad_fraction` of the labels of `image` unusable."""
        self.problems.append(InputProblem(escape_path(image.record.path), reason))
        self.bad_label_count += bad_fraction
        if bad_fraction:
            self.errors.append(self.problems[-1])

    def validate(self) -> None:
        """Raise `InputError` if most images are unreadable, or most labels do not fit their images."""
        check_decode_failure_rate(self.image_count, self.decode_errors)
        check_bad_label_rate(round(self.bad_label_count, 6), self.image_count, self.errors)

    def join_reasons(self) -> dict[str, str]:
        """Return the problems as one line for each image path."""
        reasons = defaultdict(list)
        for problem in self.problems:
            reasons[problem.path].append(problem.reason)
        return {path: "; ".join(path_reasons) for path, path_reasons in reasons.items()}


class _Geometry(NamedTuple):
    size: tuple[int, int]  # upright
    orientation: int

    @property
    def stored_size(self) -> tuple[int, int]:
        is_swapped = self.orientation in _TRANSFORMS and _TRANSFORMS[self.orientation][2]
        return self.size[::-1] if is_swapped else self.size


def measure_images(images: Sequence[AnnotatedImage]) -> Measurements:
    """Decode `images` in threads, rotate any boxes that are in stored pixels, and report the boxes that do not fit."""
    measurements = Measurements(len(images))
    decoded_images = []
    for image, result in zip(images, map_in_threads(_read_geometry, images, DECODE_THREAD_COUNT), strict=True):
        if isinstance(result, str):
            measurements.report(image, result, bad_fraction=1)
            measurements.decode_errors[image.record.path] = result
        elif all(image.declared_size) and image.declared_size not in (result.size, result.stored_size):
            sizes = "{}x{}, but its labels are for {:g}x{:g}".format(*result.size, *image.declared_size)
            measurements.report(image, f"it is {sizes}; restore the image or label it again", bad_fraction=1)
        else:
            decoded_images.append((image, result))

    is_set_stored = _infer_stored_pixels(decoded_images)
    for image, geometry in decoded_images:
        is_stored = _is_in_stored_pixels(image, geometry, is_set_stored)
        if is_stored is None:
            reason = (
                "its labels state the size before EXIF rotation, and the boxes could be in stored or in upright "
                "pixels; for upright ones, swap the width and the height in the labels"
            )
            measurements.report(image, reason, bad_fraction=1)
            continue
        if is_stored:
            measurements.report(image, "its labels are for the stored pixels, so they get its EXIF rotation too")
            image = _rotate_annotations(image, geometry)
        elif _is_size_swapped(image, geometry):
            measurements.report(image, "its labels state the size before EXIF rotation; the boxes are read as upright")
        _check_boxes(image, geometry.size, measurements)
        measurements.images.append(SizedImage(image, geometry.size))
    return measurements


def _read_geometry(image: AnnotatedImage) -> _Geometry | str:
    try:
        with image.record.open() as raw_image:
            orientation = raw_image.getexif().get(ExifTags.Base.Orientation, 1)
            return _Geometry(to_upright_rgb(raw_image).size, orientation)
    except UnreadableImageError as error:
        return str(error)


def _is_size_swapped(image: AnnotatedImage, geometry: _Geometry) -> bool:
    return image.declared_size == geometry.stored_size != geometry.size


def _is_in_stored_pixels(image: AnnotatedImage, geometry: _Geometry, is_set_stored: bool | None) -> bool | None:
    """Return whether the boxes are in stored instead of upright pixels, or None if both are possible."""
    if geometry.orientation not in _TRANSFORMS or image.declared_size != geometry.stored_size:
        return False
    if not _is_size_swapped(image, geometry):  # mirrored, upside down or square
        return bool(is_set_stored) and not image.is_known_upright
    fits_only_stored = _compare_fit(image, geometry)
    if fits_only_stored is not None:
        return fits_only_stored
    return False if image.is_known_upright else is_set_stored


def _compare_fit(image: AnnotatedImage, geometry: _Geometry) -> bool | None:
    """Return True if the boxes fit only the stored image, False if only the upright one, and otherwise None.

    The declared size does not decide: Label Studio states the stored size, with upright boxes.
    """
    fits_stored, fits_upright = (
        all(_is_inside(annotation.box, size) for annotation in image.annotations)
        for size in (geometry.stored_size, geometry.size)
    )
    return None if fits_stored == fits_upright else fits_stored


def _infer_stored_pixels(decoded_images: Sequence[tuple[AnnotatedImage, _Geometry]]) -> bool | None:
    """Return whether the labeling tool ignored EXIF rotation, if the images that show it all agree."""
    fits = {_compare_fit(image, geometry) for image, geometry in decoded_images if _is_size_swapped(image, geometry)}
    fits.discard(None)
    return fits.pop() if len(fits) == 1 else None


def _is_inside(box: Box, size: tuple[int, int]) -> bool:
    x1, y1, x2, y2 = box
    return max(-x1, -y1, x2 - size[0], y2 - size[1]) <= BORDER_TOLERANCE


def _rotate_annotations(image: AnnotatedImage, geometry: _Geometry) -> AnnotatedImage:
    annotations, crowd_annotations = (
        tuple(Annotation(item.name, _rotate_box(item.box, geometry)) for item in items)
        for items in (image.annotations, image.crowd_annotations)
    )
    return replace(image, annotations=annotations, crowd_annotations=crowd_annotations, declared_size=geometry.size)


def _rotate_box(box: Box, geometry: _Geometry) -> Box:
    mirrors_x, mirrors_y, swaps_axes = _TRANSFORMS[geometry.orientation]
    width, height = geometry.stored_size
    x1, y1, x2, y2 = box
    if mirrors_x:
        x1, x2 = width - x2, width - x1
    if mirrors_y:
        y1, y2 = height - y2, height - y1
    return (y1, x1, y2, x2) if swaps_axes else (x1, y1, x2, y2)


def _check_boxes(image: AnnotatedImage, size: tuple[int, int], measurements: Measurements) -> None:
    width, height = size
    x_scale, y_scale = size if image.is_normalized else (1, 1)
    for annotation in image.annotations:
        x1, y1, x2, y2 = annotation.box
        box = x1, y1, x2, y2 = x1 * x_scale, y1 * y_scale, x2 * x_scale, y2 * y_scale
        is_visible = max(x1, 0) < min(x2, width) and max(y1, 0) < min(y2, height)
        if is_visible and _is_inside(box, size):
            continue
        subject = f"the box of {annotation.name!r} at {x1:g}, {y1:g}, {x2:g}, {y2:g}"
        if is_visible:
            measurements.report(image, f"{subject} is clipped to the {width}x{height} image")
        else:
            reason = f"{subject} has no area inside the {width}x{height} image"
            measurements.report(image, reason, bad_fraction=1 / len(image.annotations))

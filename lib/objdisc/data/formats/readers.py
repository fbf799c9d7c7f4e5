"""Detecting the format of a labeled set, and reading it."""

from collections.abc import Sequence

import numpy as np

from objdisc.data.annotations import AnnotatedImage, LabeledDataset, LabelError, check_bad_label_rate
from objdisc.data.formats.coco import is_coco_file, read_coco
from objdisc.data.formats.matching import normalize_name, select_images
from objdisc.data.formats.reading import Reading
from objdisc.data.formats.voc import read_voc
from objdisc.data.formats.yolo import is_yolo_config, read_yolo
from objdisc.data.formats.yolo_config import is_names_file
from objdisc.data.traversal import DirectoryTree
from objdisc.errors import InputError
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import Array

CONVERSION_TOLERANCE = 2.5  # pixels by which a box may differ between two formats of the same labels
_READERS = {"VOC": read_voc, "YOLO": read_yolo, "COCO": read_coco}  # in order of precedence for equal labels


def read_annotations(source: StoragePath) -> LabeledDataset:
    """Read the images that have boxes from a data set's directory, its COCO JSON file or its YOLO names file.

    No image is decoded: `measure_images` finds the problems that depend on an image's size.

    Raises:
        LabelError: The data set has no boxes, has two possible readings, or most of its labels are bad.
    """
    if not source.exists():
        raise LabelError(f"{source} does not exist")
    # A link into a content-addressed cache, such as Hugging Face's, has its neighbors beside the link.
    is_blob_link = source.is_file() and source.resolve().suffix != source.suffix
    source = source.parent.resolve() / source.name if is_blob_link else source.resolve()
    readings, errors = _try_formats(source)
    reading = max(readings, key=lambda item: (len(item.images), item in errors, len(item.known_paths)))
    if not reading.known_paths and reading not in errors and source.is_dir():
        raise LabelError(
            f"{source} must contain VOC XML files, one COCO JSON file for each split, "
            "or YOLO text files with their images and data.yaml or classes.txt"
        )
    try:
        reading = _select_reading(source, readings, errors) or reading
        _report_unused_files(source, reading)
        check_bad_label_rate(round(reading.bad_label_count, 6), reading.label_count, reading.errors)
        if not reading.images:
            example = f"; for example, {reading.problems[0]}" if reading.problems else ""
            raise InputError(f"{source} contains no labelled boxes{example}")
    except InputError as error:
        raise LabelError(str(error), reading.to_dataset()) from error
    return reading.to_dataset()


def _try_formats(source: StoragePath) -> tuple[list[Reading], dict[Reading, InputError]]:
    """Read `source` in each format that it may have. Returns the readings, and the errors that ended any."""
    is_directory = source.is_dir()
    format_names = list(_READERS) if is_directory else ["YOLO" if is_yolo_config(source) else "COCO"]
    trees: dict[StoragePath, DirectoryTree] = {}
    readings: list[Reading] = []
    errors = {}
    for format_name in format_names:
        if format_name == "COCO" and any(reading.declaration and reading.images for reading in readings):
            continue
        reading = Reading(format_name, source if is_directory else source.parent, trees)
        readings.append(reading)
        try:
            _READERS[format_name](source, reading)
        except InputError as error:
            errors[reading] = error
    return readings, errors


def _select_reading(
    source: StoragePath, readings: Sequence[Reading], errors: dict[Reading, InputError]
) -> Reading | None:
    """Return the reading that the data set declares, or that has the labels of all the others, if any has images."""
    candidates = [reading for reading in readings if reading.images]
    declared = [reading for reading in candidates if reading.declaration]
    for reading, error in errors.items():
        # COCO files beside labels in another format are usually conversions of those.
        is_decisive = reading.format_name != "COCO" and (reading.declaration or isinstance(error, LabelError))
        if not candidates or (is_decisive and not declared):
            raise error
    if not candidates:
        return None
    reference = max(declared or candidates, key=lambda reading: len(reading.images))
    duplicates = []
    for other in candidates:
        different_paths = [
            path
            for path, image in other.images.items()
            if other is not reference and not _have_same_boxes(image, reference.images.get(path))
        ]
        is_overruled = reference.declaration and not other.declaration
        conflicts = [path for path in different_paths if not is_overruled or path in reference.unlabeled_paths]
        if conflicts:
            raise InputError(
                f"{source} has labels in two formats, {reference.format_name} and {other.format_name}, which differ "
                f"for {conflicts[0]}; keep one format, or give its own file or directory as --labeled"
            )
        if not different_paths and len(other.images) == len(reference.images):
            duplicates.append(other)
    selected, *others = duplicates
    for other in others:
        selected.known_paths |= other.known_paths
        selected.report(
            source, f"its {other.format_name} labels repeat the {selected.format_name} labels that are read"
        )
    for reading, error in errors.items():
        selected.report(source, f"it is not read as {reading.format_name}: {error}")
    return selected


def _have_same_boxes(first: AnnotatedImage, second: AnnotatedImage | None) -> bool:
    if second is None or len(first.annotations) != len(second.annotations):
        return False
    first_names, second_names = (np.array([item.name for item in image.annotations]) for image in (first, second))
    is_match = first_names[:, None] == second_names
    size = max(first.declared_size, second.declared_size)
    if all(size) or first.is_normalized == second.is_normalized:
        distances = np.abs(_get_pixel_boxes(first, size)[:, None] - _get_pixel_boxes(second, size)).max(axis=-1)
        is_match &= distances <= CONVERSION_TOLERANCE
    return bool(is_match.any(axis=0).all() and is_match.any(axis=1).all())


def _get_pixel_boxes(image: AnnotatedImage, size: tuple[float, float]) -> Array:
    boxes = np.array([annotation.box for annotation in image.annotations])
    boxes = boxes * (size * 2) if image.is_normalized else boxes
    return boxes.clip(0, size * 2) if all(size) else boxes


def _report_unused_files(source: StoragePath, reading: Reading) -> None:
    """Report each image and label file that the reader neither used nor reported."""
    image_directories = {path.parent for path in reading.images}
    if source.is_dir() or reading.format_name == "YOLO":
        paths = reading.list_files(source if source.is_dir() else reading.root, *image_directories)
    else:  # the directory may hold other data sets
        paths = select_images(reading.list_files(*image_directories))
    image_paths = set(select_images(paths))
    image_stems = {normalize_name(path.stem) for path in (*image_paths, *reading.images)}
    used_image_paths = {image.record.path for image in reading.images.values()}
    scope = f"the {reading.format_name} data set"
    if reading.declaration:
        scope = f"the training data that {reading.format_path(reading.declaration)} declares"
    for path in paths:
        if path in reading.known_paths:
            continue
        if path in image_paths:
            if str(path.resolve()) not in used_image_paths:
                reading.report(path, f"it is not in {scope}" if reading.declaration else "it has no labels")
        elif _is_label_file(path, image_stems):
            reading.report(path, f"it is not part of {scope}")


def _is_label_file(path: StoragePath, image_stems: set[str]) -> bool:
    has_label_suffix = path.suffix.lower() in (".txt", ".xml", ".json")
    is_in_label_directory = any(name.lower().startswith(("labels", "annotations")) for name in path.parts[-3:-1])
    if has_label_suffix and (is_in_label_directory or normalize_name(path.stem) in image_stems):
        return True
    return is_coco_file(path) or is_names_file(path)

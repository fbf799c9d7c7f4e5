"""What a reader collects from a labeled set: the usable images, and a problem for everything else."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from objdisc.data.annotations import AnnotatedImage, Annotation, CocoIds, LabeledDataset, make_annotation
from objdisc.data.images import ImageRecord, escape_path
from objdisc.data.problems import InputProblem
from objdisc.data.traversal import DirectoryTree, scan_directory
from objdisc.errors import InputError
from objdisc.storage.files import map_in_threads
from objdisc.storage.paths import StoragePath
from objdisc.structures.boxes import Box


@dataclass
class ImageLabels:
    """The labels of one image in the file at `path`."""

    path: StoragePath
    annotations: list[Annotation] = field(default_factory=list)
    crowd_annotations: list[Annotation] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # one for each annotation that cannot be used
    notes: list[str] = field(default_factory=list)  # one for each that is corrected, or omitted by design
    declared_size: tuple[float, float] = (0, 0)
    is_normalized: bool = False
    is_known_upright: bool = False

    def add_box(self, location: str, name: str, box: Box, rotation: float = 0) -> None:
        """Add an annotation, or an error that starts with `location`. The corners of `box` may be in any order."""
        x1, y1, x2, y2 = box
        is_swapped = x2 < x1 or y2 < y1
        x1, x2 = sorted((x1, x2))
        y1, y2 = sorted((y1, y2))
        try:
            self.annotations.append(make_annotation(name, enclose_rotated_box((x1, y1, x2, y2), rotation), location))
        except InputError as error:
            self.errors.append(str(error))
            return
        if is_swapped:
            self.notes.append(f"{location}: the box has a negative width or height, so its corners are swapped")


class LabeledPath(NamedTuple):
    """An image file and its labels."""

    image_path: StoragePath
    image_id: str
    labels: ImageLabels


class Reading:
    """A data set as the reader of one format finds it.

    Attributes:
        root: the directory that the images' `file_name`s are relative to.
        declaration: the file that declares which images the set has, if there is one.
        unlabeled_paths: the declared images that have no label file.
        background_images: the images whose labels are valid and have no box, other than crowd boxes.
        errors: the `problems` that make a label unusable.
        known_paths: the files that are used or have a problem.
        label_count: the number of label files, or of images in a COCO file, that have any labels.
        bad_label_count: how many of those are bad. One that is partly usable counts as a fraction.
    """

    def __init__(self, format_name: str, root: StoragePath, trees: dict[StoragePath, DirectoryTree]) -> None:
        """`trees` caches directory listings, and may be shared between readings."""
        self.format_name = format_name
        self.root = root
        self.declaration: StoragePath | None = None
        self.unlabeled_paths: set[StoragePath] = set()
        self.known_paths: set[StoragePath] = set()
        self.images: dict[StoragePath, AnnotatedImage] = {}
        self.background_images: dict[StoragePath, AnnotatedImage] = {}
        self.coco_ids: CocoIds | None = None
        self.problems: list[InputProblem] = []
        self.errors: list[InputProblem] = []
        self.label_count = 0
        self.bad_label_count = 0.0
        self._trees = trees
        self._scanned_directories: set[StoragePath] = set()

    def list_files(self, *directories: StoragePath) -> list[StoragePath]:
        """List the files at any depth of `directories`, sorted by path, and report what cannot be traversed."""
        paths = []
        directory_parts = {directory.parts for directory in directories}
        for directory in sorted(set(directories), key=lambda directory: directory.parts):
            if any(directory.parts[:depth] in directory_parts for depth in range(len(directory.parts))):
                continue
            if directory not in self._trees:
                self._trees[directory] = scan_directory(directory)
            if directory not in self._scanned_directories:
                self._scanned_directories.add(directory)
                self.problems += self._trees[directory].problems
            paths += [file.path for file in self._trees[directory].files]
        return paths

    def report(self, path: StoragePath, reason: str) -> None:
        """Record a problem that does not count as a bad label."""
        self.known_paths.add(path)
        self.problems.append(InputProblem(escape_path(str(path)), escape_path(reason)))

    def reject(self, path: StoragePath, reason: str) -> None:
        """Record that all the labels of one image are bad."""
        self.count_labels(ImageLabels(path, errors=[reason]))

    def count_labels(self, labels: ImageLabels) -> None:
        """Record the problems of one image's labels, and what fraction of them is bad."""
        self.known_paths.add(labels.path)
        for reason in labels.errors:
            self.report(labels.path, reason)
            self.errors.append(self.problems[-1])
        for reason in labels.notes:
            self.report(labels.path, reason)
        if labels.annotations or labels.errors:
            self.label_count += 1
            self.bad_label_count += len(labels.errors) / (len(labels.errors) + len(labels.annotations))

    def add_images(self, labeled_paths: Iterable[LabeledPath]) -> None:
        """Add the images whose labels are usable, in order, and record the problems of all."""
        entries_by_path = defaultdict(list)
        for entry in labeled_paths:
            entries_by_path[entry.image_path].append(entry)
        usable_entries = [entries[0] for entries in entries_by_path.values() if self._accept_labels(entries)]
        records = map_in_threads(lambda entry: ImageRecord.from_path(entry.image_path, entry.image_id), usable_entries)
        for (image_path, _, labels), record in zip(usable_entries, records, strict=True):
            images = self.images if labels.annotations else self.background_images
            images[image_path] = AnnotatedImage(
                record,
                tuple(labels.annotations),
                labels.declared_size,
                labels.is_normalized,
                labels.is_known_upright,
                self.format_path(image_path),
                tuple(labels.crowd_annotations),
            )

    def format_path(self, path: StoragePath) -> str:
        """Return `path` relative to `root`, with `..` if it is outside."""
        depth = 0
        while path.parts[depth : depth + 1] == self.root.parts[depth : depth + 1] != ():
            depth += 1
        return escape_path("/".join([".."] * (len(self.root.parts) - depth) + list(path.parts[depth:])))

    def to_dataset(self) -> LabeledDataset:
        """Return the images and the distinct problems, which are sorted by path."""
        problems = sorted(dict.fromkeys(self.problems), key=lambda problem: problem.path)
        return LabeledDataset(
            self.format_name,
            list(self.images.values()),
            problems,
            self.errors,
            list(self.background_images.values()),
            self.coco_ids,
        )

    def _accept_labels(self, entries: list[LabeledPath]) -> bool:
        """Return whether the first of an image's `entries` is usable. Several files may list the same image."""
        image_path, _, labels = entries[0]
        self.known_paths.add(image_path)
        for _, _, other in entries[1:]:
            image_name = self.format_path(image_path)
            if set(other.annotations) != set(labels.annotations):
                self.reject(other.path, f"{self.format_path(labels.path)} has other labels for {image_name}; keep one")
                return False
            self.report(other.path, f"its labels for {image_name} repeat those in {self.format_path(labels.path)}")
        self.count_labels(labels)
        if not labels.annotations:
            self.report(image_path, f"it has no usable box in {self.format_path(labels.path)}")
        return bool(labels.annotations) or not labels.errors


def enclose_rotated_box(box: Box, degrees: float) -> Box:
    """Return the axis-aligned box that encloses `box` when it is rotated about its center."""
    if not degrees % 180:
        return box
    x1, y1, x2, y2 = box
    angle = math.radians(degrees % 180)
    sine = math.sin(angle)
    cosine = abs(math.cos(angle))
    width = (x2 - x1) * cosine + (y2 - y1) * sine
    height = (x2 - x1) * sine + (y2 - y1) * cosine
    return (x1 + x2 - width) / 2, (y1 + y2 - height) / 2, (x1 + x2 + width) / 2, (y1 + y2 + height) / 2


def format_file_error(path: StoragePath, error: InputError | PermissionError) -> str:
    """Return why `path` cannot be read, without repeating the path."""
    if isinstance(error, PermissionError):
        return f"it cannot be read: {error.strerror}"
    return str(error).replace(str(path), "it", 1)

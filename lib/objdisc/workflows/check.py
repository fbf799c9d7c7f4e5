"""`check`: reads a run's inputs as the run would, and lists every problem without starting it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from objdisc.data.annotations import LabeledDataset, LabelError
from objdisc.data.formats.coco import CHECKED_LABELS_DESCRIPTION, encode_coco, is_checked_labels_file
from objdisc.data.formats.image_sizes import SizedImage, measure_images
from objdisc.data.formats.readers import read_annotations
from objdisc.data.images import ImageRecord, UnreadableImageError, check_decode_failure_rate, escape_path
from objdisc.data.problems import InputProblem
from objdisc.data.sources import IMAGE_SUFFIXES, list_visible_files, scan_images
from objdisc.errors import InputError
from objdisc.storage.files import DECODE_THREAD_COUNT, map_in_threads
from objdisc.storage.outputs import open_output_file, validate_output_file
from objdisc.storage.paths import StoragePath


@dataclass
class CheckResult:
    """What a run would read from its inputs."""

    format_name: str | None = None
    labeled_images: list[SizedImage] = field(default_factory=list)  # those with a visible box
    image_count: int = 0  # of the readable unlabeled images
    problems: list[InputProblem] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # why a run would stop

    def count_boxes(self) -> dict[str, int]:
        """Return the number of visible boxes of each class, sorted by name."""
        counts = Counter(
            annotation.name
            for image, size in self.labeled_images
            for annotation in image.iterate_visible_annotations(size)
        )
        return dict(sorted(counts.items()))

    def add_error(self, source: StoragePath, error: Exception) -> None:
        """Record that a run would stop on `source`."""
        self.errors.append(escape_path(str(error)))
        self.problems.append(InputProblem(escape_path(str(source)), self.errors[-1]))


def check_inputs(
    labeled_path: StoragePath | None, images_path: StoragePath | None, coco_path: StoragePath | None = None
) -> CheckResult:
    """Read and decode the inputs. If the labels are usable, write them to `coco_path`."""
    if not labeled_path and not images_path:
        raise InputError("give --labeled, --images or both")
    if coco_path and not labeled_path:
        raise InputError("--coco needs --labeled")
    if coco_path:
        validate_output_file(coco_path, is_checked_labels_file, _iterate_replaceable_inputs(labeled_path, images_path))
    result = CheckResult()
    if labeled_path:
        _check_labels(labeled_path, result)
    if coco_path and not result.errors:
        _write_labels(result, coco_path)
    if images_path:
        _check_images(images_path, result)
    return result


def _iterate_replaceable_inputs(*sources: StoragePath | None) -> Iterator[StoragePath]:
    """Yield the inputs that could pass for an output: the sources themselves, and empty label or image files."""
    for source in filter(None, sources):
        yield source
        paths = list_visible_files(source if source.is_dir() else source.parent, {".txt", ".xml", *IMAGE_SUFFIXES})
        yield from (path for path in paths if not path.stat().st_size)


def _check_labels(source: StoragePath, result: CheckResult) -> None:
    errors: list[Exception] = []
    try:
        dataset = read_annotations(source)
    except (LabelError, OSError) as error:
        errors.append(error)
        dataset = (isinstance(error, LabelError) and error.dataset) or LabeledDataset("", [], [])
    measurements = measure_images(dataset.images)
    try:
        measurements.validate()
    except InputError as error:
        errors.append(error)
    result.format_name = dataset.format_name or None
    result.labeled_images = [
        item for item in measurements.images if any(item.image.iterate_visible_annotations(item.size))
    ]
    result.problems += dataset.problems + measurements.problems
    for stop_error in errors:
        result.add_error(source, stop_error)


def _check_images(source: StoragePath, result: CheckResult) -> None:
    try:
        listing = scan_images(source)
        skip_reasons = _find_unreadable_images(listing.images)
        result.image_count = len(listing.images) - len(skip_reasons)
        result.problems += [*listing.problems, *(InputProblem(*item) for item in skip_reasons.items())]
        check_decode_failure_rate(len(listing.images), skip_reasons)
    except (InputError, OSError) as error:
        result.add_error(source, error)


def _find_unreadable_images(images: Sequence[ImageRecord]) -> dict[str, str]:
    def try_decode(image: ImageRecord) -> str | None:
        try:
            image.decode(min_long_side=1)
        except UnreadableImageError as error:
            return str(error)
        return None

    reasons = map_in_threads(try_decode, images, DECODE_THREAD_COUNT)
    return {escape_path(image.path): reason for image, reason in zip(images, reasons, strict=True) if reason}


def _write_labels(result: CheckResult, path: StoragePath) -> None:
    class_names = dict(enumerate(result.count_boxes(), start=1))
    class_ids = {name: class_id for class_id, name in class_names.items()}
    images = [
        item.to_exported_image(image_id, item.image.file_name, class_ids)
        for image_id, item in enumerate(result.labeled_images, start=1)
    ]
    with open_output_file(path) as file:
        file.write(encode_coco(images, class_names, CHECKED_LABELS_DESCRIPTION))

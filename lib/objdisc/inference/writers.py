"""The files that `predict` and `find` write."""

import shutil
import tempfile
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from objdisc.data.annotations import ExportedImage
from objdisc.data.class_names import OutputClasses
from objdisc.data.formats.coco import encode_coco_results
from objdisc.data.formats.datasets import export_image, make_unique_stems
from objdisc.data.formats.submission import DETECTION_COLUMNS, SubmissionTable, write_submission_csv
from objdisc.data.formats.yolo import write_yolo
from objdisc.data.image_ids import get_integer_ids
from objdisc.data.images import DecodedImage, ImageRecord, save_jpeg
from objdisc.data.sources import ImageListing, mark_as_generated
from objdisc.inference.detections import Detections
from objdisc.storage.files import DECODE_THREAD_COUNT, map_in_threads
from objdisc.storage.output_directories import create_output_directory
from objdisc.storage.outputs import open_output_file
from objdisc.storage.parsing import parse_json
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import group_indices
from objdisc.structures.detections import ThresholdedDetections

_COCO_RESULT_KEYS = {"image_id", "image", "category_id", "bbox", "score"}
_PREFIX_BYTES = 256


@dataclass(frozen=True)
class PredictionSummary:
    detection_count: int
    skip_reasons: dict[str, str]  # by image id, or by path for a file that was not listed as an image
    unmatched_class_names: list[str]  # those of `PredictionWriter.class_order` that no cluster has


@dataclass(frozen=True)
class PredictionWriter:
    """Writes detections to the outputs that the user requested."""

    csv_path: StoragePath | None = None
    coco_path: StoragePath | None = None
    image_directory: StoragePath | None = None
    yolo_directory: StoragePath | None = None
    class_order: Sequence[str] | None = None  # of the COCO results and the YOLO labels

    @property
    def output_paths(self) -> list[StoragePath]:
        return [path for path in (self.csv_path, self.coco_path, self.image_directory, self.yolo_directory) if path]

    def write_image(self, image: Image.Image, detections: Detections, stem: str) -> None:
        """Draw `detections` on `image`, in place, and save it in `image_directory` if that is set."""
        if self.image_directory:
            mark_as_generated(self.image_directory)
            detections.draw_on(DecodedImage(image, image.size))
            image.info.clear()  # Pillow would save the source's comment and XMP
            save_jpeg(image, self.image_directory / f"{stem}.jpg")

    def write_detections(
        self,
        detections: ThresholdedDetections,
        listing: ImageListing,
        decode_errors: Mapping[str, str],
        cluster_names: Mapping[int, str],
        classes: OutputClasses,
    ) -> PredictionSummary:
        """Write those of the CSV, the COCO results and the YOLO data set that are requested.

        Args:
            decode_errors: by image id, why an image of `listing` was skipped.
        """
        images = listing.images
        if self.csv_path:
            table = SubmissionTable.from_detections(detections, images)
            with _stage_output(self.csv_path) as temporary_path:
                write_submission_csv([table], DETECTION_COLUMNS, temporary_path, cluster_names)
        if self.coco_path:
            image_names = [image.id for image in images]
            with open_output_file(self.coco_path) as file:
                file.write(encode_coco_results(detections, get_integer_ids(images), image_names, classes.category_ids))
        if self.yolo_directory:
            with create_output_directory(self.yolo_directory) as directory:
                _write_yolo_dataset(detections, images, decode_errors, classes, directory)
        skip_reasons = {**{problem.path: str(problem) for problem in listing.problems}, **decode_errors}
        return PredictionSummary(len(detections), skip_reasons, classes.unmatched_names)


def is_detection_csv(path: StoragePath) -> bool:
    """Return whether a file has exactly the header that `PredictionWriter` writes."""
    header = _read_prefix(path).partition(b"\n")[0].decode()
    return header.removesuffix(",name") == ",".join(DETECTION_COLUMNS)


def is_coco_results(path: StoragePath) -> bool:
    """Return whether a file has COCO results with `PredictionWriter`'s keys. Invalid JSON raises `ValueError`."""
    return _read_prefix(path).startswith(b"[") and all(
        isinstance(result, dict) and result.keys() == _COCO_RESULT_KEYS for result in parse_json(path.read_bytes())
    )


def _write_yolo_dataset(
    detections: ThresholdedDetections,
    images: Sequence[ImageRecord],
    skipped_ids: Container[str],
    classes: OutputClasses,
    directory: StoragePath,
) -> None:
    """Write every readable image with its confident detections. One that has none gets an empty label file."""
    detections = detections[detections.is_confident & np.isin(detections.class_ids, [*classes.category_ids])]
    rows_by_image = dict(group_indices(detections.image_indices))
    stems = make_unique_stems(images)
    mark_as_generated(directory)

    def copy_image(index: int) -> ExportedImage:
        suffix, size = export_image(images[index], directory, stems[index])
        rows = detections[rows_by_image.get(index, slice(0))]
        category_ids = [classes.category_ids[class_id] for class_id in rows.class_ids.tolist()]
        return ExportedImage(index, stems[index], suffix, size, rows.boxes, category_ids)

    indices = [index for index, image in enumerate(images) if image.id not in skipped_ids]
    write_yolo(map_in_threads(copy_image, indices, DECODE_THREAD_COUNT), classes.names, directory)


def _read_prefix(path: StoragePath) -> bytes:
    with path.open("rb") as file:
        return bytes(file.read(_PREFIX_BYTES))


@contextmanager
def _stage_output(path: StoragePath) -> Iterator[Path]:
    """Yield the path of a regular file, as the CSV writer needs, and then copy that file to `path`."""
    with tempfile.TemporaryDirectory(prefix="objdisc-") as temporary_directory:
        temporary_path = Path(temporary_directory, "output")
        yield temporary_path
        with temporary_path.open("rb") as source, open_output_file(path) as target:
            shutil.copyfileobj(source, target)

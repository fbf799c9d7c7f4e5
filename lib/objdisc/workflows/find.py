"""`find`, and `predict` with a baked vocabulary."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from objdisc.config import ResourceSettings
from objdisc.data.class_names import OutputClasses
from objdisc.data.formats.datasets import make_unique_stems
from objdisc.data.sources import ImageListing
from objdisc.inference.writers import PredictionSummary, PredictionWriter
from objdisc.progress import ProgressCallback
from objdisc.search.batch import JobRunner
from objdisc.search.finder import Finder
from objdisc.search.image_search import ImageSearch, SearchResult
from objdisc.storage.files import DECODE_THREAD_COUNT, map_in_threads, remove_directory
from objdisc.storage.outputs import is_stream
from objdisc.storage.paths import StoragePath
from objdisc.structures.detections import DetectionBatch, ThresholdedDetections


def find_objects(
    finder: Finder,
    listing: ImageListing,
    writer: PredictionWriter,
    threshold: float | None,
    index_path: StoragePath | None,
    resources: ResourceSettings | None,
    progress: ProgressCallback,
) -> PredictionSummary:
    """Detect the finder's classes in the images of `listing`, and write the requested outputs.

    Args:
        threshold: the minimum score. If None, drawn images and YOLO labels use the model's default, and the other files
            hold all detections.
        resources: None never starts Ray.
    """
    class_names = dict(enumerate(finder.names))
    classes = OutputClasses.from_clusters(class_names, writer.class_order)
    search = ImageSearch(finder, listing.images, index_path, JobRunner(resources, progress, finder.device))
    with _open_work_directory(writer, search.compute_key()) as work_directory:
        result = search.detect_objects(work_directory)
        if writer.image_directory:
            _draw_detections(search, result, writer, threshold)
        detections = DetectionBatch.concatenate([DetectionBatch.create_empty(), *result.tables.values()])
        detections = detections[detections.scores >= (threshold or 0)]
        is_confident = finder.compute_threshold_mask(detections, threshold)
        thresholded = ThresholdedDetections.from_table(detections, is_confident=is_confident)
        return writer.write_detections(thresholded, listing, result.skip_reasons, class_names, classes)


@contextmanager
def _open_work_directory(writer: PredictionWriter, key: str) -> Iterator[StoragePath]:
    """Yield a directory beside an output, which a failed command leaves for resuming, or else a temporary one."""
    for parent in (path.resolve().parent for path in writer.output_paths if not is_stream(path)):
        if not isinstance(parent, Path) or not parent.exists() or os.access(parent, os.W_OK):
            work_directory = parent / f".objdisc-find-{key}"
            yield work_directory
            remove_directory(work_directory)
            return
    with tempfile.TemporaryDirectory(prefix="objdisc-") as temporary_directory:
        yield Path(temporary_directory)


def _draw_detections(
    search: ImageSearch, result: SearchResult[DetectionBatch], writer: PredictionWriter, threshold: float | None
) -> None:
    stems = make_unique_stems(search.images)

    def draw_image(image_index: int) -> None:
        detections = result.tables.get(image_index, DetectionBatch.create_empty())
        image = search.images[image_index].read()
        writer.write_image(image, search.finder.filter_detections(detections, threshold), stems[image_index])

    decoded_indices = [index for index, image in enumerate(search.images) if image.id not in result.skip_reasons]
    map_in_threads(draw_image, decoded_indices, DECODE_THREAD_COUNT)

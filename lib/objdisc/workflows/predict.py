"""`predict`: runs a trained detector on images, in this process."""

from collections.abc import Callable, Sequence

from objdisc.backends.devices import configure_malloc
from objdisc.data.class_names import OutputClasses
from objdisc.data.formats.datasets import make_unique_stems
from objdisc.data.images import ImageRecord, check_decode_failure_rate
from objdisc.data.sources import ImageListing
from objdisc.inference.cluster_names import get_reported_names
from objdisc.inference.detections import Detections
from objdisc.inference.detector import Detector
from objdisc.inference.writers import PredictionSummary, PredictionWriter
from objdisc.models.image_batch import BatchItem, ImageBatch, ImageLoader
from objdisc.progress import ProgressCallback
from objdisc.storage.paths import StoragePath
from objdisc.structures.detections import DetectionBatch, ThresholdedDetections


def predict_images(
    detector_path: StoragePath,
    listing: ImageListing,
    writer: PredictionWriter,
    threshold: float | None,
    device: str | None,
    progress: ProgressCallback,
) -> PredictionSummary:
    """Detect objects in the images of `listing`, and write the requested outputs.

    Args:
        detector_path: a finished run or a detector directory.
        threshold: if None, drawn images and YOLO labels use the detector's thresholds, and the other files hold all
            detections, as mAP needs.
        device: None selects the GPU if there is one.
    """
    configure_malloc()
    detector = Detector.load(detector_path, device)
    cluster_names = get_reported_names(detector.metadata)
    classes = OutputClasses.from_clusters(cluster_names, writer.class_order)
    images = listing.images
    stems = make_unique_stems(images) if writer.image_directory else []

    def draw_image(item: BatchItem, confident: DetectionBatch) -> None:
        is_full_size = item.image.image.size == item.image.original_size
        image = item.image.image if is_full_size else images[item.index].read()
        writer.write_image(image, Detections.from_batch(confident, cluster_names.__getitem__), stems[item.index])

    detections, decode_errors = detect_objects(
        detector, images, threshold, progress, draw_image if writer.image_directory else None
    )
    return writer.write_detections(detections, listing, decode_errors, cluster_names, classes)


def detect_objects(
    detector: Detector,
    images: Sequence[ImageRecord],
    threshold: float | None,
    progress: ProgressCallback,
    process_image: Callable[[BatchItem, DetectionBatch], None] | None = None,
) -> tuple[ThresholdedDetections, dict[str, str]]:
    """Apply `Detector.predict_with_thresholds` to image files, or raise `InputError` if most are unreadable.

    Args:
        process_image: receives each decoded image and its confident detections, possibly in several threads.

    Returns:
        The detections, and the reason why each unreadable image is skipped, by image id.
    """

    def predict_batch(batch: ImageBatch) -> tuple[int, ThresholdedDetections]:
        detections = detector.predict_with_thresholds(batch, threshold)
        if process_image:
            for item in batch.items:
                process_image(item, detections.select_confident(item.index))
        return batch.items[-1].index + 1, detections

    loader = ImageLoader(images, detector.input_spec)
    batches = []
    for completed_count, detections in loader.map_batches(predict_batch):
        batches.append(detections)
        progress(completed_count, len(images))
    check_decode_failure_rate(len(images), loader.skip_reasons)
    return ThresholdedDetections.concatenate(batches), loader.skip_reasons

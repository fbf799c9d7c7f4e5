"""Downscaled copies of a run's images. The page shows them whole, and crops regions from them."""

import math
from collections.abc import Mapping

from objdisc.data.images import ImageRecord, save_jpeg
from objdisc.data.sources import mark_as_generated
from objdisc.progress import ProgressCallback
from objdisc.report.thumbnails import JPEG_QUALITY, decode_downscaled
from objdisc.storage.files import DECODE_THREAD_COUNT, map_in_threads
from objdisc.storage.paths import StoragePath
from objdisc.storage.records import Record
from objdisc.structures.arrays import sample_evenly

MAX_PREVIEW_COUNT = 10_000
MAX_PREVIEW_SIZE = 1024  # of the long side
MAX_FULL_SIZE_COUNT = 2500  # more previews share the pixel count of this many
IMAGE_BATCH_SIZE = 256


class PreviewIndex(Record):
    """The marker of a directory of previews."""

    original_sizes: dict[int, tuple[int, int]] = {}  # width and height, by the index of each image with a preview


def compute_preview_size(preview_count: int) -> int:
    """Return the maximum long side of each of `preview_count` previews."""
    return int(MAX_PREVIEW_SIZE * math.sqrt(MAX_FULL_SIZE_COUNT / max(preview_count, MAX_FULL_SIZE_COUNT)))


def write_previews(
    images: Mapping[int, ImageRecord], output_directory: StoragePath, progress: ProgressCallback
) -> PreviewIndex:
    """Write `INDEX.jpg` for each of `images`, or for an evenly spaced sample of `MAX_PREVIEW_COUNT`."""
    all_indices = list(images)
    image_indices = [all_indices[index] for index in sample_evenly(len(all_indices), MAX_PREVIEW_COUNT)]
    preview_size = compute_preview_size(len(image_indices))
    original_sizes = {}

    def write_preview(image_index: int) -> None:
        decoded = decode_downscaled(images[image_index], preview_size)
        if decoded is not None:
            save_jpeg(decoded.image, output_directory / f"{image_index}.jpg", JPEG_QUALITY)
            original_sizes[image_index] = decoded.original_size

    mark_as_generated(output_directory)
    for start in range(0, len(image_indices), IMAGE_BATCH_SIZE):
        progress(start, len(image_indices))
        map_in_threads(write_preview, image_indices[start : start + IMAGE_BATCH_SIZE], DECODE_THREAD_COUNT)
    return PreviewIndex(original_sizes=dict(sorted(original_sizes.items())))

"""Each cluster's sprite sheet, a row of its exemplars' crops. One file per crop would be too many."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import Image

from objdisc.data.images import DecodedImage, ImageRecord, UnreadableImageError, save_jpeg
from objdisc.report.exemplars import ClusterExemplars
from objdisc.storage.files import DECODE_THREAD_COUNT, map_in_threads
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import Array

CROP_SIZE = 128
MAX_SOURCE_SIZE = 1280
CROP_CONTEXT_RATIO = 1.15  # of a crop's side to its box's long side
JPEG_QUALITY = 75
_DIMMING_LOOKUP_TABLE = [value * 2 // 5 for value in range(256)] * 3


def write_sprite_sheets(
    exemplars_by_cluster: Mapping[int, ClusterExemplars], images: Sequence[ImageRecord], output_directory: StoragePath
) -> None:
    """Write `ID-crops.jpg` for each cluster, decoding each image once."""
    sheets = {}
    cluster_ids_by_image: dict[int, set[int]] = defaultdict(set)
    for cluster_id, exemplars in exemplars_by_cluster.items():
        sheets[cluster_id] = Image.new("RGB", (CROP_SIZE * max(1, len(exemplars.image_indices)), CROP_SIZE))
        for image_index in exemplars.image_indices.tolist():
            cluster_ids_by_image[image_index].add(cluster_id)

    def paste_crops(image_index: int) -> None:
        decoded = decode_downscaled(images[image_index], MAX_SOURCE_SIZE)
        if decoded is None:  # its crops stay black
            return
        scale = max(decoded.image.size) / max(decoded.original_size)
        for cluster_id in cluster_ids_by_image[image_index]:
            exemplars = exemplars_by_cluster[cluster_id]
            for index in np.flatnonzero(exemplars.image_indices == image_index).tolist():
                crop = _render_crop(decoded.image, exemplars.boxes[index] * scale)
                sheets[cluster_id].paste(crop, (index * CROP_SIZE, 0))

    def save_sheet(cluster_id: int) -> None:
        save_jpeg(sheets[cluster_id], output_directory / f"{cluster_id}-crops.jpg", JPEG_QUALITY)

    map_in_threads(paste_crops, cluster_ids_by_image, DECODE_THREAD_COUNT)
    map_in_threads(save_sheet, exemplars_by_cluster)


def decode_downscaled(record: ImageRecord, max_size: int) -> DecodedImage | None:
    """Decode an image with a long side of at most `max_size`. Return None if it has changed since it was located."""
    try:
        decoded = record.decode(max_size * 2 // 3)
    except FileNotFoundError, UnreadableImageError:
        return None
    decoded.image.thumbnail((max_size, max_size))
    return decoded


def _render_crop(image: Image.Image, box: Array) -> Image.Image:
    """Return a square crop around `box`, dimmed outside the box."""
    center = (box[:2] + box[2:]) / 2
    half_side = max(2, (box[2:] - box[:2]).max() * CROP_CONTEXT_RATIO / 2)
    square = np.concatenate([center - half_side, center + half_side]).round()
    crop = image.crop(tuple(square.tolist())).resize((CROP_SIZE, CROP_SIZE), Image.Resampling.BILINEAR, reducing_gap=2)
    box_in_crop = (box - np.tile(square[:2], 2)) * CROP_SIZE / np.tile(square[2:] - square[:2], 2)
    pixel_box = box_in_crop.round().astype(int).tolist()
    thumbnail = crop.point(_DIMMING_LOOKUP_TABLE)
    thumbnail.paste(crop.crop(pixel_box), pixel_box[:2])
    return thumbnail

"""Reducing images with more than 8 bits per channel to 8 bits."""

import sys

import numpy as np
from PIL import Image, ImageFile, ImageOps

from objdisc.structures.arrays import Array

_MIN_FULL_SCALE_SPAN = 2**15  # a 16-bit image that spans this much is not stretched
_OUTLIER_FRACTION = 0.01  # of the values, at most, at each end
_OBJECT_BLOCK_SIZE = 4  # in pixels; a block that is bright or dark throughout is an object and no outlier
_OUTLIER_MARGIN = 0.5  # an outlier's minimum distance from the range of the other values, relative to that range

# Pillow decodes only the high byte of 16-bit color. Decoding with the opposite byte order gives the low byte.
_OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTE_RAW_MODES = {
    f"{mode};16{byte_order}": f"{mode};16{opposite_order}"
    for mode in ("RGB", "RGBX", "RGBA", "R", "G", "B", "A")
    for byte_order, opposite_order in _OPPOSITE_BYTE_ORDERS.items()
} | {"LA;16B": "ARGB"}  # which puts the low byte of L into the red channel


def decode_low_bytes(raw_image: Image.Image) -> Array | None:
    """Return the upright [H, W, 3] low bytes of a 16-bit color file that is not yet loaded, and otherwise None."""
    if not isinstance(raw_image, ImageFile.ImageFile) or not raw_image.tile or not raw_image.fp or raw_image.tell():
        return None
    raw_modes = {_get_raw_mode(tile) for tile in raw_image.tile}
    if not raw_modes <= _LOW_BYTE_RAW_MODES.keys():
        return None
    with Image.open(raw_image.fp, formats=[str(raw_image.format)]) as image:
        image.tile = [_select_low_bytes(tile) for tile in image.tile]
        return np.asarray(ImageOps.exif_transpose(image))[..., [0, 0, 0] if "LA;16B" in raw_modes else [0, 1, 2]]


def reduce_to_8_bits(image: Image.Image, low_bytes: Array | None) -> Image.Image:
    """Map the range that a 16-bit or 32-bit image uses to 0..255. An 8-bit image is returned as it is.

    Sensors of 10 to 14 bits, and thermal ones, use a small part of 16 bits. All channels share one range.

    Args:
        low_bytes: The result of `decode_low_bytes`.
    """
    if image.mode in ("I", "F"):  # these modes have no standard range
        values = np.asarray(image, np.float64)
        is_finite = np.isfinite(values)
        values = np.where(is_finite, values, values[is_finite].min() if is_finite.any() else 0)
        return Image.fromarray(_stretch_values(values, *_find_used_range(values)))
    if image.mode.startswith("I;16"):
        values = np.asarray(image)
        stretched_values = _stretch_16_bit_values(values)
        return Image.fromarray((values // 257).astype(np.uint8) if stretched_values is None else stretched_values)
    if low_bytes is None:
        return image
    high_bytes = np.asarray(image)
    stretched_values = _stretch_16_bit_values(high_bytes[..., :3].astype(np.uint16) << 8 | low_bytes)
    return image if stretched_values is None else Image.fromarray(np.dstack([stretched_values, high_bytes[..., 3:]]))


def _get_raw_mode(tile: ImageFile._Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _select_low_bytes(tile: ImageFile._Tile) -> ImageFile._Tile:
    raw_mode = _LOW_BYTE_RAW_MODES[_get_raw_mode(tile)]
    return tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)


def _stretch_16_bit_values(values: Array) -> Array | None:
    """Return None if the full 16-bit scale suits `values`: they span most of it, are constant, or came from 8 bits."""
    if not (values % 257).any():
        return None
    low, high = _find_used_range(values)
    return _stretch_values(values, low, high) if 0 < high - low < _MIN_FULL_SCALE_SPAN else None


def _stretch_values(values: Array, low: float, high: float) -> Array:
    scaled_values = (values - low) * 255 / (high - low or 1)
    return np.asarray(scaled_values.clip(0, 255).round(), np.uint8)


def _find_used_range(values: Array) -> tuple[float, float]:
    """Return the minimum and maximum of [H, W] or [H, W, C] values, without hot and dead pixels."""
    low, high = np.quantile(values, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION]).tolist()
    size = _OBJECT_BLOCK_SIZE
    height, width = (length - length % size for length in values.shape[:2])
    if height and width:
        blocks = np.stack([values[y:height:size, x:width:size] for y in range(size) for x in range(size)])
        low = min(low, float(blocks.max(axis=0).min()))
        high = max(high, float(blocks.min(axis=0).max()))
    margin = _OUTLIER_MARGIN * (high - low)
    inliers = values[(values >= low - margin) & (values <= high + margin)] if margin else values
    return float(inliers.min()), float(inliers.max())

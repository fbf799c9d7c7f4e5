"""Image files and their decoding."""

import io
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from objdisc.data.bit_depth import decode_low_bytes, reduce_to_8_bits
from objdisc.errors import InputError, format_cause
from objdisc.storage.files import atomic_write
from objdisc.storage.hashing import KeyRecord
from objdisc.storage.paths import StoragePath, parse_path
from objdisc.structures.arrays import Array

MAX_FILE_BYTES = 500 * 10**6
MAX_PIXELS = 150 * 10**6
_DECODER_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF")  # by content, whatever the suffix
_DECODER_ERRORS = (OSError, EOFError, ValueError, SyntaxError, RuntimeError, TypeError, IndexError, struct.error)
_AXIS_SWAPPING_ORIENTATIONS = (5, 6, 7, 8)  # EXIF values

type ImageInput = str | os.PathLike[str] | Image.Image | Array

# Without thumbnails, `draft` cannot select one, which may be older than the image.
pillow_heif.register_heif_opener(thumbnails=False)


class UnreadableImageError(InputError):
    """A file that has an image suffix cannot be decoded."""


@dataclass(frozen=True)
class DecodedImage:
    """An upright RGB image. It may be smaller than `original_size`, to which box coordinates refer."""

    image: Image.Image
    original_size: tuple[int, int]  # width, height

    def crop(self, box: Sequence[float], size: int, resample: Image.Resampling) -> Image.Image:
        """Return the content of `box`, resized to `size` x `size`."""
        return self.image.resize((size, size), resample, tuple(self.scale_boxes(box)))

    def scale_boxes(self, boxes: Sequence[float] | Array) -> Array:
        """Convert [..., 4] boxes from original pixels to pixels of `image`, and clip them to its size."""
        return np.asarray(np.minimum(np.divide(boxes, self.original_size * 2), 1) * (self.image.size * 2))


class FileVersion(NamedTuple):
    """One version of a file, as a listing describes it."""

    path: str
    size: int
    modified_ns: int


@dataclass(frozen=True, slots=True)
class ImageRecord:
    """An image file as it was when it was listed."""

    id: str
    path: str  # absolute path or URI
    size: int  # in bytes
    modified_ns: int
    origin: FileVersion | None = None  # the file in which an `ImageCatalog` first saw this content

    @classmethod
    def from_path(cls, path: StoragePath, image_id: str) -> Self:
        """Build the record of an existing file."""
        stat = path.stat()
        return cls(image_id, str(path.resolve()), stat.st_size, stat.st_mtime_ns)

    @property
    def name(self) -> str:
        """The display name: the id, or the file name if the id is an integer."""
        return escape_path(parse_path(self.path).name) if self.id.isdigit() else self.id

    @property
    def version(self) -> FileVersion:
        return FileVersion(self.path, self.size, self.modified_ns)

    @property
    def identity(self) -> FileVersion:
        """What identifies the image in stored work. It survives a move only if a catalog has set `origin`."""
        return self.origin or self.version

    def read(self) -> Image.Image:
        """Decode the image at full size, as upright RGB."""
        with self.open() as raw_image:
            return to_upright_rgb(raw_image)

    def decode(self, min_long_side: int | None) -> DecodedImage:
        """Decode the image. A JPEG is reduced by 2, 4 or 8 if its long side keeps `min_long_side` pixels.

        With `min_long_side=None`, every image keeps its full size.
        """
        with self.open() as raw_image:
            width, height = raw_image.size
            if min_long_side is not None:
                long_side = max(width, height)
                min_size = max(1, min_long_side * width // long_side), max(1, min_long_side * height // long_side)
                raw_image.draft(None, min_size)
            is_reduced = raw_image.size != (width, height)
            image = to_upright_rgb(raw_image)
            if not is_reduced:
                return DecodedImage(image, image.size)
            swaps_axes = raw_image.getexif().get(ExifTags.Base.Orientation) in _AXIS_SWAPPING_ORIENTATIONS
            return DecodedImage(image, (height, width) if swaps_axes else (width, height))

    @contextmanager
    def open(self) -> Iterator[Image.Image]:
        """Yield the image before decoding. A decoding error in the block becomes an `UnreadableImageError`."""
        if self.size > MAX_FILE_BYTES:
            raise self._make_error(f"the file exceeds the limit of {MAX_FILE_BYTES // 10**6} MB")
        try:
            content = parse_path(self.path).read_bytes()  # any other error here is a storage error, not a bad image
        except PermissionError as error:
            raise self._make_error(error.strerror) from error
        try:
            with Image.open(io.BytesIO(content), formats=_DECODER_FORMATS) as raw_image:
                if raw_image.width * raw_image.height > MAX_PIXELS:
                    raise Image.DecompressionBombError
                yield raw_image
        except Image.DecompressionBombError as error:
            raise self._make_error(f"it exceeds the limit of {MAX_PIXELS // 10**6} megapixels") from error
        except UnidentifiedImageError as error:
            raise self._make_error("its format is unknown" if content else "it is empty") from error
        except _DECODER_ERRORS as error:
            raise self._make_error(format_cause(error)) from error

    def to_key_record(self) -> KeyRecord:
        """Return the values that identify this image in a cache key."""
        path, size, modified_ns = self.identity
        return KeyRecord("ImageFile", id=self.id, path=path, size=size, modified_ns=modified_ns)

    def _make_error(self, cause: object) -> UnreadableImageError:
        return UnreadableImageError(f"cannot read the image {escape_path(self.path)}: {cause}")


def load_image(image: ImageInput, min_long_side: int | None = None) -> DecodedImage:
    """Convert a path, a URI, a Pillow image or a uint8 array to upright RGB.

    `min_long_side` applies only to files, as in `ImageRecord.decode`.
    """
    if isinstance(image, str | os.PathLike):
        return ImageRecord.from_path(parse_path(image), "").decode(min_long_side)
    rgb_image = to_upright_rgb(image if isinstance(image, Image.Image) else _convert_array(np.asarray(image)))
    return DecodedImage(rgb_image, rgb_image.size)


def to_upright_rgb(raw_image: Image.Image) -> Image.Image:
    """Convert to 8-bit RGB, with the EXIF orientation applied and any transparency composited on white."""
    low_bytes = decode_low_bytes(raw_image)
    image = reduce_to_8_bits(ImageOps.exif_transpose(raw_image), low_bytes)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def has_image_header(path: Path) -> bool:
    """Return whether a local file starts like an image of a format that is read."""
    try:
        with Image.open(path, formats=_DECODER_FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except _DECODER_ERRORS:
        return False


def save_jpeg(image: Image.Image, path: StoragePath, quality: int = 85) -> None:
    """Write `image` as a JPEG file atomically."""
    with atomic_write(path) as temporary_path:
        image.save(temporary_path, "JPEG", quality=quality)


def encode_image(image: Image.Image, image_format: str) -> bytes:
    """Return `image` as the content of a file in one of Pillow's formats."""
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return buffer.getvalue()


def escape_path(path: str) -> str:
    """Return `path` with backslash escapes for any bytes that are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def check_decode_failure_rate(image_count: int, skip_reasons: Mapping[str, str]) -> None:
    """Raise `InputError` if more than half of the images were skipped, which indicates a systematic fault."""
    if 2 * len(skip_reasons) > image_count:
        first_reason = next(iter(skip_reasons.values()))
        raise InputError(f"{len(skip_reasons)} of {image_count} images are unreadable; for example, {first_reason}")


def _convert_array(array: Array) -> Image.Image:
    has_image_shape = array.ndim >= 2 and array.size > 0 and array.shape[2:] in ((), (1,), (3,), (4,))
    if array.dtype != np.uint8 or not has_image_shape:
        raise InputError(
            f"an image array must be uint8 [height, width, 3] in RGB order, got {array.dtype} {list(array.shape)}"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)

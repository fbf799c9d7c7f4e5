"""The writers of the exported formats, and the `images` directory that they share."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePosixPath

from PIL import ExifTags, Image

from objdisc.data.annotations import ExportedImage
from objdisc.data.formats.coco import write_coco_splits
from objdisc.data.formats.voc import write_voc
from objdisc.data.formats.yolo import write_yolo
from objdisc.data.image_metadata import strip_jpeg_metadata, strip_png_metadata
from objdisc.data.images import ImageRecord, save_jpeg
from objdisc.storage.files import atomic_write, write_bytes
from objdisc.storage.paths import StoragePath, parse_path

type DatasetWriter = Callable[[Sequence[ExportedImage], Mapping[int, str], StoragePath], None]

DATASET_WRITERS: dict[str, DatasetWriter] = {"coco": write_coco_splits, "yolo": write_yolo, "voc": write_voc}
MAX_STEM_BYTES = 200  # leaves room in a file name for a counter and a suffix
MAX_JPEG_SIDE = 65500
JPEG_QUALITY = 95
# Pillow reports a JPEG as MPO if it has further images, such as a preview or a depth map.
_STRIPPERS_BY_FORMAT = {
    "JPEG": (".jpg", strip_jpeg_metadata),
    "MPO": (".jpg", strip_jpeg_metadata),
    "PNG": (".png", strip_png_metadata),
}
_TRANSPOSING_ORIENTATIONS = range(2, 9)  # EXIF values


def make_unique_stems(images: Sequence[ImageRecord]) -> list[str]:
    """Return a file stem for each image that is valid and distinct on Windows and macOS too."""
    used_stems: set[str] = set()
    stems = []
    for image in images:
        name = re.sub(r'[/\\<>:"|?*\x00-\x1f]', "_", str(PurePosixPath(image.name).with_suffix("")))
        name = name.encode()[-MAX_STEM_BYTES:].decode(errors="ignore")
        base_stem = re.sub(r"\A\s|\s\Z|[\x85\u2028\u2029]", "_", name)  # the lists of a split have one stem per line
        stem = base_stem
        counter = 1
        while stem.casefold() in used_stems:
            counter += 1
            stem = f"{base_stem}_{counter}"
        used_stems.add(stem.casefold())
        stems.append(stem)
    return stems


def export_image(record: ImageRecord, directory: StoragePath, stem: str) -> tuple[str, tuple[int, int]]:
    """Write an image into `directory/images` without its metadata.

    The pixels are copied as they are encoded, unless other tools might decode them differently from objdisc.

    Returns:
        The suffix of the written file, and its width and height.
    """
    with record.open() as raw_image:
        stripper = _STRIPPERS_BY_FORMAT.get(str(raw_image.format))
        is_copied = stripper is not None and _is_decoded_as_stored(raw_image)
        size = raw_image.size
    if stripper and is_copied:
        suffix, strip_metadata = stripper
        content = strip_metadata(parse_path(record.path).read_bytes())
        if content:
            write_bytes(directory / f"images/{stem}{suffix}", content)
            return suffix, size
    image = record.read()
    image.info.clear()  # Pillow would save the source's comment and XMP
    if max(image.size) <= MAX_JPEG_SIDE:
        save_jpeg(image, directory / f"images/{stem}.jpg", JPEG_QUALITY)
        return ".jpg", image.size
    with atomic_write(directory / f"images/{stem}.png") as temporary_path:
        image.save(temporary_path, "PNG")
    return ".png", image.size


def _is_decoded_as_stored(raw_image: Image.Image) -> bool:
    """Return whether an opened JPEG or PNG image is upright and opaque, with RGB or gray samples of up to 8 bits."""
    has_deep_samples = any(";16" in str(tile.args) for tile in getattr(raw_image, "tile", ()))  # its mode may be RGB
    return (
        raw_image.mode in ("RGB", "L")
        and not has_deep_samples
        and raw_image.getexif().get(ExifTags.Base.Orientation) not in _TRANSPOSING_ORIENTATIONS
        and not raw_image.has_transparency_data
    )

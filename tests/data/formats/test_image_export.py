"""`export_image`: the same pixels as objdisc saw, and no metadata."""

import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from objdisc.data.formats.datasets import MAX_JPEG_SIDE, export_image
from objdisc.data.images import ImageRecord

GRADIENT = Image.linear_gradient("L").resize((40, 30)).convert("RGB")


def save_with_metadata(path, image=GRADIENT, orientation=1, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    exif[ExifTags.Base.Artist] = "secret"
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "secret"}
    image.save(path, exif=exif.tobytes(), comment=b"secret", xmp=b"<x>secret</x>", **options)
    return ImageRecord.from_path(path, "a")


def export_and_compare(record, directory, tolerance):
    """Export an image, check its pixels and metadata, and return its suffix."""
    suffix, size = export_image(record, directory, "b")
    path = directory / f"images/b{suffix}"
    assert b"secret" not in path.read_bytes()
    with Image.open(path) as exported:
        assert exported.size == size
        assert not exported.getexif()
        assert getattr(exported, "n_frames", 1) == 1
        np.testing.assert_allclose(np.float32(exported.convert("RGB")), record.read(), atol=tolerance)
    return suffix


@pytest.mark.parametrize(
    ("file_name", "options", "expected_suffix"),
    [
        ("a.JPEG", {}, ".jpg"),
        ("a.jpg", {"orientation": 0}, ".jpg"),
        ("a.jpg", {"format": "MPO", "save_all": True, "append_images": [GRADIENT.rotate(90)]}, ".jpg"),
        ("a.jpg", {"format": "PNG"}, ".png"),
        ("a.png", {"save_all": True, "append_images": [GRADIENT.rotate(90)]}, ".png"),
    ],
)
def test_portable_image_keeps_its_exact_pixels(tmp_path, file_name, options, expected_suffix):
    noise = Image.effect_noise((40, 30), 60).convert("RGB")
    record = save_with_metadata(tmp_path / file_name, noise, **options)

    assert export_and_compare(record, tmp_path, tolerance=0) == expected_suffix


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".avif", ".gif"])
def test_rotated_or_unportable_image_is_converted(tmp_path, suffix):
    record = save_with_metadata(tmp_path / f"a{suffix}", orientation=6)

    assert export_and_compare(record, tmp_path, tolerance=4) == ".jpg"


@pytest.mark.parametrize("mode", ["RGBA", "P", "I;16"])
def test_png_that_tools_decode_differently_is_converted(tmp_path, mode):
    record = save_with_metadata(tmp_path / "a.png", GRADIENT.convert("L").convert(mode))

    assert export_and_compare(record, tmp_path, tolerance=4) == ".jpg"


def test_16_bit_color_png_is_converted(tmp_path):
    rows = b"".join(b"\0" + (row * np.uint16(16)).astype(">u2").tobytes() for row in np.array(GRADIENT))
    chunks = [b"IHDR" + struct.pack(">IIB4B", 40, 30, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    content = b"".join((len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + content)

    assert export_and_compare(ImageRecord.from_path(tmp_path / "a.png", "a"), tmp_path, tolerance=4) == ".jpg"


def test_image_too_wide_for_jpeg_is_converted_to_png(tmp_path):
    record = save_with_metadata(tmp_path / "a.tif", GRADIENT.resize((MAX_JPEG_SIDE + 1, 1)))

    assert export_and_compare(record, tmp_path, tolerance=0) == ".png"

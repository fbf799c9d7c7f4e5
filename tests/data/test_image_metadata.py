import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from objdisc.data.image_metadata import strip_jpeg_metadata, strip_png_metadata

ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8))


def encode_image(image_format, image=IMAGE, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def make_segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


@pytest.mark.parametrize(
    "options",
    [{}, {"progressive": True}, {"restart_marker_blocks": 1}, {"keep_rgb": True}, {"icc_profile": ICC_PROFILE}],
    ids=lambda options: "".join(options),
)
def test_jpeg_loses_exactly_its_metadata(options):
    expected = encode_image("JPEG", **options)
    thumbnail = encode_image("JPEG")
    segments = [
        make_segment(0xE0, b"JFXX\0\x10" + thumbnail),
        make_segment(0xE1, b"Exif\0\0" + thumbnail),
        make_segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0secret"),
        make_segment(0xE2, b"MPF\0secret"),
        make_segment(0xEB, b"JP secret"),
        make_segment(0xED, b"Photoshop 3.0\0secret"),
        make_segment(0xFE, b"secret"),
    ]
    metadata = b"".join(segments)
    last_scan = expected.rindex(b"\xff\xda")
    parts = [expected[:2], metadata, b"padding\xff", expected[2:last_scan], metadata, expected[last_scan:-2], metadata]

    assert strip_jpeg_metadata(b"".join([*parts, expected[-2:], thumbnail, b"ftypmp42"])) == expected


def test_jfif_header_loses_its_thumbnail():
    expected = encode_image("JPEG")
    header = make_segment(0xE0, expected[6:18] + b"\x02\x01secret")

    assert strip_jpeg_metadata(expected[:2] + header + expected[20:]) == expected


@pytest.mark.parametrize("options", [{}, {"icc_profile": ICC_PROFILE}, {"transparency": (0, 0, 0)}], ids="".join)
def test_png_loses_exactly_its_metadata(options):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Author", "secret")
    chunks.add_text("Comment", "secret", zip=True)
    chunks.add_itxt("XML:com.adobe.xmp", "secret")
    chunks.add(b"prIv", b"secret", after_idat=True)
    content = encode_image("PNG", pnginfo=chunks, exif=b"Exif\0\0secret", **options)

    assert strip_png_metadata(content + b"secret") == encode_image("PNG", **options)


@pytest.mark.parametrize(("image_format", "strip"), [("JPEG", strip_jpeg_metadata), ("PNG", strip_png_metadata)])
def test_truncated_file_gives_none(image_format, strip):
    content = encode_image(image_format, IMAGE.resize((4, 4)))

    assert {strip(content[:length]) for length in range(len(content))} == {None}

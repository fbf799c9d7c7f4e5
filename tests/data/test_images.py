import struct
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from objdisc.data.images import ImageRecord, UnreadableImageError, check_decode_failure_rate, load_image
from objdisc.errors import InputError
from objdisc.storage.files import copy_path, write_bytes
from support.builders import save_image


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def read_image(path):
    return ImageRecord.from_path(path, path.name).read()


def test_read_applies_exif_orientation(tmp_path):
    assert read_image(save_image(tmp_path / "a.jpg", size=(40, 30), exif=make_exif(6))).size == (30, 40)


@pytest.mark.parametrize("suffix", [".heic", ".avif", ".jfif"])
@pytest.mark.parametrize(("orientation", "size", "red_pixel"), [(2, (64, 32), (60, 4)), (6, (32, 64), (28, 4))])
def test_decode_applies_orientation_once_in_each_format(tmp_path, suffix, orientation, size, red_pixel):
    image = Image.new("RGB", (64, 32), "blue")
    image.paste("red", (0, 0, 16, 16))
    image.save(tmp_path / f"a{suffix}", exif=make_exif(orientation).tobytes())

    decoded = load_image(tmp_path / f"a{suffix}", min_long_side=64)

    assert decoded.original_size == decoded.image.size == size
    assert decoded.image.getpixel(red_pixel) == pytest.approx((255, 0, 0), abs=20)


def test_read_takes_first_frame_of_animation(tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "a.gif", append_images=[Image.new("RGB", (8, 8), "blue")])

    assert read_image(tmp_path / "a.gif").getpixel((0, 0)) == (255, 0, 0)


@pytest.mark.parametrize("file_name", ["a.heic", "a.avif", "a.gif"])
def test_truncated_file_is_unreadable_in_each_format(tmp_path, file_name):
    path = save_image(tmp_path / file_name)
    path.write_bytes(path.read_bytes()[:-30])

    with pytest.raises(UnreadableImageError, match=file_name):
        read_image(path)


def test_read_scales_16_bit_gray_to_8_bits(tmp_path):
    Image.fromarray(np.full((4, 4), 100 * 257, dtype=np.uint16)).save(tmp_path / "a.png")

    assert read_image(tmp_path / "a.png").getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize(
    ("file_name", "mode", "stored_value", "expected_rgb"),
    [
        ("gray.png", "L", 100, (100, 100, 100)),
        ("bilevel.bmp", "1", 1, (255, 255, 255)),
        ("cmyk.TIF", "CMYK", (0, 255, 255, 0), (255, 0, 0)),
        ("cmyk.jpg", "CMYK", (255, 0, 0, 0), (0, 255, 255)),
        ("transparent.png", "RGBA", (0, 0, 255, 0), (255, 255, 255)),
        ("transparent.webp", "RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("translucent.png", "LA", (0, 128), (127, 127, 127)),
        ("16-bit.tiff", "I;16B", 0x6464, (100, 100, 100)),
    ],
)
def test_read_converts_mode_to_rgb(tmp_path, file_name, mode, stored_value, expected_rgb):
    Image.new(mode, (8, 8), stored_value).save(tmp_path / file_name)

    assert read_image(tmp_path / file_name).getpixel((3, 3)) == pytest.approx(expected_rgb, abs=2)


@pytest.mark.parametrize("values", [np.float32([[0, 0.2, 1]]), np.int32([[1000, 1200, 2000]])])
def test_read_normalizes_32_bit_images_to_their_range(tmp_path, values):
    Image.fromarray(values).save(tmp_path / "a.tif")

    assert np.asarray(read_image(tmp_path / "a.tif"))[0, :, 0].tolist() == [0, 51, 255]


def test_truncated_image_error_names_the_file(tmp_path):
    path = save_image(tmp_path / "truncated.jpg", size=(400, 300))
    path.write_bytes(path.read_bytes()[:900])

    with pytest.raises(UnreadableImageError, match=r"truncated\.jpg"):
        read_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side_length", [12_500, 60_000])
def test_pixel_limit_is_checked_from_the_header(tmp_path, side_length):
    path = save_image(tmp_path / "a.bmp")
    content = bytearray(path.read_bytes())
    content[18:26] = struct.pack("<ii", side_length, side_length)
    path.write_bytes(content)

    with pytest.raises(UnreadableImageError, match="limit of 150 megapixels"):
        read_image(path)


def test_file_size_limit_is_checked_before_opening():
    with pytest.raises(UnreadableImageError, match="limit of 500 MB"):
        ImageRecord("1", "/no/such/1.tif", 10**9, 0).read()


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "TIFF"]), st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255))))
@example(image_format="JPEG", byte_edits=[(44, 1)])  # Pillow raises IndexError for this EXIF block
def test_corrupt_file_decodes_or_raises_unreadable(tmp_path_factory, image_format, byte_edits):
    path = save_image(tmp_path_factory.mktemp("corrupt") / "a.jpg", format=image_format, exif=make_exif(6))
    content = bytearray(path.read_bytes())
    for offset, value in byte_edits:
        content[offset % len(content)] = value
    path.write_bytes(content)

    with suppress(UnreadableImageError):
        assert read_image(path).mode == "RGB"


def test_storage_error_is_distinct_from_unreadable_image(storage_directory, tmp_path):
    path = storage_directory / "a.jpg"
    copy_path(save_image(tmp_path / "a.jpg"), path)
    record = ImageRecord.from_path(path, "a.jpg")

    write_bytes(path, b"text")
    with pytest.raises(UnreadableImageError, match="format is unknown"):
        record.read()

    path.unlink(missing_ok=False)
    with pytest.raises(FileNotFoundError):
        record.read()


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_reduced_jpeg_keeps_original_coordinates(tmp_path, orientation):
    gradient = Image.linear_gradient("L").resize((801, 400)).convert("RGB")
    gradient.save(tmp_path / "a.jpg", exif=make_exif(orientation))
    record = ImageRecord.from_path(tmp_path / "a.jpg", "a.jpg")
    full_image = record.read()
    box = (40, 100, 400, 400)

    decoded = record.decode(min_long_side=150)

    assert decoded.original_size == full_image.size
    assert max(decoded.image.size) == 201
    actual_crop = decoded.crop(box, 8, Image.Resampling.BOX)
    expected_crop = full_image.resize((8, 8), Image.Resampling.BOX, box)
    np.testing.assert_allclose(np.asarray(actual_crop, float), np.asarray(expected_crop, float), atol=3)


def test_load_image_gives_same_pixels_for_each_input_type(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")

    for image_input in (pixels, Image.fromarray(pixels), tmp_path / "a.png", str(tmp_path / "a.png")):
        decoded = load_image(image_input)
        assert decoded.original_size == (40, 30)
        np.testing.assert_array_equal(decoded.image, pixels)


def test_load_image_reduces_jpeg_only_on_request(tmp_path):
    path = save_image(tmp_path / "a.jpg", size=(800, 400))

    assert load_image(path).image.size == (800, 400)
    assert load_image(path, min_long_side=150).image.size == (200, 100)


@pytest.mark.parametrize("shape", [(9, 7), (9, 7, 1), (9, 7, 4)])
def test_load_image_accepts_gray_and_rgba_arrays(shape):
    image = load_image(np.full(shape, 255, np.uint8)).image

    assert (image.mode, image.size) == ("RGB", (7, 9))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((9, 9, 3), float), ((3, 9, 9), np.uint8), ((0, 9, 3), np.uint8), ((9,), np.uint8)]
)
def test_load_image_rejects_invalid_arrays(shape, dtype):
    with pytest.raises(InputError, match="must be uint8"):
        load_image(np.zeros(shape, dtype))


def test_decode_failure_rate_may_not_exceed_half():
    skip_reasons = {"a": "first reason", "b": "second reason"}
    check_decode_failure_rate(4, skip_reasons)

    with pytest.raises(InputError, match=r"2 of 3 images are unreadable.*first reason"):
        check_decode_failure_rate(3, skip_reasons)

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from objdisc.data.images import load_image

PNG_COLOR_TYPES = {2: 4, 3: 2, 4: 6}  # by channel count


def make_gradient(low, high, dtype=np.uint16):
    return np.linspace(low, high, 40 * 60).round().reshape(40, 60).astype(dtype)


def read_gray(values):
    return np.asarray(load_image(Image.fromarray(values)).image)[..., 0]


def save_16_bit_png(path, values):
    """Write [H, W, C] values, which Pillow cannot."""
    height, width, channel_count = values.shape
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, PNG_COLOR_TYPES[channel_count], 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in values.astype(">u2"))),
        b"IEND",
    ]
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)
    return path


@pytest.mark.parametrize(("low", "high"), [(0, 255), (0, 1023), (0, 4095), (0, 16383), (7200, 7800)])
@pytest.mark.parametrize("file_name", ["a.png", "a.tif"])
def test_16_bit_image_is_mapped_by_its_used_range(tmp_path, file_name, low, high):
    values = make_gradient(low, high)
    Image.fromarray(values).save(tmp_path / file_name)

    actual = np.asarray(load_image(tmp_path / file_name).image)[..., 0]

    np.testing.assert_allclose(actual, (values - low) / (high - low) * 255, atol=0.51)


@pytest.mark.parametrize(
    "values",
    [make_gradient(5000, 60000), make_gradient(20, 90) * 257, make_gradient(0, 0), make_gradient(30000, 30000)],
    ids=["wide-range", "from-8-bits", "black", "constant"],
)
def test_16_bit_image_keeps_full_scale(values):
    np.testing.assert_array_equal(read_gray(values), values // 257)


@pytest.mark.parametrize("dtype", [np.uint16, np.float32])
def test_hot_and_dead_pixels_do_not_set_the_range(dtype):
    values = make_gradient(7200, 7800, dtype)
    expected = read_gray(values).copy()
    values[8:11, 8:11] = 65535
    expected[8:11, 8:11] = 255
    values[20, 20] = expected[20, 20] = 0

    np.testing.assert_array_equal(read_gray(values), expected)


def test_small_bright_object_is_no_outlier():
    values = np.tile(make_gradient(1000, 1010), (5, 5))
    values[10:18, 10:18] = 3000
    values[50:58, 10:18] = 3500

    actual = read_gray(values)

    assert (actual[14, 14], actual[54, 14], actual[-1, -1]) == (204, 255, 1)


def test_non_finite_values_do_not_set_the_range():
    assert read_gray(np.float32([[np.nan, 290, 292, 300]])).tolist() == [[0, 0, 51, 255]]


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        ([[4095, 819, 0], [0, 0, 1638]], [[255, 51, 0], [0, 0, 102]]),
        ([[7800, 7320, 7200, 65535], [7200, 7200, 7200, 0]], [[255, 51, 0], [255, 255, 255]]),
        ([[7200, 65535], [7320, 65535], [7800, 65535]], [[0, 0, 0], [51, 51, 51], [255, 255, 255]]),
        ([[60000, 30000, 1000]], [[234, 117, 3]]),
    ],
    ids=["rgb", "rgba", "gray-alpha", "wide-range"],
)
def test_16_bit_channels_share_one_range(tmp_path, pixels, expected):
    path = save_16_bit_png(tmp_path / "a.png", np.array([pixels]))

    assert np.asarray(load_image(path).image).tolist() == [expected]

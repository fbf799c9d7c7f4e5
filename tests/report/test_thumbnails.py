import numpy as np
import pytest
from PIL import ExifTags, Image

from objdisc.data.sources import list_images
from objdisc.report.exemplars import ClusterExemplars
from objdisc.report.thumbnails import write_sprite_sheets
from support.builders import save_image


def render_sheet(images, box, output_directory):
    """Return the sprite sheet of a cluster with one box, in the first image."""
    exemplars = ClusterExemplars(image_indices=np.array([0]), boxes=np.array([box]), typical_count=1, quality=1)
    write_sprite_sheets({7: exemplars}, images, output_directory)
    return list_images(output_directory / "7-crops.jpg")[0].read()


def test_crop_of_large_rotated_image_shows_its_box(tmp_path):
    box = (300, 2000, 900, 2300)
    upright_image = Image.new("RGB", (3000, 4000), "blue")
    upright_image.paste("red", box)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright_image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif)

    crop = render_sheet(list_images(tmp_path), box, tmp_path)

    assert crop.getpixel((16, 64)) == pytest.approx((255, 0, 0), abs=20)
    assert crop.getpixel((112, 64)) == pytest.approx((255, 0, 0), abs=20)
    assert crop.getpixel((64, 10)) == pytest.approx((0, 0, 102), abs=20)  # dimmed


@pytest.mark.parametrize("size", [(1, 1), (30_000, 2), (2, 30_000)])
def test_tiny_or_thin_image_gives_square_thumbnails(tmp_path, size):
    sheet = render_sheet(list_images(save_image(tmp_path / "a.png", size)), (0, 0, *size), tmp_path)

    assert sheet.size == (128, 128)


def test_deleted_image_gives_black_thumbnails(tmp_path):
    images = list_images(save_image(tmp_path / "a.png"))
    (tmp_path / "a.png").unlink()

    assert render_sheet(images, (0, 0, 10, 10), tmp_path).getbbox() is None

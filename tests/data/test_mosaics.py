import itertools
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw

from objdisc.data.annotations import AnnotatedImage, Annotation
from objdisc.data.images import ImageRecord
from objdisc.data.mosaics import plan_mosaics
from objdisc.errors import InputError


def save_white_box_on_black(path, size, box):
    image = Image.new("RGB", size)
    x1, y1, x2, y2 = box
    ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), fill="white")
    image.save(path)
    return AnnotatedImage(ImageRecord.from_path(path, path.name), (Annotation("box", box),))


@pytest.mark.parametrize("seed", range(3))
def test_mosaic_boxes_match_rendered_objects(tmp_path, seed):
    images = [
        save_white_box_on_black(tmp_path / "landscape.png", (120, 80), (10, 20, 50, 70)),
        save_white_box_on_black(tmp_path / "portrait.png", (60, 100), (30, 10, 90, 40)),  # crosses the border
    ]

    samples, skip_reasons = plan_mosaics(images, count=6, grid_sizes=(1, 2, 3), seed=seed)

    assert list(skip_reasons) == [images[1].record.path]  # its box is clipped
    layouts = {(sample.grid_size, sample.is_portrait) for sample in samples}
    assert layouts == set(itertools.product((1, 2, 3), (False, True)))
    for sample in samples:
        box_mask = np.zeros((300, 300), dtype=bool)
        for annotation in sample.iterate_annotations():
            x1, y1, x2, y2 = (round(300 * coordinate) for coordinate in annotation.box)
            box_mask[y1:y2, x1:x2] = True
        white_mask = np.array(sample.render((300, 300)))[..., 0] > 127
        assert (white_mask & box_mask).sum() / (white_mask | box_mask).sum() > 0.93


def test_mosaic_without_visible_object_is_omitted(tmp_path):
    outside = save_white_box_on_black(tmp_path / "a.png", (50, 40), (60, 0, 70, 10))
    inside = save_white_box_on_black(tmp_path / "b.png", (50, 40), (0, 0, 10, 10))

    samples, _ = plan_mosaics([outside, inside], count=4, grid_sizes=(1,), seed=0)

    assert [sample.tiles[0].image for sample in samples] == [inside, inside]


def test_image_of_another_size_than_declared_is_skipped(tmp_path):
    image = save_white_box_on_black(tmp_path / "a.png", (50, 40), (0, 0, 10, 10))
    images = [replace(image, declared_size=(50.0, 40.0)), replace(image, declared_size=(40, 50))]

    samples, skip_reasons = plan_mosaics(images, count=2, grid_sizes=(1,), seed=0)

    assert {sample.tiles[0].image for sample in samples} == {images[0]}
    assert "it is 50x40, but its labels are for 40x50" in skip_reasons[image.record.path]
    with pytest.raises(InputError, match="most labels are bad"):
        plan_mosaics(images[1:], count=1, grid_sizes=(1,), seed=0)


def test_unreadable_image_is_skipped_with_reason(tmp_path):
    images = [save_white_box_on_black(tmp_path / name, (50, 40), (0, 0, 10, 10)) for name in ("a.png", "b.png")]
    (tmp_path / "b.png").write_bytes(b"")

    samples, skip_reasons = plan_mosaics(images, count=2, grid_sizes=(2,), seed=0)

    assert {tile.image for sample in samples for tile in sample.tiles} == {images[0]}
    assert skip_reasons == {images[1].record.path: f"cannot read the image {images[1].record.path}: it is empty"}
    with pytest.raises(InputError, match="1 of 1 images are unreadable"):
        plan_mosaics(images[1:], count=2, grid_sizes=(2,), seed=0)

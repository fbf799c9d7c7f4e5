import io

import pytest
from PIL import ExifTags, Image, ImageOps

from support.labels import BRICK, IMAGE, YOLO_LINE, check_files, encode_image, make_json

ROTATED_IMAGE = encode_image((80, 100), orientation=6)
STORED_BRICK = {"bbox": [10, 50, 20, 40]}  # fits only the stored pixels
LABEL_STUDIO = {"info": {"contributor": "Label Studio"}}


@pytest.mark.parametrize("orientation", range(2, 9))
def test_stored_boxes_are_rotated_like_the_pixels(tmp_path, orientation):
    image = Image.new("L", (80, 100))
    image.paste(255, (5, 10, 25, 40))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    buffer = io.BytesIO()
    image.save(buffer, "PNG", exif=exif)
    labels = make_json({"a.png": {"bbox": [5, 10, 20, 30]}, "b.jpg": STORED_BRICK}, size=(80, 100))

    _, objects = check_files(tmp_path, {"a.png": buffer.getvalue(), "b.jpg": ROTATED_IMAGE, "c.json": labels})

    expected_box = ImageOps.exif_transpose(Image.open(buffer)).getbbox()
    assert objects == {"a.png": [("brick", *expected_box)], "b.jpg": BRICK}


@pytest.mark.parametrize(
    ("entries", "options"),
    [
        ({"a.jpg": {}}, {"size": (100, 80)}),
        ({"a.jpg": {}}, {"size": (80, 100), **LABEL_STUDIO}),
        ({"a.jpg": {}, "b.jpg": {"bbox": [60, 10, 35, 20]}}, {"size": (80, 100)}),
    ],
    ids=["upright size", "Label Studio", "another box fits only upright"],
)
def test_upright_boxes_are_not_rotated(tmp_path, entries, options):
    files = dict.fromkeys(entries, ROTATED_IMAGE) | {"c.json": make_json(entries, **options)}

    assert check_files(tmp_path, files)[1]["a.jpg"] == BRICK


def test_boxes_that_fit_both_orientations_are_not_guessed(tmp_path):
    files = {"a.jpg": ROTATED_IMAGE, "c.json": make_json({"a.jpg": {}}, size=(80, 100))}

    result, objects = check_files(tmp_path, files)

    assert objects == {}
    assert "could be in stored or in upright pixels" in result.errors[0]


def test_resized_image_is_listed_and_does_not_stop_the_set(tmp_path):
    files = {"a.jpg": IMAGE, "b.jpg": encode_image((50, 40)), "c.json": make_json({"a.jpg": {}, "b.jpg": {}})}

    result, objects = check_files(tmp_path, files)

    assert (objects, result.errors) == ({"a.jpg": BRICK}, [])
    (problem,) = result.problems
    assert str(problem).startswith(f"{tmp_path}/b.jpg: it is 50x40, but its labels are for 100x80")


def test_clipped_empty_and_outside_boxes_are_listed(tmp_path):
    lines = f"{YOLO_LINE}0 0.9 0.5 0.4 0.5\n0 1.5 0.5 0.2 0.5\n0 0.5 0.5 0 0.5"

    result, objects = check_files(tmp_path, {"classes.txt": "brick", "a.jpg": IMAGE, "a.txt": lines})

    assert (objects, result.errors) == ({"a.jpg": [*BRICK, ("brick", 70, 20, 100, 60)]}, [])
    assert [problem.reason for problem in result.problems] == [
        "the box of 'brick' at 70, 20, 110, 60 is clipped to the 100x80 image",
        "the box of 'brick' at 140, 20, 160, 60 has no area inside the 100x80 image",
        "the box of 'brick' at 50, 20, 50, 60 has no area inside the 100x80 image",
    ]

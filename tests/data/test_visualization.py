import numpy as np
from PIL import Image

from objdisc.data.visualization import draw_boxes

WHITE = (255, 255, 255)


def test_box_outlines_are_colored_by_class():
    image = Image.new("RGB", (120, 60), WHITE)
    boxes = np.array([[10, 30, 30, 50], [50, 30, 70, 50], [90, 30, 110, 50]])

    draw_boxes(image, boxes, class_ids=[1, 2, 1])

    first_color, second_color, third_color = (image.getpixel((x1, 40)) for x1 in boxes[:, 0].tolist())
    assert first_color == third_color
    assert len({first_color, second_color, WHITE}) == 3
    assert image.getpixel((20, 40)) == WHITE


def test_caption_is_drawn_above_box():
    plain_image = Image.new("RGB", (120, 80), WHITE)
    captioned_image = plain_image.copy()
    boxes = np.array([[10, 40, 60, 70]])

    draw_boxes(plain_image, boxes, class_ids=[1])
    draw_boxes(captioned_image, boxes, class_ids=[1], captions=["cat 0.90"])

    changed_rows = np.flatnonzero((np.asarray(plain_image) != np.asarray(captioned_image)).any(axis=(1, 2)))
    assert changed_rows.min() < 30
    assert changed_rows.max() <= 40

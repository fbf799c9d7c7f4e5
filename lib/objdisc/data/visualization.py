"""Drawing boxes on images."""

import colorsys
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from objdisc.structures.arrays import Array

_HUE_STEP = 0.618  # the golden ratio gives consecutive class ids dissimilar hues


def draw_boxes(image: Image.Image, boxes: Array, class_ids: Sequence[int], captions: Sequence[str] = ()) -> None:
    """Draw [N, 4] boxes on `image` in place, with one color per class id. Earlier boxes are drawn on top."""
    canvas = ImageDraw.Draw(image)
    line_width = max(2, round(max(image.size) / 320))
    font = ImageFont.load_default(7 * line_width) if captions else None
    for index in reversed(range(len(boxes))):
        color = _get_class_color(class_ids[index])
        x1, y1, x2, y2 = boxes[index].tolist()
        canvas.rectangle((x1 - 1, y1 - 1, x2 + 1, y2 + 1), outline="black", width=line_width + 2)
        canvas.rectangle((x1, y1, x2, y2), outline=color, width=line_width)
        if captions:
            _, _, caption_width, caption_height = canvas.textbbox((2 * line_width, line_width), captions[index], font)
            left = max(0, min(x1, image.width - caption_width))
            top = max(0, y1 - caption_height)
            canvas.rectangle((left, top, left + caption_width, top + caption_height), fill=color)
            canvas.text((left + line_width, top), captions[index], "black", font)


def _get_class_color(class_id: int) -> tuple[int, ...]:
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(class_id * _HUE_STEP % 1, 0.65, 1))

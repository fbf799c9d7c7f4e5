"""A synthetic data set of polygons, for running the pipeline without real data."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from objdisc.data.annotations import Annotation, ExportedImage
from objdisc.data.formats.coco import write_coco
from objdisc.structures.boxes import Box, compute_iou

IMAGE_SIZE = (320, 240)
PLACEMENT_ATTEMPTS = 12  # per image; a shape that would overlap another is skipped


@dataclass(frozen=True)
class ShapeSpec:
    """A star polygon, with an optional disc at its center."""

    point_count: int
    inner_radius_ratio: float
    color: tuple[int, int, int]
    center_color: tuple[int, int, int] | None = None


LABELED_SHAPES = {
    "ball": ShapeSpec(16, 1.0, (220, 50, 45)),
    "tile": ShapeSpec(4, 0.71, (40, 90, 215), center_color=(235, 235, 235)),
    "cog": ShapeSpec(9, 0.72, (45, 160, 70)),
}
UNLABELED_SHAPES = {
    "star": ShapeSpec(5, 0.5, (245, 205, 30)),
    "flower": ShapeSpec(12, 0.7, (235, 100, 190), center_color=(250, 235, 110)),
    "nut": ShapeSpec(6, 0.87, (245, 135, 25), center_color=(45, 30, 20)),
    "sail": ShapeSpec(3, 0.55, (30, 200, 205)),
    "urchin": ShapeSpec(20, 0.55, (85, 35, 125)),
}
_ALL_SHAPES = LABELED_SHAPES | UNLABELED_SHAPES


def write_synthetic_dataset(
    directory: Path, labeled_count: int, discovery_count: int, heldout_count: int, seed: int = 0
) -> None:
    """Write `labeled/` with its labels, `discovery/` and `heldout/`, and the ground truth of those two in `truth/`."""
    rng = random.Random(seed)
    _write_split(directory / "labeled", directory / "labeled/labels.json", labeled_count, list(LABELED_SHAPES), rng)
    _write_split(directory / "discovery", directory / "truth/discovery.json", discovery_count, list(_ALL_SHAPES), rng)
    _write_split(directory / "heldout", directory / "truth/heldout.json", heldout_count, list(_ALL_SHAPES), rng)


def _write_split(
    image_directory: Path, coco_path: Path, image_count: int, class_names: list[str], rng: random.Random
) -> None:
    image_directory.mkdir(parents=True, exist_ok=True)
    exported_images = []
    for image_id in range(image_count):
        image, annotations = _draw_image(class_names, rng)
        boxes = np.array([annotation.box for annotation in annotations])
        class_ids = [class_names.index(annotation.name) for annotation in annotations]
        exported_image = ExportedImage(image_id, str(image_id), ".jpg", IMAGE_SIZE, boxes, class_ids)
        image.save(image_directory / exported_image.file_name, quality=90)
        exported_images.append(exported_image)
    write_coco(
        exported_images,
        dict(enumerate(class_names)),
        coco_path.parent,
        "Synthetic shapes drawn by objdisc",
        file_name=coco_path.name,
        round_boxes=False,
    )


def _draw_image(class_names: Sequence[str], rng: random.Random) -> tuple[Image.Image, list[Annotation]]:
    background = Image.frombytes("RGB", (5, 4), bytes(rng.randint(150, 205) for _ in range(5 * 4 * 3)))
    image = background.resize(IMAGE_SIZE, Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(image)
    annotations: list[Annotation] = []
    for _ in range(PLACEMENT_ATTEMPTS):
        name = rng.choice(class_names)
        radius = rng.uniform(28, 52)
        x, y = (rng.uniform(radius, side - radius) for side in IMAGE_SIZE)
        existing_boxes = np.array([annotation.box for annotation in annotations]).reshape(-1, 4)
        if not compute_iou(np.array([_make_square(x, y, radius)]), existing_boxes).any():
            annotations.append(Annotation(name, _draw_shape(canvas, _ALL_SHAPES[name], x, y, radius, rng)))
    return image, annotations


def _draw_shape(
    canvas: ImageDraw.ImageDraw, shape: ShapeSpec, x: float, y: float, radius: float, rng: random.Random
) -> Box:
    """Draw `shape` with a random rotation and color jitter, and return its bounding box."""
    angles = rng.uniform(0, math.tau) + np.arange(2 * shape.point_count) * math.pi / shape.point_count
    radii = radius * np.tile([1, shape.inner_radius_ratio], shape.point_count)
    xs = (x + radii * np.cos(angles)).tolist()
    ys = (y + radii * np.sin(angles)).tolist()
    color = tuple(channel + rng.randint(-10, 10) for channel in shape.color)
    canvas.polygon(list(zip(xs, ys, strict=True)), fill=color, outline=(30, 30, 30), width=2)
    if shape.center_color:
        canvas.ellipse(_make_square(x, y, radius / 3), fill=shape.center_color)
    return min(xs), min(ys), max(xs), max(ys)


def _make_square(x: float, y: float, radius: float) -> Box:
    return x - radius, y - radius, x + radius, y + radius

"""Training augmentation: labeled images, randomly flipped and tiled into mosaics.

Labeled sets show mostly large, central objects, unlike unlabeled images. Mosaics supply the small objects.
"""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from PIL import Image, ImageOps

from objdisc.data.annotations import AnnotatedImage, Annotation
from objdisc.data.formats.image_sizes import SizedImage, measure_images
from objdisc.storage.hashing import KeyRecord

ASPECT_RATIO = (10, 7)  # width to height, in landscape orientation
FLIP_PROBABILITY = 0.5


@dataclass(frozen=True)
class MosaicTile:
    """One image of a mosaic."""

    image: AnnotatedImage
    image_size: tuple[int, int]
    is_flipped: bool

    def to_key_record(self) -> KeyRecord:
        """Return the values that identify this tile in a cache key."""
        return KeyRecord("Tile", image=self.image, size=self.image_size, flipped=self.is_flipped)


@dataclass(frozen=True)
class MosaicSample:
    """`grid_size` x `grid_size` tiles in row-major order, each resized to the same shape."""

    grid_size: int
    tiles: tuple[MosaicTile, ...]
    is_portrait: bool

    @property
    def aspect_ratio(self) -> tuple[int, int]:
        return ASPECT_RATIO[::-1] if self.is_portrait else ASPECT_RATIO

    def render(self, size: tuple[int, int]) -> Image.Image:
        """Decode the tiles and compose an image of `size` (width, height)."""
        width, height = size
        canvas = Image.new("RGB", size)
        for index, tile in enumerate(self.tiles):
            row, column = divmod(index, self.grid_size)
            left, right = (width * edge // self.grid_size for edge in (column, column + 1))
            top, bottom = (height * edge // self.grid_size for edge in (row, row + 1))
            image = tile.image.record.read().resize((right - left, bottom - top), Image.Resampling.BICUBIC)
            canvas.paste(ImageOps.mirror(image) if tile.is_flipped else image, (left, top))
        return canvas

    def iterate_annotations(self) -> Iterator[Annotation]:
        """Yield each visible object, with its box clipped to its tile and normalized by the mosaic's size."""
        for index, tile in enumerate(self.tiles):
            row, column = divmod(index, self.grid_size)
            for annotation in tile.image.iterate_visible_annotations(tile.image_size):
                x1, y1, x2, y2 = annotation.box
                if tile.is_flipped:
                    x1, x2 = 1 - x2, 1 - x1
                left, right = ((column + x) / self.grid_size for x in (x1, x2))
                top, bottom = ((row + y) / self.grid_size for y in (y1, y2))
                yield Annotation(annotation.name, (left, top, right, bottom))

    def to_key_record(self) -> KeyRecord:
        """Return the values that identify this mosaic in a cache key."""
        return KeyRecord("View", side=self.grid_size, tiles=self.tiles, portrait=self.is_portrait)


def plan_mosaics(
    images: Sequence[AnnotatedImage], count: int, grid_sizes: Sequence[int], seed: int
) -> tuple[list[MosaicSample], dict[str, str]]:
    """Plan about `count` mosaics that use the images equally often. The tiles of a mosaic share one orientation.

    Returns:
        The mosaics that have a visible object, and by image path, what `measure_images` skips or corrects.

    Raises:
        InputError: Most images are unreadable, or most labels do not fit their images.
    """
    measurements = measure_images(images)
    measurements.validate()
    sized_images = measurements.images
    rng = random.Random(seed)
    samples = []
    for is_portrait in (False, True):
        candidates = [item for item in sized_images if (item.size[1] > item.size[0]) == is_portrait]
        shuffled_images = _iterate_shuffled(candidates, rng)
        sample_count = -(-count * len(candidates) // len(sized_images))  # rounded up
        for grid_size in itertools.islice(itertools.cycle(grid_sizes), sample_count):
            tiles = tuple(
                MosaicTile(image, size, rng.random() < FLIP_PROBABILITY)
                for image, size in itertools.islice(shuffled_images, grid_size**2)
            )
            samples.append(MosaicSample(grid_size, tiles, is_portrait))
    return [sample for sample in samples if any(sample.iterate_annotations())], measurements.join_reasons()


def _iterate_shuffled(images: Sequence[SizedImage], rng: random.Random) -> Iterator[SizedImage]:
    """Yield `images` endlessly, in a new order on each pass."""
    while True:
        yield from rng.sample(images, len(images))

"""The detections of one image, as the Python interface returns them."""

import io
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from PIL import Image

from objdisc.data.images import DecodedImage, encode_image
from objdisc.data.visualization import draw_boxes
from objdisc.structures.arrays import Array
from objdisc.structures.detections import DetectionBatch

if TYPE_CHECKING:
    import supervision

MAX_PREVIEW_SIZE = 640


class Preview(NamedTuple):
    """A reduced copy of an image. It is compressed, because a program may keep the detections of many frames."""

    jpeg: bytes
    original_size: tuple[int, int]

    @classmethod
    def from_image(cls, decoded: DecodedImage) -> Self:
        """Reduce and compress an image. Every call of a detector does so, hence the fastest filter."""
        scale = min(1, MAX_PREVIEW_SIZE / max(decoded.image.size))
        width, height = (max(1, round(side * scale)) for side in decoded.image.size)
        image = decoded.image.resize((width, height), Image.Resampling.NEAREST)
        return cls(encode_image(image, "JPEG"), decoded.original_size)

    def decode(self) -> DecodedImage:
        """Return a new copy of the reduced image."""
        return DecodedImage(Image.open(io.BytesIO(self.jpeg)).convert("RGB"), self.original_size)


@dataclass(frozen=True)
class Detections:
    """The objects in one image, by descending score. A notebook shows them drawn on the image."""

    boxes: Array  # [N, 4]: x1, y1, x2, y2 in pixels of the upright image
    scores: Array  # [N] from 0 to 1
    names: list[str]  # such as "cluster-31" for a cluster without a name
    clusters: Array  # [N]
    preview: Preview | None = field(default=None, repr=False, compare=False)

    @classmethod
    def from_batch(
        cls, batch: DetectionBatch, get_class_name: Callable[[int], str], image: DecodedImage | None = None
    ) -> Self:
        """Convert the detections of a single image."""
        names = [get_class_name(class_id) for class_id in batch.class_ids.tolist()]
        return cls(batch.boxes, batch.scores, names, batch.class_ids, Preview.from_image(image) if image else None)

    def __len__(self) -> int:
        return len(self.names)

    def to_supervision(self) -> supervision.Detections:
        """Return a copy as a `supervision.Detections`, with the cluster ids as `class_id`. It needs that package."""
        import supervision

        return supervision.Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.clusters.copy(),
            data={"class_name": np.array(self.names, dtype=str)},
        )

    def draw_on(self, decoded: DecodedImage) -> None:
        """Draw the boxes, names and scores on an image, in place."""
        captions = [f"{name} {score:.2f}" for name, score in zip(self.names, self.scores, strict=True)]
        draw_boxes(decoded.image, decoded.scale_boxes(self.boxes), self.clusters.tolist(), captions)

    def _repr_png_(self) -> bytes | None:
        if self.preview is None:
            return None
        decoded = self.preview.decode()
        self.draw_on(decoded)
        return encode_image(decoded.image, "PNG")

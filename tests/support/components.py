"""A proposal generator and an embedder without networks, which solve the synthetic data set by color."""

import numpy as np
import torch
from scipy import ndimage

from objdisc.models.image_batch import InputSpec
from objdisc.models.proposal_generators.base import Proposals

INPUT_SPEC = InputSpec(device=torch.device("cpu"), batch_size=3, is_concurrent=False)
MIN_SIDE = 30


class OutlineGenerator:
    """Proposes the bounding box of each dark outline. It predicts none of the optional columns."""

    input_spec = INPUT_SPEC

    def generate_proposals(self, batch):
        image_indices = []
        boxes = []
        for item in batch.items:
            is_dark = np.asarray(item.image.image.convert("L")) < 90
            for rows, columns in ndimage.find_objects(ndimage.label(ndimage.binary_fill_holes(is_dark))[0]):
                if min(rows.stop - rows.start, columns.stop - columns.start) >= MIN_SIDE:
                    image_indices.append(item.index)
                    boxes.append([columns.start, rows.start, columns.stop, rows.stop])
        return Proposals(
            image_indices=np.array(image_indices, np.int64),
            boxes=np.array(boxes, np.float32).reshape(-1, 4),
            scores=np.full(len(boxes), 0.9, np.float32),
            truncated_side_counts=np.zeros(len(boxes), np.int64),
        )


class ColorEmbedder:
    """Embeds a region as random Fourier features of the median color of its central half."""

    input_spec = INPUT_SPEC

    def embed_regions(self, batch, proposals):
        images = {item.index: item.image.image for item in batch.items}
        colors = []
        for index, box in zip(proposals.image_indices, proposals.boxes, strict=True):
            margin = (box[2:] - box[:2]) / 4
            pixels = np.asarray(images[index].crop((box + np.hstack([margin, -margin])).tolist()))
            colors.append(np.median(pixels, axis=(0, 1)))
        frequencies = np.random.default_rng(0).normal(size=(3, 32)) / 60
        phases = np.reshape(colors, (-1, 3)) @ frequencies
        return np.hstack([np.sin(phases), np.cos(phases)]).astype(np.float16)


def install_color_components(patch):
    """Make every extractor in this process use the two components, as a new `case` in each builder would."""
    patch.setattr("objdisc.models.region_extractor.build_proposal_generator", lambda *_: OutlineGenerator())
    patch.setattr("objdisc.models.region_extractor.build_embedder", lambda *_: ColorEmbedder())

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.ops import box_iou

from objdisc.config import ExtractSettings
from objdisc.data.images import DecodedImage
from objdisc.models.image_batch import BatchItem, ImageBatch
from objdisc.models.open_vocabulary.checkpoint import PretrainedCheckpoint
from objdisc.models.open_vocabulary.owl_encoders import OwlImageEncoder, TileBoxes
from objdisc.models.proposal_generators.open_vocabulary import OpenVocabularyGenerator, merge_boxes
from support.models import FLOAT32_BACKEND


class ScriptedEncoder:
    """Finds one confident box of `relative_side` in the middle of every tile, with the embedding of query 1."""

    device = torch.device("cpu")
    input_side = 100

    def __init__(self, relative_side):
        self.relative_side = relative_side

    def encode_tiles(self, images, tiles, is_exact):
        return [self._encode_image(image_tiles) for image_tiles in tiles]

    def _encode_image(self, tiles):
        centers = (tiles[:, :2] + tiles[:, 2:]) / 2
        half_sizes = (tiles[:, 2:] - tiles[:, :2]) * self.relative_side / 2
        ones = torch.ones(len(tiles))
        boxes = torch.cat([centers - half_sizes, centers + half_sizes], dim=1)
        return TileBoxes(boxes, torch.eye(3)[[1] * len(tiles)], -0.5 * ones, 10 * ones, ones.bool())


def generate_proposals(encoder, images, embedding_dim=3):
    weights = {"rows": torch.eye(embedding_dim)[:3], "classes": torch.tensor([0, 5, 5])}
    generator = OpenVocabularyGenerator(encoder, weights, ExtractSettings(min_score=0))
    items = [BatchItem(10 + index, DecodedImage(image, image.size)) for index, image in enumerate(images)]
    return generator.generate_proposals(ImageBatch(items))


@pytest.mark.parametrize(
    ("size", "relative_side", "expected_tile_count"),
    [((140, 140), 0.03, 1), ((400, 300), 0.2, 1), ((400, 300), 0.03, 5), ((1200, 300), 0.03, 6)],
    ids=["small image", "large objects", "small objects", "panorama"],
)
def test_tiling_depends_on_the_image_and_its_objects(size, relative_side, expected_tile_count):
    proposals = generate_proposals(ScriptedEncoder(relative_side), [Image.new("RGB", size)])

    assert len(proposals) == expected_tile_count
    assert proposals.names.to_dense_scores(6).argmax(axis=1).tolist() == [5] * expected_tile_count


def test_batch_matches_single_images(tiny_owl_vit, annotated_images):
    encoder = OwlImageEncoder(PretrainedCheckpoint(tiny_owl_vit), FLOAT32_BACKEND)
    sizes = [(100, 80), (900, 200), (1, 1)]
    images = [image.record.read().resize(size) for image, size in zip(annotated_images, sizes, strict=True)]

    proposals = generate_proposals(encoder, images, embedding_dim=32)

    assert set(proposals.image_indices) == {10, 11}  # one pixel has no room for a box
    for index, image in enumerate(images):
        expected = generate_proposals(encoder, [image], embedding_dim=32)
        np.testing.assert_allclose(proposals.boxes[proposals.image_indices == 10 + index], expected.boxes, atol=1e-3)
        assert (expected.boxes >= 0).all()
        assert (expected.boxes <= image.size * 2).all()


@given(st.integers(0, 1000))
def test_merged_boxes_are_distinct_and_keep_the_best(seed):
    generator = torch.Generator().manual_seed(seed)
    corners = 30 * torch.rand(60, 2, generator=generator)
    boxes = torch.cat([corners, corners + 20 + 20 * torch.rand(60, 2, generator=generator)], dim=1)
    probabilities = torch.linspace(0.81, -0.1, 60).clamp(min=0)
    boxes[-1] = 0

    merged_boxes, scores = merge_boxes(boxes, probabilities)

    kept_boxes = merged_boxes[scores >= 0]
    assert box_iou(kept_boxes, kept_boxes).triu(1).max() <= 0.7
    assert scores[0] == pytest.approx(0.9)
    assert (scores[probabilities == 0] < 0).all()
    assert merged_boxes.isfinite().all()

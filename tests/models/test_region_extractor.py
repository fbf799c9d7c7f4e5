from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from objdisc.backends.eager import build_backend
from objdisc.config import resolve_settings
from objdisc.data.sources import list_images
from objdisc.models.embedders.build import build_embedder
from objdisc.models.image_batch import ImageLoader
from objdisc.models.proposal_generators.base import Proposals
from objdisc.models.proposal_generators.build import RandomWeights, build_proposal_generator
from objdisc.models.region_extractor import RegionExtractor, build_region_extractor, create_backbone_provider
from objdisc.models.spec import ExtractorSpec
from objdisc.models.weights import find_packaged_checkpoint
from objdisc.structures.boxes import compute_iou
from objdisc.structures.regions import Regions
from support.devices import requires_gpu
from support.models import FLOAT32_BACKEND

REGIONS_PER_IMAGE = 5
READABLE_INDICES = [0, 1, 3]


@pytest.fixture(scope="module")
def records(golden_images, tmp_path_factory):
    """Images of two shapes, around one that does not decode."""
    directory = tmp_path_factory.mktemp("images")
    for index, size in {0: (320, 240), 1: (200, 300), 3: (320, 240)}.items():
        with Image.open(golden_images / f"discovery/{index}.jpg") as image:
            image.resize(size).save(directory / f"{index}.jpg")
    (directory / "2.jpg").write_text("not an image")
    return list_images(directory)


@pytest.fixture(scope="module")
def get_backbone():
    return create_backbone_provider(FLOAT32_BACKEND)


@pytest.fixture
def build_tiny_extractor(tiny_backbone, get_backbone):
    def build(**overrides):
        defaults = {"trunk": tiny_backbone, "extract": {"regions_per_image": REGIONS_PER_IMAGE, "min_score": 0}}
        spec = ExtractorSpec.from_settings(resolve_settings({"preset": "self_supervised"}, defaults, overrides))
        torch.manual_seed(0)
        generator = build_proposal_generator(spec, RandomWeights(class_count=3), get_backbone)
        return RegionExtractor(generator, build_embedder(spec, get_backbone))

    return build


def build_pretrained_extractor(preset, grid_size, get_backbone):
    extract = {"regions_per_image": REGIONS_PER_IMAGE, "min_score": 0.05}
    spec = ExtractorSpec.from_settings(
        resolve_settings({"preset": preset, "trunk": {"grid": grid_size}, "extract": extract})
    )
    return build_region_extractor(spec, find_packaged_checkpoint(spec.backbone), get_backbone)


def extract_regions(extractor, records, batch_size):
    loader = ImageLoader(records, replace(extractor.input_spec, batch_size=batch_size))
    return Regions.concatenate(list(loader.map_batches(extractor.predict)))


def read_batch(extractor, records):
    (batch,) = ImageLoader(records, replace(extractor.input_spec, batch_size=len(records))).map_batches(lambda b: b)
    return batch


@contextmanager
def record_input_sizes(backbone):
    """Yield a list that receives the height and the width of each image that passes through a ViT backbone."""
    sizes = []
    with backbone.network.patch_embed.register_forward_pre_hook(
        lambda _, inputs: sizes.extend(tuple(pixels.shape[1:]) for pixels in inputs[0])
    ):
        yield sizes


@pytest.mark.parametrize("preset", ["self_supervised", "challenge"])
def test_cpu_batch_matches_single_images(records, get_backbone, preset):
    extractor = build_pretrained_extractor(preset, 10, get_backbone)
    expected = extract_regions(extractor, records, batch_size=1)

    actual = extract_regions(extractor, records, batch_size=4)

    assert expected.image_indices.tolist() == np.repeat(READABLE_INDICES, REGIONS_PER_IMAGE).tolist()
    # The tolerances allow for a feature that rounds to the adjacent float16 value, and for its effect on a crop.
    tolerances = {"boxes": 0.05, "embeddings": 0.05, "hidden": 0.02, "typicality": 0.01}
    for name, expected_column in expected.to_columns().items():
        tolerance = tolerances.get(name, 1e-3)
        np.testing.assert_allclose(actual.to_columns()[name], expected_column, atol=tolerance, rtol=0, err_msg=name)


@requires_gpu
@pytest.mark.parametrize("preset", ["self_supervised", "challenge"])
def test_gpu_batch_is_close_to_single_images_on_the_cpu(records, get_backbone, preset):
    cpu_regions = extract_regions(build_pretrained_extractor(preset, 14, get_backbone), records, batch_size=1)
    extractor = build_pretrained_extractor(preset, 14, create_backbone_provider(build_backend(torch.device("cuda"))))

    for _ in range(3):  # the last pass replays CUDA graphs
        gpu_regions = extract_regions(extractor, records, batch_size=4)

    assert np.unique(gpu_regions.image_indices).tolist() == READABLE_INDICES
    for image_index in READABLE_INDICES:
        expected = cpu_regions[cpu_regions.image_indices == image_index]
        actual = gpu_regions[gpu_regions.image_indices == image_index]
        (ious,) = compute_iou(expected.boxes[:1], actual.boxes)  # bf16 can reorder the boxes that score lower
        assert ious.max() > 0.9
        assert actual.scores[ious.argmax()] == pytest.approx(expected.scores[0], abs=0.05)
        assert np.corrcoef(actual.embeddings[ious.argmax()], expected.embeddings[0])[0, 1] > 0.95


@pytest.mark.filterwarnings("error:There is a performance drop")  # `vmap` would loop over the images
@pytest.mark.parametrize("class_aware", [False, True])
def test_generator_never_synchronizes_with_its_device(build_tiny_extractor, class_aware):
    """Tensors on the meta device have no values, and cannot be mixed with those on the CPU."""
    generator = build_tiny_extractor(extract={"class_aware": class_aware}).generator
    generator.network.to("meta")
    features = torch.empty(2, 6, 9, sum(generator.backbone.out_channels), device="meta")

    columns = torch.vmap(generator.propose_single_image)(features)

    assert {column.shape[:2] for column in columns.values()} == {(2, REGIONS_PER_IMAGE)}


def test_generator_and_embedder_share_one_backbone_pass(build_tiny_extractor, records):
    extractor = build_tiny_extractor()
    batch = read_batch(extractor, records)

    with record_input_sizes(extractor.generator.backbone) as input_sizes:
        proposals = extractor.generator.generate_proposals(batch)
        extractor.embedder.embed_regions(batch, proposals)
        extractor.embedder.embed_regions(batch, replace(proposals, pooled_features=None, pooled_from=None))

    assert extractor.input_spec.backbones == (extractor.generator.backbone,)
    assert sorted(input_sizes) == [(96, 128), (96, 128), (128, 80)]


def test_roi_pooling_of_another_generators_boxes_matches_the_pooled_features(build_tiny_extractor, records):
    extractor = build_tiny_extractor()
    batch = read_batch(extractor, records)
    proposals = extractor.generator.generate_proposals(batch)
    proposals = proposals[proposals.image_indices != 1]  # an image without boxes
    plain_proposals = Proposals(
        image_indices=proposals.image_indices,
        boxes=proposals.boxes,
        scores=proposals.scores,
        truncated_side_counts=proposals.truncated_side_counts,
    )

    embeddings = extractor.embedder.embed_regions(batch, plain_proposals)

    assert (embeddings.shape, embeddings.dtype) == ((2 * REGIONS_PER_IMAGE, 192), np.float16)
    np.testing.assert_allclose(embeddings, proposals.pooled_features, atol=1e-3, rtol=2e-3)


def test_separate_embedder_backbone_changes_only_the_embeddings(build_tiny_extractor, tiny_backbone, records):
    finer_backbone = tiny_backbone | {"grid": 10}
    shared_regions = extract_regions(build_tiny_extractor(), records, batch_size=4)
    extractor = build_tiny_extractor(embedder={"trunk": finer_backbone})

    regions = extract_regions(extractor, records, batch_size=4)

    assert [backbone.max_grid_size for backbone in extractor.input_spec.backbones] == [8, 10]
    np.testing.assert_array_equal(regions.boxes, shared_regions.boxes)
    assert regions.embeddings.shape == shared_regions.embeddings.shape
    assert not np.allclose(regions.embeddings, shared_regions.embeddings, atol=0.05)


def test_crop_embedder_embeds_each_distinct_box_once(build_tiny_extractor, records):
    extractor = build_tiny_extractor(extract={"crop_size": 30})  # rounds to two patches
    backbone = extractor.generator.backbone
    image_indices = np.array([0, 0, 0, 3])
    boxes = np.float32([[100, 50, 250, 200], [0, 0, 160, 120], [100, 50, 250, 200], [0, 0, 160, 120]])
    proposals = Proposals(
        image_indices=image_indices, boxes=boxes, scores=np.ones(4), truncated_side_counts=np.zeros(4)
    )
    crops = [
        records[index].read().resize((32, 32), Image.Resampling.BICUBIC, box)
        for index, box in zip(image_indices, boxes.tolist(), strict=True)
    ]
    expected = backbone.extract_global_features(torch.tensor(np.array(crops)).permute(0, 3, 1, 2))

    with record_input_sizes(backbone) as input_sizes:
        embeddings = extractor.embedder.embed_regions(read_batch(extractor, records), proposals)

    assert input_sizes == [(32, 32)] * 3
    np.testing.assert_allclose(embeddings, expected, atol=1e-3, rtol=2e-3)


@pytest.mark.parametrize("embedder_type", ["roi_pooling", "crop"])
@pytest.mark.parametrize("has_separate_backbone", [False, True])
def test_no_proposals_give_empty_regions(
    build_tiny_extractor, tiny_backbone, records, embedder_type, has_separate_backbone
):
    embedder = {"type": embedder_type, "trunk": tiny_backbone | {"grid": 10} if has_separate_backbone else None}
    extractor = build_tiny_extractor(embedder=embedder, extract={"min_score": 1, "crop_size": 32})

    regions = extract_regions(extractor, records[:1], batch_size=1)

    assert (regions.boxes.shape, regions.embeddings.shape) == ((0, 4), (0, 192))
    assert regions.embeddings.dtype == np.float16

import threading
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch

from objdisc.data.images import ImageRecord, load_image
from objdisc.data.sources import list_images
from objdisc.models.feature_cache import DirectoryStore, FeatureCache
from objdisc.models.image_batch import BatchItem, ImageBatch, ImageLoader, InputSpec, convert_to_patches
from support.builders import save_image
from support.models import load_backbone

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def backbone(tiny_backbone):
    return load_backbone(tiny_backbone)


@pytest.fixture
def records(tmp_path):
    """Six images, of which the one at index 2 does not decode."""
    for index in range(6):
        save_image(tmp_path / f"images/{index}.jpg", color=(40 * index, 0, 0))
    (tmp_path / "images/2.jpg").write_text("not an image")
    return list_images(tmp_path / "images")


def list_indices(batch):
    return [item.index for item in batch.items]


@pytest.mark.parametrize("is_concurrent", [False, True])
def test_loader_fills_batches_in_order_around_an_unreadable_image(records, is_concurrent):
    loader = ImageLoader(records, InputSpec(device=CPU, batch_size=3, is_concurrent=is_concurrent))

    assert list(loader.map_batches(list_indices)) == [[0, 1, 3], [4, 5]]
    assert list(loader.skip_reasons) == ["2"]
    assert "2.jpg" in loader.skip_reasons["2"]


def test_loader_excludes_skipped_images_without_modifying_its_argument(records):
    skip_reasons = {"0": "crashed its worker"}
    loader = ImageLoader(records, InputSpec(device=CPU, batch_size=8), skip_reasons=skip_reasons)

    assert list(loader.map_batches(list_indices)) == [[1, 3, 4, 5]]
    assert list(loader.skip_reasons) == ["0", "2"]
    assert skip_reasons == {"0": "crashed its worker"}


def test_loader_yields_no_batch_without_readable_images(records):
    assert not list(ImageLoader(records[2:3], InputSpec(device=CPU, batch_size=1)).map_batches(list_indices))


def test_non_concurrent_model_runs_in_the_calling_thread(records):
    loader = ImageLoader(records, InputSpec(device=CPU, batch_size=1, is_concurrent=False))

    assert set(loader.map_batches(lambda _: threading.get_ident())) == {threading.get_ident()}


@pytest.mark.parametrize(("min_long_side", "expected_size"), [(None, (800, 400)), (200, (200, 100))])
def test_loader_decodes_at_the_size_that_the_model_needs(tmp_path, min_long_side, expected_size):
    record = ImageRecord.from_path(save_image(tmp_path / "0.jpg", size=(800, 400)), "0")
    loader = ImageLoader([record], InputSpec(device=CPU, batch_size=1, min_long_side=min_long_side))

    (decoded,) = loader.map_batches(lambda batch: batch.items[0].image)

    assert (decoded.image.size, decoded.original_size) == (expected_size, (800, 400))


def test_merged_input_spec_satisfies_both_specs(backbone):
    first = InputSpec(device=CPU, batch_size=8, min_long_side=500, backbones=(backbone,))
    second = InputSpec(device=CPU, batch_size=2, min_long_side=900, backbones=(backbone,), is_concurrent=False)

    assert first.merge(second) == second.merge(first) == second
    assert first.merge(replace(second, min_long_side=None)).min_long_side is None


def test_batch_computes_features_once(backbone, records):
    batch = ImageBatch([BatchItem(0, load_image(records[0].read()))])

    with patch.object(backbone, "forward", wraps=backbone.forward) as forward:
        batch.get_features(backbone)
        (features,) = batch.get_features(backbone)

    forward.assert_called_once()
    assert (features.shape, features.dtype) == ((6, 8, 3 * 192), torch.float16)


def test_loader_features_match_in_memory_features_and_are_cached(backbone, records, tmp_path):
    expected = [ImageBatch([BatchItem(0, load_image(record.read()))]).get_features(backbone) for record in records[:2]]
    loader = ImageLoader(records[:2], InputSpec.from_backbone(backbone), FeatureCache(DirectoryStore(tmp_path, 1)))

    computed = list(loader.map_batches(lambda batch: batch.get_features(backbone)))
    with patch.object(backbone, "forward", side_effect=AssertionError("cache miss")):
        cached = list(loader.map_batches(lambda batch: batch.get_features(backbone)))

    torch.testing.assert_close(computed, expected, atol=1e-3, rtol=2e-3)
    torch.testing.assert_close(cached, computed, atol=0, rtol=0)


def test_convert_to_patches_uses_the_original_size(tmp_path):
    decoded = load_image(save_image(tmp_path / "0.jpg", size=(800, 400)), min_long_side=200)

    boxes = convert_to_patches(np.float32([[100, 80, 800, 400]]), decoded, torch.empty(5, 8, 1))

    assert boxes.tolist() == [[1, 1, 8, 5]]

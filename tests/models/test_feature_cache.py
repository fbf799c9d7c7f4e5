import errno
import os
from unittest.mock import Mock

import pytest
import torch
from PIL import Image

from objdisc.config import ResourceSettings
from objdisc.models.feature_cache import (
    DirectoryStore,
    FeatureCache,
    TemporaryFileStore,
    open_persistent_cache,
    open_training_cache,
)
from support.models import load_backbone

IMAGE = Image.effect_mandelbrot((200, 100), (-2, -1, 1, 1), 50).convert("RGB")
MAX_BYTES = 80_000  # the features of two images, at 36,864 bytes each


@pytest.fixture(scope="module")
def backbone(tiny_backbone):
    return load_backbone(tiny_backbone)


@pytest.fixture(params=["directory", "temporary_file"])
def store(request, tmp_path):
    if request.param == "directory":
        yield DirectoryStore(tmp_path, MAX_BYTES / 1e9)
        return
    with (tmp_path / "features").open("w+b", buffering=0) as file:
        yield TemporaryFileStore(file, MAX_BYTES / 1e9)


def read_features(cache, backbone, angles):
    """Return the features of `IMAGE` rotated by each of `angles`, and the angles that were cache misses."""
    missed_angles = []

    def get_pixels(index):
        missed_angles.append(angles[index])
        return backbone.preprocess_image(IMAGE.rotate(angles[index]))

    return cache.get_features(backbone, angles, get_pixels), missed_angles


def test_cache_keeps_features_up_to_its_size_limit(backbone, store, tmp_path):
    cache = FeatureCache(store)
    expected = [read_features(cache, backbone, [angle])[0][0] for angle in (0, 10, 20)]

    actual, missed_angles = read_features(cache, backbone, [0, 20, 10])

    torch.testing.assert_close(actual, [expected[0], expected[2], expected[1]], atol=0, rtol=0)
    assert missed_angles == [20]
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= MAX_BYTES


def test_truncated_entry_is_computed_again(backbone, store, tmp_path):
    cache = FeatureCache(store)
    expected, _ = read_features(cache, backbone, [0])
    for file in tmp_path.iterdir():
        os.truncate(file, 100)

    actual, missed_angles = read_features(cache, backbone, [0])

    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert missed_angles == [0]


def test_full_disk_only_stops_the_caching(backbone, store, monkeypatch):
    monkeypatch.setattr(store, "put", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    expected, _ = read_features(FeatureCache(), backbone, [0, 10])

    actual, _ = read_features(FeatureCache(store), backbone, [0, 10])

    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    store.put.assert_called_once()


@pytest.mark.parametrize(("cache_key", "expected_misses"), [("another backbone", []), (None, [0])])
def test_backbones_do_not_share_entries(backbone, store, monkeypatch, cache_key, expected_misses):
    cache = FeatureCache(store)
    read_features(cache, backbone, [0])
    monkeypatch.setattr(backbone, "cache_key", cache_key)

    assert read_features(cache, backbone, [0])[1] == [0]
    assert read_features(cache, backbone, [0])[1] == expected_misses


def test_persistent_cache_is_reused_and_divides_its_free_space_between_workers(backbone, tmp_path):
    resources = ResourceSettings(cache=tmp_path, cache_gigabytes=MAX_BYTES / 1e9)
    read_features(open_persistent_cache(resources, worker_count=2), backbone, [0, 10])

    assert read_features(open_persistent_cache(resources, worker_count=2), backbone, [0, 10])[1] == [10]
    assert len(list(tmp_path.iterdir())) == 1


def test_only_the_training_cache_stores_features_without_a_directory(backbone):
    with open_training_cache(ResourceSettings(), worker_count=1) as training_cache:
        for cache, expected_misses in ((training_cache, []), (open_persistent_cache(ResourceSettings(), 1), [0])):
            read_features(cache, backbone, [0])
            assert read_features(cache, backbone, [0])[1] == expected_misses

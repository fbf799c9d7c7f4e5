import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from objdisc.data.formats.image_sizes import measure_images
from objdisc.data.formats.readers import read_annotations
from objdisc.data.synthetic import write_synthetic_dataset

GOLDEN_ARCHIVE = Path(__file__).parents[1] / "golden/images.tar.xz"


@pytest.fixture(scope="module")
def expected_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("golden")
    with tarfile.open(GOLDEN_ARCHIVE) as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture(scope="module")
def actual_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("synthetic")
    write_synthetic_dataset(directory, labeled_count=12, discovery_count=16, heldout_count=3)
    return directory


@pytest.mark.parametrize("file_name", ["labeled/labels.json", "truth/discovery.json", "truth/heldout.json"])
def test_annotations_match_golden_dataset(expected_directory, actual_directory, file_name):
    expected = json.loads((expected_directory / file_name).read_text())
    actual = json.loads((actual_directory / file_name).read_text())

    for section in ("images", "categories", "annotations"):
        for expected_entry, actual_entry in zip(expected[section], actual[section], strict=True):
            if "bbox" in expected_entry:
                assert actual_entry["bbox"] == pytest.approx(expected_entry.pop("bbox"), rel=1e-12)
            assert expected_entry.items() <= actual_entry.items()


@pytest.mark.parametrize("file_name", ["labeled/0.jpg", "discovery/15.jpg", "heldout/2.jpg"])
def test_images_match_golden_dataset(expected_directory, actual_directory, file_name):
    with Image.open(expected_directory / file_name) as expected, Image.open(actual_directory / file_name) as actual:
        # The tolerance allows for another JPEG encoder.
        assert np.abs(np.asarray(actual, float) - np.asarray(expected, float)).mean() < 1


def test_labeled_split_declares_true_image_sizes(actual_directory):
    images = read_annotations(actual_directory / "labeled").images

    sizes = [size for _, size in measure_images(images).images]
    assert sizes == [image.declared_size for image in images] == [(320, 240)] * 12

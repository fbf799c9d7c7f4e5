import os
import random
import shutil
from unittest.mock import patch

import pytest

from objdisc.data.catalog import ImageCatalog
from objdisc.data.sources import list_images
from objdisc.storage.files import write_bytes


def write_files(directory, contents):
    for name, content in contents.items():
        write_bytes(directory / name, content.encode())
    return list_images(directory)


def identify(catalog_directory, images, role="unlabeled"):
    """Return the identities of `images`, through a catalog that is read and written each time."""
    catalog = ImageCatalog.read(catalog_directory)
    identities = [image.identity for image in catalog.identify_images(role, images)]
    catalog.write(catalog_directory)
    return identities


@pytest.mark.parametrize("seed", range(5))
def test_identities_survive_a_copy_despite_duplicates(tmp_path, seed):
    rng = random.Random(seed)
    contents = {f"{rng.choice('abc')}/{rng.randrange(6)}.jpg": rng.choice("xyz") for _ in range(20)}
    expected = identify(tmp_path, write_files(tmp_path / "first", contents))
    assert identify(tmp_path, write_files(tmp_path / "second", contents)) == expected
    assert len(set(expected)) == len(contents)


def test_identity_follows_the_content(storage_directory):
    first, second = identify(storage_directory, write_files(storage_directory / "a", {"1.jpg": "x", "2.jpg": "y"}))
    images = write_files(storage_directory / "b", {"1.jpg": "y", "2.jpg": "z", "3.jpg": "x"})
    assert identify(storage_directory, images) == [second, images[1].version, first]


def test_unchanged_files_are_not_read_again(tmp_path):
    identify(tmp_path, write_files(tmp_path / "first", {"1.jpg": "x"}))
    shutil.move(tmp_path / "first", tmp_path / "second")
    expected = identify(tmp_path, list_images(tmp_path / "second"))
    with patch("objdisc.data.catalog.compute_file_digest", side_effect=AssertionError):
        assert identify(tmp_path, list_images(tmp_path / "second")) == expected


def test_copies_in_two_roles_have_their_own_origins(tmp_path):
    identify(tmp_path, write_files(tmp_path / "images", {"1.jpg": "x"}))
    labeled_images = write_files(tmp_path / "labeled", {"1.jpg": "x"})
    assert identify(tmp_path, labeled_images, "labeled") == [labeled_images[0].version]


def test_non_utf8_path_is_stored(tmp_path):
    images = write_files(tmp_path / "images", {os.fsdecode(b"caf\xe9.jpg"): "x"})
    assert identify(tmp_path, images) == identify(tmp_path, images) == [images[0].version]


@pytest.mark.parametrize(
    ("contents", "expected_count"),
    [
        ({"1.jpg": "x", "2.jpg": "yy", "3.jpg": "edited"}, 2),
        ({"1.jpg": "x", "2.jpg": "other", "3.jpg": "images"}, 0),
        ({"4.bmp": "same"}, 0),
    ],
)
def test_origins_without_digests_match_by_name_and_size(tmp_path, contents, expected_count):
    origins = write_files(tmp_path / "first", {"1.jpg": "x", "2.jpg": "yy", "3.jpg": "zzz", "4.bmp": "size"})
    images = write_files(tmp_path / "second", contents)
    os.utime(images[0].path, (0, 0))
    matches = ImageCatalog().match_images(list_images(tmp_path / "second"), [image.version for image in origins])
    assert len(matches) == expected_count

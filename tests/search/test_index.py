import numpy as np
import pytest

from objdisc import Finder, InputError
from objdisc.data.sources import list_images
from objdisc.models.open_vocabulary.owl_encoders import OwlImageEncoder
from objdisc.search.batch import JobRunner
from objdisc.search.image_search import ImageSearch
from support.builders import save_image
from support.cli import invoke_cli
from support.golden import extract_golden
from support.open_vocabulary import read_csv_rows


@pytest.fixture
def encoded_images(monkeypatch):
    """A list that gains every image that the image encoder processes."""
    images = []
    encode_images = OwlImageEncoder.encode_images

    def record_images(encoder, batch):
        images.extend(batch)
        return encode_images(encoder, batch)

    monkeypatch.setattr(OwlImageEncoder, "encode_images", record_images)
    return images


def test_index_matches_direct_search_and_encodes_each_image_once(image_directory, tiny_owlv2, tmp_path, encoded_images):
    def run_find(text, *options):
        encoded_images.clear()
        output_path = tmp_path / "detections.csv"
        invoke_cli("find", image_directory, "--text", text, "--model", tiny_owlv2, "--out", output_path, *options)
        return read_csv_rows(output_path)

    def assert_index_matches(text, encoded_count):
        expected_rows = run_find(text)
        assert run_find(text, "--index", tmp_path / "index") == expected_rows
        assert len(encoded_images) == encoded_count

    assert_index_matches("cat", encoded_count=3)
    assert_index_matches("dog", encoded_count=0)
    (image_directory / "1.jpg").rename(image_directory / "7.jpg")
    assert_index_matches("dog", encoded_count=0)
    save_image(image_directory / "00.png")
    save_image(image_directory / "2.jpg")
    assert_index_matches("dog", encoded_count=2)
    (image_directory / "8.jpg").write_text("the only new file is unreadable")
    assert_index_matches("dog", encoded_count=0)


def test_search_of_embedded_images_matches_call(image_directory, tiny_owlv2, tmp_path):
    finder = Finder("dog", model=tiny_owlv2)

    detections = finder.search(finder.embed(image_directory, tmp_path / "index"), threshold=0)

    assert list(detections) == ["0", "1", "2"]
    expected = finder(image_directory / "1.jpg", threshold=0)
    np.testing.assert_equal(vars(detections["1"]), vars(expected) | {"preview": None})  # a search reads no image


def test_damaged_batch_is_rebuilt(image_directory, tiny_owlv2, tmp_path):
    finder = Finder(model=tiny_owlv2)
    expected = finder.embed(image_directory, tmp_path / "index")
    (shard_path,) = tmp_path.glob("index/*/*.parquet")
    shard_path.write_bytes(b"truncated")

    actual = finder.embed(image_directory, tmp_path / "index")

    np.testing.assert_equal(actual["1"].to_columns(), expected["1"].to_columns())


def test_embed_rejects_other_directory_and_index_of_other_model(image_directory, tiny_owlv2, tmp_path):
    finder = Finder(model=tiny_owlv2)
    owl_vit_index = extract_golden("open-vocabulary", tmp_path / "golden") / "index"

    with pytest.raises(InputError, match="other weights"):
        finder.embed(image_directory, owl_vit_index)
    with pytest.raises(InputError, match="is not an index"):
        finder.embed(image_directory, image_directory)
    assert not (image_directory / ".lock").exists()


def test_vocabulary_and_index_of_release_0_6_reproduce_detections(golden_images, tmp_path, monkeypatch):
    golden = extract_golden("open-vocabulary", tmp_path / "golden")
    options = ["--vocabulary", golden / "vocabulary", "--index", golden / "index"]
    expected_metadata = (golden / "index/index.json").read_bytes()
    monkeypatch.delattr(OwlImageEncoder, "encode_images")

    invoke_cli("find", golden_images / "heldout/0.jpg", *options, "--out", tmp_path / "detections.csv")

    actual_rows = read_csv_rows(tmp_path / "detections.csv")
    for actual, expected in zip(actual_rows, read_csv_rows(golden / "detections.csv"), strict=True):
        assert float(actual.pop("conf_score")) == pytest.approx(float(expected.pop("conf_score")), abs=1e-5)
        assert actual == expected
    assert (golden / "index/index.json").read_bytes() == expected_metadata


def test_directory_names_match_release_0_6(golden_images, tiny_owlv2, tmp_path):
    golden = extract_golden("open-vocabulary", tmp_path / "golden")
    image_path = golden_images / "heldout/0.jpg"

    Finder(model=tiny_owlv2).embed(image_path, tmp_path / "index")
    search = ImageSearch(Finder.load(golden / "vocabulary"), list_images(image_path), None, JobRunner())

    expected_names = {"catalog.json", *(path.name for path in golden.glob("index/*"))}
    assert {path.name for path in tmp_path.glob("index/*")} == expected_names
    assert search.compute_key() == "26623161139454d1"

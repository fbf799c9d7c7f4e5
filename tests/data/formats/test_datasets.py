import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from objdisc.data.annotations import ExportedImage, list_class_names
from objdisc.data.formats.datasets import DATASET_WRITERS, make_unique_stems
from objdisc.data.formats.readers import read_annotations
from objdisc.data.images import ImageRecord
from support.builders import save_image


@given(st.lists(st.text("aA/_2:é", min_size=1, max_size=4).map("x{}x.jpg".format), unique=True))
def test_stems_are_unique_on_case_insensitive_file_systems(names):
    stems = make_unique_stems([ImageRecord(name, f"/images/{name}", 0, 0) for name in names])

    assert len({stem.casefold() for stem in stems}) == len(names)
    assert not set("".join(stems)) & set("/:")


@pytest.mark.parametrize("format_name", DATASET_WRITERS)
def test_split_lists_keep_images_with_whitespace_in_their_names(tmp_path, format_name):
    names = [" a.jpg", "b .jpg", "c d.jpg", "e\u2028f.jpg"]
    stems = make_unique_stems([ImageRecord(name, f"/images/{name}", 0, 0) for name in names])
    images = [
        ExportedImage(index, stem, ".jpg", (40, 30), np.float32([[0, 0, 10, 20]]), [1], is_validation=index < 2)
        for index, stem in enumerate(stems)
    ]
    for image in images:
        save_image(tmp_path / "images" / image.file_name)

    DATASET_WRITERS[format_name](images, {1: "cat"}, tmp_path)

    dataset = read_annotations(tmp_path)
    assert (len(dataset.images), dataset.errors) == (len(names), [])


@pytest.mark.parametrize("format_name", DATASET_WRITERS)
def test_written_dataset_round_trips(tmp_path, format_name):
    save_image(tmp_path / "images/a.jpg", size=(40, 30))
    boxes = np.float32([[0, 0, 10, 20], [5, 6, 40, 30]])

    write_dataset = DATASET_WRITERS[format_name]
    write_dataset([ExportedImage(1, "a", ".jpg", (40, 30), boxes, [7, 3])], {3: "cat", 7: "dog"}, tmp_path)

    (image,) = read_annotations(tmp_path).images
    scale = (40, 30, 40, 30) if image.is_normalized else 1
    assert [annotation.name for annotation in image.annotations] == ["dog", "cat"]
    np.testing.assert_allclose(np.array([annotation.box for annotation in image.annotations]) * scale, boxes, atol=1e-3)


def test_real_datasets_are_read_completely(shared_directory):
    voc_images = read_annotations(shared_directory / "data/VOCdevkit").images
    aquarium_images = read_annotations(shared_directory / "data/aquarium/instances.json").images

    assert len(voc_images) == 1500
    assert len(list_class_names(voc_images)) == 20
    assert sum(len(image.annotations) for image in aquarium_images) == 1345

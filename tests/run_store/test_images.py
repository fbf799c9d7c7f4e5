import random

import pytest

from objdisc.data.catalog import ImageCatalog
from objdisc.data.sources import list_images
from objdisc.run_store.images import RunImages


@pytest.mark.parametrize("seed", range(20))
def test_located_images_have_their_content_and_distinct_ids(tmp_path, seed):
    rng = random.Random(seed)
    names = [f"{stem}.jpg" for stem in rng.choice([range(8), [*range(4), *"abcd"]])]

    def write_files():
        for path in tmp_path.iterdir():
            path.unlink()
        contents = {name: rng.choice("uvwxyz") for name in rng.sample(names, 5)}
        for name, content in contents.items():
            (tmp_path / name).write_text(content)
        return contents

    catalog = ImageCatalog()
    stored_contents = write_files()
    manifest = catalog.identify_images("unlabeled", list_images(tmp_path))
    contents = write_files()

    located = RunImages.from_listing(manifest, list_images(tmp_path), catalog)

    available = located.available_images
    assert all(contents[image.name] == stored_contents[manifest[index].name] for index, image in available.items())
    assert sorted(image.name for image in (*available.values(), *located.new_images)) == sorted(contents)
    missing_contents = {stored_contents[manifest[index].name] for index in located.changes.missing_indices}
    assert missing_contents.isdisjoint(contents[image.name] for image in located.new_images)


def test_one_of_two_links_to_a_file_can_be_renamed(tmp_path):
    (tmp_path / "a.jpg").write_text("content")
    (tmp_path / "b.jpg").symlink_to(tmp_path / "a.jpg")
    manifest = list_images(tmp_path)
    (tmp_path / "b.jpg").rename(tmp_path / "c.jpg")
    located = RunImages.from_listing(manifest, list_images(tmp_path), ImageCatalog())
    assert [image.id for image in located.available_images.values()] == ["a.jpg", "c.jpg"]

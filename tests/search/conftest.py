import shutil

import pytest

from support.open_vocabulary import (  # noqa: F401
    annotated_images,
    isolate_vocabulary_cache,
    tiny_grounding_dino,
    tiny_owlv2,
)


@pytest.fixture
def image_directory(tmp_path, annotated_images):  # noqa: F811
    """A directory with 0.jpg, 1.jpg and 2.jpg, and the unreadable 9.jpg."""
    directory = tmp_path / "images"
    directory.mkdir()
    for image in annotated_images:
        shutil.copy(image.record.path, directory)
    (directory / "9.jpg").write_text("not an image")
    return directory

"""Files that earlier releases wrote. tests/golden/generate.py shows how they were made."""

import json
import shutil
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

from objdisc.models.weights import PACKAGED_CHECKPOINT_DIRECTORY

GOLDEN_DIRECTORY = Path(__file__).parents[1] / "golden"
# The runs of formats 1 and 2 identify their images by this absolute path and by modification time.
GOLDEN_IMAGE_DIRECTORY = Path("/tmp/objdisc-golden")


def extract_golden(name, directory):
    """Extract the archive `name` of tests/golden into `directory`, and return `directory`."""
    with tarfile.open(GOLDEN_DIRECTORY / f"{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    for path in directory.rglob("base.safetensors"):
        if not path.stat().st_size:
            shutil.copyfile(PACKAGED_CHECKPOINT_DIRECTORY / "general.safetensors", path)
    return directory


def extract_golden_images():
    """Restore any missing image of the stored runs, and return their directory. Tests must not modify it."""
    with tempfile.TemporaryDirectory(dir=GOLDEN_IMAGE_DIRECTORY.parent) as temporary_directory:
        extracted = extract_golden("images", Path(temporary_directory))
        for path in filter(Path.is_file, extracted.rglob("*")):
            target = GOLDEN_IMAGE_DIRECTORY / path.relative_to(extracted)
            target.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):  # another checkout's tests may be using it
                target.hardlink_to(path)
    return GOLDEN_IMAGE_DIRECTORY


def read_golden_keys():
    return json.loads((GOLDEN_DIRECTORY / "keys.json").read_text())

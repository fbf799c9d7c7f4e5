"""Locating or downloading the challenge's data."""

import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import pooch

from objdisc.errors import InputError, format_cause

MAX_SEARCH_DEPTH = 2
MAX_RETRIES = 4
CHUNK_BYTES = 2**20
_VOC_URL = "https://thor.robots.ox.ac.uk/pascal/VOC/voc2007"  # as in torchvision.datasets.voc
# The S3 bucket behind images.cocodataset.org, which has no valid TLS certificate under its own name.
_COCO_URL = "https://s3.amazonaws.com/images.cocodataset.org"


@dataclass(frozen=True)
class Archive:
    """A tar or zip file to download."""

    url: str
    member: str  # the file or directory to extract
    sha256: str


# The checksums are from github.com/tensorflow/datasets, tensorflow_datasets/url_checksums/{voc,coco}.txt.
ARCHIVES = {
    "labeled": Archive(
        f"{_VOC_URL}/VOCtrainval_06-Nov-2007.tar",
        "VOCdevkit/VOC2007",
        "7d8cd951101b0957ddfd7a530bdc8a94f06121cfc1e511bb5937e973020c7508",
    ),
    "images": Archive(
        f"{_COCO_URL}/zips/train2014.zip",
        "train2014",
        "ede4087e640bddba550e090eae701092534b554b42b05ac33f0300b984b31775",
    ),
    "heldout": Archive(
        f"{_COCO_URL}/zips/val2017.zip",
        "val2017",
        "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05",
    ),
    "truth": Archive(
        f"{_COCO_URL}/annotations/annotations_trainval2014.zip",
        "annotations/instances_train2014.json",
        "031296bbc80c45a1d1f76bf9a90ead27e94e99ec629208449507a4917a3bf009",
    ),
    "heldout_truth": Archive(
        f"{_COCO_URL}/annotations/annotations_trainval2017.zip",
        "annotations/instances_val2017.json",
        "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
    ),
}


def get_challenge_data(directory: Path, archives: Mapping[str, Archive] = ARCHIVES) -> dict[str, Path]:
    """Return the path of each archive's member, by role. Members that `directory` lacks are downloaded into it."""
    return {
        role: _find_member(directory, archive) or _download_member(directory, archive)
        for role, archive in archives.items()
    }


def _find_member(directory: Path, archive: Archive) -> Path | None:
    """Search by name, which also supports layouts such as `coco/images/train2014`."""
    name = Path(archive.member).name
    for depth in range(MAX_SEARCH_DEPTH + 1):
        for path in sorted(directory.glob("*/" * depth + name)):
            # A killed download leaves a hidden directory, and YOLO layouts have a `labels/train2014` of text files.
            is_hidden = path.relative_to(directory).parts[0].startswith(".")
            if not is_hidden and (path.is_file() or any(path.rglob("*.jpg"))):
                return path
    return None


def _download_member(directory: Path, archive: Archive) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    base_url, _, file_name = archive.url.rpartition("/")
    extractor_type = pooch.Untar if file_name.endswith(".tar") else pooch.Unzip
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=CHUNK_BYTES)
    target = directory / archive.member
    # Extract and then rename, so that a partial data set is never mistaken for a complete one.
    with tempfile.TemporaryDirectory(dir=directory, prefix=".download-") as temporary_directory:
        registry = {file_name: f"sha256:{archive.sha256}"}
        source = pooch.create(temporary_directory, base_url, registry=registry, retry_if_failed=MAX_RETRIES)
        try:
            source.fetch(file_name, extractor_type([archive.member], "."), downloader)
            target.parent.mkdir(exist_ok=True)
            Path(temporary_directory, archive.member).rename(target)
        except (OSError, ValueError) as error:  # ValueError: a checksum mismatch
            raise InputError(
                f"cannot download {archive.url}; try again, or extract it into {directory} manually: "
                f"{format_cause(error)}"
            ) from error
    return target

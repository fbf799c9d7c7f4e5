"""`images.jsonl`, the list of images to which the image indices of stored regions refer."""

import json
from collections.abc import Sequence

from objdisc.data.images import ImageRecord
from objdisc.storage.artifacts import Artifact
from objdisc.storage.paths import StoragePath

MANIFEST_NAME = "images.jsonl"


def write_manifest(directory: StoragePath, images: Sequence[ImageRecord]) -> None:
    """Write the id and the identity of each image, unless `directory` already has a complete manifest."""
    manifest = Artifact(directory / MANIFEST_NAME)
    if not manifest.is_complete():
        lines = (json.dumps([image.id, *image.identity]) for image in images)
        manifest.write("\n".join(lines).encode())


def read_manifest(directory: StoragePath) -> list[ImageRecord]:
    """Read the images, with the paths of their origins. A damaged manifest is empty, as are those before 0.5.0."""
    manifest = Artifact(directory / MANIFEST_NAME)
    if not manifest.is_complete():
        return []
    rows = map(json.loads, manifest.path.read_bytes().splitlines())
    return [
        ImageRecord(id=image_id, path=path, size=size, modified_ns=modified_ns)
        for image_id, path, size, modified_ns in rows
    ]

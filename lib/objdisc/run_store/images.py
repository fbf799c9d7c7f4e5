"""Finding the current files of the images to which a run's stored regions refer."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from objdisc.data.catalog import ImageCatalog
from objdisc.data.image_ids import assign_unused_ids
from objdisc.data.images import ImageRecord
from objdisc.run_store.record import ImageChanges

MISSING_IMAGE_REASON = "the file was deleted or edited, so the regions that were extracted from it are omitted"


@dataclass(frozen=True)
class RunImages:
    """A run's unlabeled images, by image index. An image keeps its index even when its file is gone.

    Attributes:
        changes: how the images differ from the run's manifest.
        new_images: the listed images that the run lacks.
    """

    images: list[ImageRecord]
    changes: ImageChanges
    new_images: Sequence[ImageRecord] = ()

    @classmethod
    def from_manifest(cls, manifest: Sequence[ImageRecord], changes: ImageChanges) -> Self:
        """Apply recorded `changes` to a manifest. It reads no file, so the paths may be out of date."""
        images = list(manifest)
        for index, image_id in changes.renamed_ids.items():
            images[index] = replace(images[index], id=image_id)
        return cls(images, changes)

    @classmethod
    def from_listing(
        cls, manifest: Sequence[ImageRecord], listing: Sequence[ImageRecord], catalog: ImageCatalog
    ) -> Self:
        """Find each image of a manifest, by its content, among the images of `listing`."""
        sizes = {image.size for image in manifest}
        origins = list(dict.fromkeys(image.identity for image in manifest))
        matches = catalog.match_images([image for image in listing if image.size in sizes], origins)
        files_by_origin = defaultdict(list)
        for image in listing:
            files_by_origin[matches.get(image.version)].append(image)

        kept: dict[str, tuple[int, ImageRecord]] = {}  # by id
        renamed = {}
        missing_indices = []
        for index, stored in reversed(list(enumerate(manifest))):  # of two images with one id, the later one keeps it
            if not files_by_origin[stored.identity]:
                missing_indices.append(index)
                continue
            listed = replace(files_by_origin[stored.identity].pop(), origin=stored.identity)
            if stored.id not in kept and _has_same_name(stored, listed):
                kept[stored.id] = (index, replace(listed, id=stored.id))
            else:
                renamed[index] = listed

        located = dict(kept.values())
        located |= zip(renamed, assign_unused_ids([*renamed.values()], located.values()), strict=True)
        images = [located.get(index, stored) for index, stored in enumerate(manifest)]
        changes = ImageChanges(
            missing_indices=sorted(missing_indices),
            renamed_ids={
                index: images[index].id for index in sorted(renamed) if images[index].id != manifest[index].id
            },
        )
        return cls(images, changes, files_by_origin[None])

    @property
    def available_images(self) -> dict[int, ImageRecord]:
        """The images that are not missing, by index."""
        missing_indices = set(self.changes.missing_indices)
        return {index: image for index, image in enumerate(self.images) if index not in missing_indices}


def _has_same_name(stored: ImageRecord, listed: ImageRecord) -> bool:
    """A listing changes between integer and path ids with its other files, so those are compared by file name."""
    if stored.id == listed.id:
        return True
    file_names = {image.path.rpartition("/")[2] for image in (stored, listed)}
    return len(file_names) == 1 and (stored.id.isdigit() or listed.id.isdigit())

"""Matching clusters to classes by name, and numbering the classes of an output."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

from objdisc.errors import InputError

FIRST_CATEGORY_ID = 1  # CVAT drops category 0
VOC_TO_COCO_NAMES = {
    "aeroplane": "airplane",
    "diningtable": "dining table",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "sofa": "couch",
    "tvmonitor": "tv",
}


@dataclass(frozen=True)
class OutputClasses:
    """The classes of a COCO, VOC or YOLO output."""

    names: dict[int, str]  # by category id, in the order of YOLO's class indices
    category_ids: dict[int, int]  # by cluster id; other clusters are omitted from the output

    @classmethod
    def from_clusters(cls, cluster_names: Mapping[int, str], class_order: Sequence[str] | None = None) -> Self:
        """Make each cluster a class or, with `class_order`, assign the clusters to those classes by name.

        A name without a cluster stays a class, so that the indices of the later ones are those that the user expects.

        Raises:
            InputError: `class_order` repeats a name, or names no cluster.
        """
        if class_order is None:
            category_ids = {cluster_id: cluster_id + FIRST_CATEGORY_ID for cluster_id in cluster_names}
            return cls({category_ids[cluster_id]: name for cluster_id, name in cluster_names.items()}, category_ids)
        names = [name.strip() for name in class_order]
        if len(set(names)) < len(names) or not all(names):
            raise InputError(f"--classes must be distinct names, got {','.join(names)!r}")
        class_indices = match_class_names(cluster_names, names)
        if not class_indices:
            example = next(iter(cluster_names.values()), "")
            raise InputError(f"--classes must name a reported cluster, such as {example!r}; got {','.join(names)!r}")
        category_ids = {cluster_id: index + FIRST_CATEGORY_ID for cluster_id, index in class_indices.items()}
        return cls(dict(enumerate(names, start=FIRST_CATEGORY_ID)), category_ids)

    @property
    def unmatched_names(self) -> list[str]:
        """The classes that no cluster belongs to."""
        matched_ids = set(self.category_ids.values())
        return [name for category_id, name in self.names.items() if category_id not in matched_ids]


def match_class_names(cluster_names: Mapping[int, str], class_names: Sequence[str]) -> dict[int, int]:
    """Return an index into `class_names` for each cluster that has a class's name. An exact match comes first."""
    exact_indices = {name: index for index, name in enumerate(class_names)}
    normalized_indices = {normalize_class_name(name): index for name, index in reversed(exact_indices.items())}
    return {
        cluster_id: exact_indices.get(name, normalized_indices[normalize_class_name(name)])
        for cluster_id, name in cluster_names.items()
        if normalize_class_name(name) in normalized_indices
    }


def normalize_class_name(name: str) -> str:
    """Return one spelling for names that differ in case or spacing, or that VOC and COCO give to the same class."""
    name = " ".join(name.split()).casefold()
    return VOC_TO_COCO_NAMES.get(name, name)

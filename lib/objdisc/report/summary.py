"""The part of the report that depends only on the clustering, and is therefore cached."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field

from objdisc.data.sources import mark_as_generated
from objdisc.progress import ProgressCallback
from objdisc.report.exemplars import ClusterExemplars, read_exemplars
from objdisc.report.thumbnails import write_sprite_sheets
from objdisc.run_store.clusters import ClusterStore
from objdisc.run_store.images import RunImages
from objdisc.storage.files import write_bytes
from objdisc.storage.paths import StoragePath
from objdisc.storage.records import Record
from objdisc.structures.arrays import group_indices

DETAILS_SCRIPT_NAME = "names.js"
CLUSTER_BATCH_SIZE = 128  # a cluster's sprite sheet takes 1 MB of memory until it is saved


class ClusterEntry(Record):
    """What the page shows of one cluster."""

    known_class_name: Annotated[str | None, Field(alias="known")]
    region_count: Annotated[int, Field(alias="regions")]
    image_count: Annotated[int, Field(alias="images")]
    crop_image_indices: Annotated[list[int], Field(alias="crops")]  # the typical crops come first
    typical_count: Annotated[int, Field(alias="typical")]
    nearest_known_class: Annotated[str | None, Field(alias="nearest")]
    known_class_probability: Annotated[float, Field(alias="familiarity")]
    similar_ids: Annotated[list[int], Field(alias="similar")]
    map_position: Annotated[tuple[float, float], Field(alias="place")]  # x and y, from 0 to 1


class ClusterGroup(Record):
    """Similar clusters that belong to no known class."""

    cluster_ids: Annotated[list[int], Field(alias="clusters")]  # by descending priority
    image_count: Annotated[int, Field(alias="images")]


class ReportSummary(Record):
    """The data that is inlined in the page. It is also the marker of the report's asset directory."""

    image_count: Annotated[int, Field(alias="images")]
    clustering_digest: Annotated[str, Field(alias="clustering")]
    groups: list[ClusterGroup]  # by descending priority
    clusters: list[ClusterEntry]  # by cluster id


def build_report_summary(
    clusters: ClusterStore,
    images: RunImages,
    class_names: Sequence[str],
    output_directory: StoragePath,
    progress: ProgressCallback,
    suggested_names: Mapping[int, str] | None = None,
) -> ReportSummary:
    """Write the sprite sheets and the details script to `output_directory`, and return the summary.

    Args:
        suggested_names: by cluster id. They only affect the groups.
    """
    # scikit-learn is slow to import, and a cached summary does not need it.
    from objdisc.report.layout import compute_tsne_layout, find_similar_clusters, group_similar_clusters

    missing_indices = images.changes.missing_indices
    assignments = clusters.read_assignments()
    default_names = clusters.read_default_names(class_names)
    centroids = clusters.read_summary().centroids
    # These lists are indexed by cluster id.
    all_exemplars = read_exemplars(clusters, missing_indices)
    members = [assignments[rows].omit_images(missing_indices) for _, rows in group_indices(assignments.cluster_ids)]
    image_indices = [np.unique(cluster_members.image_indices) for cluster_members in members]
    similar_ids = find_similar_clusters(centroids)
    map_positions = compute_tsne_layout(centroids).round(3).tolist()

    mark_as_generated(output_directory)
    for start in range(0, len(all_exemplars), CLUSTER_BATCH_SIZE):
        progress(start, len(all_exemplars))
        batch = dict(enumerate(all_exemplars[start : start + CLUSTER_BATCH_SIZE], start))
        write_sprite_sheets(batch, images.images, output_directory)
    script = format_details_script(
        [image.name for image in images.images],
        [indices.tolist() for indices in image_indices],
        [exemplars.boxes.round().astype(int).tolist() for exemplars in all_exemplars],
    )
    write_bytes(output_directory / DETAILS_SCRIPT_NAME, script.encode())

    novel_ids = np.flatnonzero(
        [name is None and len(rows) > 0 for name, rows in zip(default_names, members, strict=True)]
    )
    priorities = np.array(
        [_compute_priority(all_exemplars[cluster_id], len(image_indices[cluster_id])) for cluster_id in novel_ids]
    )
    groups = []
    novel_names = [(suggested_names or {}).get(cluster_id) for cluster_id in novel_ids.tolist()]
    for group in group_similar_clusters(centroids[novel_ids], priorities, novel_names):
        cluster_ids = novel_ids[group].tolist()
        group_image_indices = np.unique(np.concatenate([image_indices[cluster_id] for cluster_id in cluster_ids]))
        groups.append(ClusterGroup(cluster_ids=cluster_ids, image_count=len(group_image_indices)))
    entries = [
        ClusterEntry(
            known_class_name=default_names[cluster_id],
            region_count=len(members[cluster_id]),
            image_count=len(image_indices[cluster_id]),
            crop_image_indices=exemplars.image_indices.tolist(),
            typical_count=exemplars.typical_count,
            nearest_known_class=(
                None if exemplars.nearest_known_class is None else class_names[exemplars.nearest_known_class]
            ),
            known_class_probability=round(exemplars.known_class_probability, 2),
            similar_ids=similar_ids[cluster_id],
            map_position=map_positions[cluster_id],
        )
        for cluster_id, exemplars in enumerate(all_exemplars)
    ]
    digest = clusters.read_result().digest
    image_count = len(images.available_images)
    return ReportSummary(image_count=image_count, clustering_digest=digest, groups=groups, clusters=entries)


def format_details_script(
    file_names: Sequence[str], image_indices: Sequence[Sequence[int]], crop_boxes: Sequence[Sequence[Sequence[int]]]
) -> str:
    """Return the script with the data that is too large to inline.

    Args:
        file_names: By image index.
        image_indices: For each cluster, all images in which it has a region.
        crop_boxes: For each cluster, the box of each crop in its sprite sheet.
    """
    return format_data_script("namesLoaded", {"files": file_names, "images": image_indices, "boxes": crop_boxes})


def format_data_script(callback_name: str, data: object) -> str:
    """Return a script that passes `data` to a function of the page. A `file:` page can load scripts, but not fetch."""
    text = json.dumps(data, separators=(",", ":"))
    return f"{callback_name}(JSON.parse({json.dumps(text)}));\n"  # browsers parse JSON faster than an object literal


def _compute_priority(exemplars: ClusterExemplars, image_count: int) -> float:
    """Favor confident, coherent clusters that occur in many images and resemble no known class."""
    return float(exemplars.quality**2 * image_count**0.3 * (1 - exemplars.known_class_probability))

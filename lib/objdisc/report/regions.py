"""The script that lists the regions which the page can show."""

from collections.abc import Sequence

import numpy as np

from objdisc.clustering.incremental import RegionIndex
from objdisc.report.exemplars import iterate_members
from objdisc.report.previews import PreviewIndex
from objdisc.report.summary import ReportSummary, format_data_script
from objdisc.run_store.clusters import ClusterStore
from objdisc.structures.arrays import Array, group_indices

REGIONS_SCRIPT_NAME = "regions.js"
SCORE_SCALE = 1000  # the script has scores and typicalities as integers
UNKNOWN_SCORE = -1  # of a region that is not among its cluster's stored examples


def list_regions(
    clusters: ClusterStore, summary: ReportSummary, previews: PreviewIndex, missing_indices: Sequence[int]
) -> list[Array]:
    """List each cluster's regions in the images that have a preview, or a crop in the cluster's sprite sheet.

    Returns:
        By cluster id, [N, 7] integers: the image index, the box, the score, and the score times the cosine similarity
        to the centroid.
    """
    assignments = clusters.read_assignments()
    has_preview = np.isin(assignments.image_indices, list(previews.original_sizes))
    tables = []
    for (cluster_id, rows), (examples, similarities) in zip(
        group_indices(assignments.cluster_ids), iterate_members(clusters, missing_indices), strict=True
    ):
        has_crop = np.isin(assignments.image_indices[rows], summary.clusters[cluster_id].crop_image_indices)
        regions = assignments[rows[has_preview[rows] | has_crop]]
        scores = np.full((len(regions), 2), UNKNOWN_SCORE)
        if len(examples):
            # Rounding down keeps a comparison with a score cut-off exact.
            example_scores = np.column_stack([examples.scores, examples.scores * similarities.clip(min=0)])
            indices = RegionIndex(examples).find(regions)
            scores[indices >= 0] = np.floor(SCORE_SCALE * example_scores[indices[indices >= 0]].astype(np.float64))
        tables.append(np.column_stack([regions.image_indices, regions.boxes.round(), scores]).astype(np.int64))
    return tables


def format_regions_script(tables: Sequence[Array], previews: PreviewIndex) -> str:
    """Return the script with the result of `list_regions`, and the original size of each previewed image."""
    data = {"sizes": previews.original_sizes, "scale": SCORE_SCALE, "rows": [rows.ravel().tolist() for rows in tables]}
    return format_data_script("regionsLoaded", data)

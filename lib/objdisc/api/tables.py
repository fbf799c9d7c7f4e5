"""A run's regions and clusters as Arrow tables."""

import numpy as np
import pyarrow as pa

from objdisc.data.formats.submission import BOX_COLUMNS
from objdisc.inference.cluster_names import get_reported_names
from objdisc.review.suggestions import Suggestions
from objdisc.run_store.completed_run import CompletedRun
from objdisc.structures.arrays import group_indices
from objdisc.workflows.stored_regions import read_region_scores

_CLUSTER_SCHEMA = pa.schema(
    {
        "cluster_id": pa.int64(),
        "name": pa.string(),
        "suggested_name": pa.string(),
        "region_count": pa.int64(),
        "image_count": pa.int64(),
        "threshold": pa.float64(),
    }
)


def build_region_table(run: CompletedRun) -> pa.Table:
    """Return the rows of `discovery.csv`, with each region's cluster name and its score, or null if it has none."""
    table = run.discovery_table
    scores = read_region_scores(run)
    names = [run.detector_metadata.get_cluster_name(cluster_id) for cluster_id in table.cluster_ids.tolist()]
    return pa.table(
        {
            "image_id": pa.array(table.image_ids, pa.string()),
            **dict(zip(BOX_COLUMNS, table.boxes.T, strict=True)),
            "cluster_id": table.cluster_ids,
            "name": pa.array(names, pa.string()),
            "score": pa.array(scores, mask=np.isnan(scores)),
        }
    )


def build_cluster_table(run: CompletedRun) -> pa.Table:
    """Return one row for each reported cluster, by ascending id."""
    table = run.discovery_table
    image_ids = {cluster_id: table.image_ids[rows] for cluster_id, rows in group_indices(table.cluster_ids)}
    suggestions = Suggestions.read(run.path, run.cluster_result.clustering_history)
    suggested_names = suggestions.get_confident_names() if suggestions else {}
    rows = [
        {
            "cluster_id": cluster_id,
            "name": name,
            "suggested_name": suggested_names.get(cluster_id),
            "region_count": len(image_ids.get(cluster_id, ())),
            "image_count": len(set(image_ids.get(cluster_id, ()))),
            "threshold": run.detector_metadata.thresholds[cluster_id],
        }
        for cluster_id, name in get_reported_names(run.detector_metadata).items()
    ]
    return pa.Table.from_pylist(rows, _CLUSTER_SCHEMA)

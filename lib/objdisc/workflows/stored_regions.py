"""What `extract` stored about the rows of a run's `discovery.csv`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from objdisc.clustering.incremental import RegionIndex
from objdisc.data.annotations import BOX_DECIMALS, SCORE_DECIMALS
from objdisc.errors import InputError
from objdisc.run_store.completed_run import CompletedRun
from objdisc.storage.parquet import read_table
from objdisc.structures.arrays import Array
from objdisc.structures.regions import ScoredBoxes
from objdisc.structures.table import ImageBoxes, column

MISSING_REGIONS_REASON = "discovery.csv has rows that the working files of `extract` lack"


@dataclass(frozen=True, kw_only=True)
class _EmbeddedBoxes(ImageBoxes):
    embeddings: Array = column("embeddings")


def read_region_scores(run: CompletedRun) -> Array:
    """Return the [R] scores, rounded as in the exports. A score is NaN if its row was edited or its shard is gone."""
    scores = np.full(len(run.discovery_table), np.nan)
    for rows, regions in _iterate_stored_regions(run, ScoredBoxes):
        scores[rows] = regions.scores
    return scores.round(SCORE_DECIMALS)


def read_region_embeddings(run: CompletedRun) -> Array:
    """Return the [R, E] float32 embeddings, or raise `InputError` if one is not stored."""
    parts = list(_iterate_stored_regions(run, _EmbeddedBoxes))
    if not parts or sum(len(rows) for rows, _ in parts) < len(run.discovery_table):
        raise InputError(f"cannot read the embeddings of {run.path}: {MISSING_REGIONS_REASON}")
    embeddings = np.empty((len(run.discovery_table), parts[0][1].embeddings.shape[1]), np.float32)
    for rows, regions in parts:
        embeddings[rows] = regions.embeddings
    return embeddings


def _iterate_stored_regions[TableType: ImageBoxes](
    run: CompletedRun, table_type: type[TableType]
) -> Iterator[tuple[Array, TableType]]:
    """Yield, for each shard, the indices of the rows of `discovery.csv` that it has, and their regions."""
    increments = run.list_extract_increments()
    table = _round_boxes(ImageBoxes(image_indices=run.image_indices, boxes=run.discovery_table.boxes))
    order = np.argsort(table.image_indices, kind="stable")
    sorted_image_indices = table.image_indices[order]
    for path in (path for increment in increments if increment.is_complete() for path in increment.list_shard_paths()):
        regions = read_table(path, table_type)
        start, stop = sorted_image_indices.searchsorted([regions.image_indices.min(), regions.image_indices.max() + 1])
        rows = order[start:stop]
        region_indices = RegionIndex(_round_boxes(regions)).find(table[rows])
        yield rows[region_indices >= 0], regions[region_indices[region_indices >= 0]]


def _round_boxes(table: ImageBoxes) -> ImageBoxes:
    boxes = table.boxes.astype(np.float64).round(BOX_DECIMALS)
    return ImageBoxes(image_indices=table.image_indices, boxes=boxes.astype(np.float32))

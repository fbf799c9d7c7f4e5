"""Regions: candidate objects with their embeddings. docs/formats.md lists the stored columns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from objdisc.structures.arrays import Array, sample_evenly
from objdisc.structures.table import ImageBoxes, Table, column, column_group

UNKNOWN_CLASS = -1  # the class index of a region or cluster that belongs to no known class
UNASSIGNED = -1  # the cluster id of a region that belongs to no cluster


@dataclass(frozen=True, kw_only=True)
class KnownClassPredictions(Table):
    """The most probable known class of each region."""

    classes: Array = column("known_classes")  # [R]
    probabilities: Array = column("known_probabilities")  # [R]
    scores: Array = column("known_scores")  # [R] the probability combined with the localization quality
    prototype_z_scores: Array = column("typicality")  # [R] of the similarity to the class's prototype


@dataclass(frozen=True, kw_only=True)
class NamePredictions(Table):
    """The K best queries of each region, by descending score. Synonyms share one id, so an id can repeat."""

    ids: Array = column("name_ids")  # [R, K] into the names of the generator's vocabulary
    scores: Array = column("name_scores")  # [R, K] float16

    def to_dense_scores(self, name_count: int) -> Array:
        """Return the [R, name_count] scores of all names, with 0 for those that are not among a region's best."""
        dense_scores = np.zeros((len(self), name_count), np.float32)
        np.maximum.at(dense_scores, (np.arange(len(self))[:, None], self.ids), self.scores)
        return dense_scores

    def compute_perplexity(self) -> float:
        """Return the effective number of distinct best names. Each region counts with its best name's score."""
        totals = np.bincount(self.ids[:, 0], self.scores[:, 0])
        fractions = totals[totals > 0] / totals.sum()
        return float(np.exp(-fractions @ np.log(fractions)))


@dataclass(frozen=True, kw_only=True)
class RegressionPairs(Table):
    """Training pairs for a box regressor: P boxes per region, of which the first is the region's own."""

    box_features: Array = column("hidden")  # [R, P * F] float16
    box_deltas: Array = column("offsets")  # [R, P * 4] from each box to the region's box

    @property
    def pair_count(self) -> int:
        return int(self.box_deltas.shape[1] // 4)

    @property
    def feature_dim(self) -> int:
        return int(self.box_features.shape[1] // self.pair_count)

    def select_first_pair(self) -> RegressionPairs:
        """Return only the pair of each region's own box, which is all that inference needs."""
        return RegressionPairs(box_features=self.box_features[:, : self.feature_dim], box_deltas=self.box_deltas[:, :4])


@dataclass(frozen=True, kw_only=True)
class ScoredBoxes(ImageBoxes):
    """Boxes with the confidence that each one fits an object."""

    scores: Array = column("scores")  # [R] from 0 to 1


@dataclass(frozen=True, kw_only=True)
class RegionAttributes(ScoredBoxes):
    """What a proposal generator predicts for each box. A generator may omit any optional field."""

    truncated_side_counts: Array | None = column("cut_sides", optional=True)  # [R] sides on the image border
    vote_counts: Array | None = column("votes", optional=True)  # [R] proposals that were refined to this box
    known: KnownClassPredictions | None = column_group(KnownClassPredictions)
    names: NamePredictions | None = column_group(NamePredictions)
    regression_pairs: RegressionPairs | None = column_group(RegressionPairs)


@dataclass(frozen=True, kw_only=True)
class Regions(RegionAttributes):
    """Proposed boxes with their embeddings."""

    embeddings: Array = column("embeddings")  # [R, E] float16


@dataclass(frozen=True, kw_only=True)
class AssignedRegions(Regions):
    """Regions with the cluster of each."""

    cluster_ids: Array = column("clusters")  # [R]


@dataclass(frozen=True, kw_only=True)
class ClusterAssignments(ImageBoxes):
    """The boxes of clustered regions, with the cluster of each."""

    cluster_ids: Array = column("clusters")  # [R]


@dataclass(frozen=True)
class RegionStream:
    """Regions that are read in batches, in the same order on every pass."""

    region_count: int
    read_batches: Callable[[], Iterator[Regions]]
    semantic_dim: int = 0  # the last columns of each embedding, which determine the region's names

    @classmethod
    def from_regions(cls, regions: Regions, semantic_dim: int = 0) -> Self:
        """Wrap in-memory regions as a stream of one batch."""
        return cls(len(regions), lambda: iter([regions]), semantic_dim)

    def iterate_with_slices(self) -> Iterator[tuple[slice, Regions]]:
        """Yield each non-empty batch with the slice of the stream that it covers."""
        start = 0
        for batch in filter(len, self.read_batches()):
            yield slice(start, start + len(batch)), batch
            start += len(batch)

    def select(self, keep_mask: Array) -> Regions:
        """Read the regions for which the [R] `keep_mask` is true into memory."""
        return Regions.concatenate([batch[keep_mask[rows]] for rows, batch in self.iterate_with_slices()])

    def sample(self, max_count: int) -> Regions:
        """Read up to `max_count` evenly spaced regions into memory."""
        keep_mask = np.zeros(self.region_count, dtype=bool)
        keep_mask[sample_evenly(self.region_count, max_count)] = True
        return self.select(keep_mask)

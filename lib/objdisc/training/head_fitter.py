"""Fitting groups of heads on the examples that the `cluster` stage stored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from objdisc.config import TrainSettings
from objdisc.models.cluster_heads import ClusterHeads, HeadInputs
from objdisc.run_store.clusters import CLUSTERS_PER_GROUP, ClusterStore
from objdisc.structures.arrays import Array
from objdisc.structures.regions import UNASSIGNED, AssignedRegions, Regions
from objdisc.training.cluster_heads import fit_box_regressor, fit_logistic_classifiers, fit_margin_classifiers


@dataclass(frozen=True)
class _WeightedExamples:
    regions: AssignedRegions
    weights: Array | float  # broadcasts to [R, K]: the number of regions that each example represents for each head

    @classmethod
    def from_negatives(cls, regions: Regions, weights: Array | float) -> _WeightedExamples:
        return cls(AssignedRegions.from_table(regions, cluster_ids=np.full(len(regions), UNASSIGNED)), weights)


class HeadFitter:
    """Keeps a sample of all clusters in memory, and reads one group's examples at a time."""

    def __init__(self, clusters: ClusterStore, settings: TrainSettings, device: torch.device) -> None:
        self._clusters = clusters
        self._settings = settings
        self._device = device
        self._projection = clusters.read_projection()
        self._sample = clusters.read_sample()
        self._dropped_regions = clusters.read_dropped_regions()
        summary = clusters.read_summary()
        self._cluster_sizes = summary.sizes
        pairs = self._sample.regression_pairs
        self._initial_heads = ClusterHeads.from_centroids(
            torch.tensor(summary.centroids, device=device),
            torch.tensor(summary.known_classes, device=device),
            box_feature_dim=0 if pairs is None else pairs.feature_dim,
        )
        self._background = None
        teacher = clusters.read_result().teacher
        if teacher:
            regions = clusters.read_background()
            self._background = _WeightedExamples.from_negatives(
                regions, teacher.background_count / max(1, len(regions))
            )

    def list_cluster_ids(self, group_index: int) -> range:
        """Return the clusters of one group."""
        first_id = group_index * CLUSTERS_PER_GROUP
        return range(first_id, min(first_id + CLUSTERS_PER_GROUP, len(self._cluster_sizes)))

    def get_initial_heads(self, group_index: int) -> ClusterHeads:
        """Return a copy of one group's untrained heads."""
        return self._initial_heads[torch.tensor(self.list_cluster_ids(group_index), device=self._device)]

    def fit_heads(self, group_index: int, cluster_ids: Sequence[int]) -> ClusterHeads:
        """Return the trained heads of `cluster_ids`, which must all belong to one group."""
        parts = self._collect_examples(group_index, np.array(cluster_ids))
        regions = AssignedRegions.concatenate([part.regions for part in parts])
        vectors = torch.tensor(self._projection.project_regions(regions), device=self._device)
        inputs = HeadInputs.from_regions(regions, vectors)
        example_ids = torch.tensor(regions.cluster_ids, device=self._device)
        head_indices = torch.tensor(cluster_ids, device=self._device)

        heads = self._initial_heads[head_indices]
        if self._settings.classifier:
            weights = [np.broadcast_to(part.weights, (len(part.regions), len(cluster_ids))) for part in parts]
            sample_weights = inputs.scores.new_tensor(np.concatenate(weights))
            fit_classifiers = fit_logistic_classifiers if self._background else fit_margin_classifiers
            heads = fit_classifiers(self._initial_heads, head_indices, inputs, example_ids, sample_weights)
        if self._settings.regressor and inputs.regressor_inputs is not None and inputs.box_deltas is not None:
            masks = (example_ids == cluster_id for cluster_id in cluster_ids)
            regressors = [fit_box_regressor(inputs.regressor_inputs[mask], inputs.box_deltas[mask]) for mask in masks]
            heads = replace(heads, regressors=torch.stack(regressors))
        return heads

    def _collect_examples(self, group_index: int, cluster_ids: Array) -> list[_WeightedExamples]:
        members = self._clusters.read_group_examples(group_index)
        example_counts = np.bincount(members.cluster_ids)[members.cluster_ids]
        other_groups = self._sample[self._sample.cluster_ids // CLUSTERS_PER_GROUP != group_index]
        parts = [
            _WeightedExamples(members, (self._cluster_sizes[members.cluster_ids] / example_counts)[:, None]),
            _WeightedExamples(other_groups, self._cluster_sizes.sum() / len(self._sample)),
        ]
        dropped = self._dropped_regions
        if dropped is not None:  # each is a negative for its former cluster only
            parts.append(_WeightedExamples.from_negatives(dropped, dropped.cluster_ids[:, None] == cluster_ids))
        if self._background:
            parts.append(self._background)
        return parts

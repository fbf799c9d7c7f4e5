"""The per-region inputs of clustering: a vector, a quality score and a verified known class."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from objdisc.clustering.disk_matrix import DiskBackedMatrix
from objdisc.clustering.faiss_index import NEIGHBOR_COUNT, NearestNeighborIndex, Neighbors
from objdisc.clustering.name_codes import compute_code_weight, encode_names
from objdisc.clustering.projection import EmbeddingProjection
from objdisc.config import ClusterSettings
from objdisc.structures.arrays import Array, l2_normalize
from objdisc.structures.regions import UNKNOWN_CLASS, KnownClassPredictions, Regions, RegionStream

# The sample in which neighbors are searched. Its limit keeps the search linear in the number of regions.
MAX_REFERENCE_REGIONS = 50_000
# A region is predicted to be of a known class only if it exceeds both thresholds.
MIN_KNOWN_SCORE = 0.6
MIN_PROTOTYPE_Z_SCORE = -2.0
REFERENCE_QUANTILE = 0.8


@dataclass(frozen=True)
class ClusteringParameters:
    """The hyperparameters of clustering, which experiments vary by name. Zero disables a step."""

    whitening: float = 0.25  # the power of its variance by which each principal component is divided
    semantic_power: float = 0.2  # the exponent of the names' perplexity in the weight of the semantic features
    name_weight: float = 1  # the largest weight of the code of a region's names in its vector
    smoothing: float = 0.15  # the weight of each near neighbor in a region's vector
    vote_power: float = 0.5  # the exponent of the neighbors' mean vote count in a region's quality
    cut_discount: float = 0.08  # the fraction of its quality that a region loses per truncated side
    agreement: float = 0.4  # the minimum mean probability of a region's known class among its neighbors
    trim: float = 0.55  # the `min_score_ratio` of outlier removal
    agreement_neighbors: int = NEIGHBOR_COUNT  # the nearest neighbors that `agreement` averages over
    count_factor: float = 3.3  # the maximum number of clusters, over the square root of the number of regions
    extra_clusters: float = 0  # the clusters that k-means makes in addition for each one, and that are merged again
    frequency_power: float = 0.3  # the exponent of a cluster's number of images in its rank

    @classmethod
    def from_settings(cls, settings: ClusterSettings) -> Self:
        """Return the parameters of `cluster.method`."""
        if settings.method == "agglomerative":
            return cls(
                whitening=0.15,
                smoothing=0.25,
                agreement_neighbors=6,
                count_factor=2.6,
                extra_clusters=1,
                frequency_power=0.1,
            )
        return cls()


class _BatchStatistics(NamedTuple):
    vectors: Array  # [R, D]
    quality: Array  # [R]
    agreement_mask: Array  # [R] whether the neighbors agree with the region's known class


@dataclass(frozen=True)
class RegionStatistics:
    """What clustering computes for each region of a stream. None of it depends on the seed."""

    projection: EmbeddingProjection
    vectors: DiskBackedMatrix  # [R, D] the input of k-means: the projection's output, then any code of the names
    image_indices: Array  # [R]
    quality: Array  # [R] higher for a well-localized, complete object
    predicted_classes: Array  # [R] the known class that the generator predicts with confidence, or UNKNOWN_CLASS
    verified_classes: Array  # [R] that class if the region's neighbors agree, or UNKNOWN_CLASS

    @classmethod
    def from_regions(cls, stream: RegionStream, parameters: ClusteringParameters) -> Self:
        """Compute the statistics with whitening, and with each region's nearest neighbors in other images."""
        references = stream.sample(MAX_REFERENCE_REGIONS)
        column_weights = _compute_column_weights(references, stream.semantic_dim, parameters.semantic_power)
        projection = EmbeddingProjection.fit(references, parameters.whitening, column_weights)
        index = NearestNeighborIndex(
            projection.project_regions(references),
            references.image_indices,
            exact=stream.region_count <= MAX_REFERENCE_REGIONS,
        )
        code_weight = parameters.name_weight * compute_code_weight(references.names) if references.names else 0

        def compute_batch_statistics(regions: Regions) -> _BatchStatistics:
            vectors = projection.project_regions(regions)
            neighbors = index.find_neighbors(vectors, regions.image_indices)
            nearest_neighbors = neighbors.select_nearest(parameters.agreement_neighbors)
            vectors = neighbors.smooth_vectors(vectors, index.vectors, parameters.smoothing)
            if code_weight and regions.names is not None:
                vectors = l2_normalize(np.hstack([vectors, code_weight * encode_names(regions.names)]))
            return _BatchStatistics(
                vectors=vectors,
                quality=_compute_quality(regions, references, neighbors, parameters),
                agreement_mask=_check_neighbor_agreement(regions, references, nearest_neighbors, parameters.agreement),
            )

        return cls._collect_batches(stream, projection, compute_batch_statistics)

    @classmethod
    def from_raw_embeddings(cls, stream: RegionStream) -> Self:
        """Use the embeddings and scores unchanged, and verify no known class."""
        projection = EmbeddingProjection.create_identity(stream.sample(1).embeddings.shape[1])

        def compute_batch_statistics(regions: Regions) -> _BatchStatistics:
            return _BatchStatistics(projection.project_regions(regions), regions.scores, np.zeros(len(regions), bool))

        return cls._collect_batches(stream, projection, compute_batch_statistics)

    @classmethod
    def _collect_batches(
        cls,
        stream: RegionStream,
        projection: EmbeddingProjection,
        compute_batch_statistics: Callable[[Regions], _BatchStatistics],
    ) -> Self:
        vectors = DiskBackedMatrix()
        image_indices = np.zeros(stream.region_count, np.int32)
        quality = np.zeros(stream.region_count, np.float32)
        predicted_classes = np.zeros(stream.region_count, np.int32)
        verified_classes = np.zeros(stream.region_count, np.int32)
        for rows, regions in stream.iterate_with_slices():
            batch_statistics = compute_batch_statistics(regions)
            vectors.append_rows(batch_statistics.vectors)
            image_indices[rows] = regions.image_indices
            quality[rows] = batch_statistics.quality
            predicted_classes[rows] = _predict_known_classes(regions)
            verified_classes[rows] = np.where(batch_statistics.agreement_mask, predicted_classes[rows], UNKNOWN_CLASS)
        return cls(projection, vectors, image_indices, quality, predicted_classes, verified_classes)

    def remove_name_codes(self, vectors: Array) -> Array:
        """Return the unit vectors in the projection's output space of [K, D] centroids or sums of `vectors`."""
        return l2_normalize(vectors[:, : self.projection.output_dim])

    def compute_cluster_score(self, member_indices: Array, vector_sum: Array, frequency_power: float) -> float:
        """Score a cluster by its members' quality, their similarity and their number of distinct images.

        Args:
            vector_sum: The sum of the members' vectors.
        """
        compactness = np.linalg.norm(vector_sum) / len(member_indices)
        image_count = len(np.unique(self.image_indices[member_indices]))
        return float(self.quality[member_indices].mean() * compactness * image_count**frequency_power)

    def remove_outliers(self, member_indices: Array, min_score_ratio: float) -> Array:
        """Return the members that score at least `min_score_ratio` times the cluster's `REFERENCE_QUANTILE`.

        A member's score is its quality times its cosine similarity to the centroid. The threshold is relative because
        no absolute one suits every class.
        """
        centroid = l2_normalize(self.vectors.sum_rows(member_indices))
        similarities = np.concatenate([block @ centroid for block in self.vectors.read_blocks(member_indices)])
        member_scores = self.quality[member_indices] * similarities.clip(min=0)
        min_score = min_score_ratio * np.quantile(member_scores, REFERENCE_QUANTILE)
        return np.asarray(member_indices[member_scores >= min_score])


def _compute_column_weights(regions: Regions, semantic_dim: int, semantic_power: float) -> Array:
    """Return the [E] weights of the embeddings' columns. Those of the semantic features grow with the variety of names.

    Among hundreds of names, they separate classes best. Among a few, the classes share names and differ in appearance.
    """
    weights = np.ones(regions.embeddings.shape[1])
    if semantic_dim and regions.names is not None:
        weights[-semantic_dim:] = regions.names.compute_perplexity() ** semantic_power
    return weights


def _compute_quality(
    regions: Regions, references: Regions, neighbors: Neighbors, parameters: ClusteringParameters
) -> Array:
    quality = regions.scores
    if regions.vote_counts is not None and references.vote_counts is not None:
        # The neighbors of a complete object have many votes too. Those of a part or a texture do not.
        neighbor_log_votes = np.log(references.vote_counts)[neighbors.indices]
        mean_log_votes = neighbors.average_values(neighbor_log_votes, default=np.log(regions.vote_counts))
        quality = quality * np.exp(parameters.vote_power * mean_log_votes)
    if regions.truncated_side_counts is not None:
        quality = quality * (1 - parameters.cut_discount) ** regions.truncated_side_counts
    return np.asarray(quality)


def _predict_known_classes(regions: Regions) -> Array:
    if regions.known is None:
        return np.full(len(regions), UNKNOWN_CLASS)
    is_confident = (regions.known.scores > MIN_KNOWN_SCORE) & (regions.known.prototype_z_scores > MIN_PROTOTYPE_Z_SCORE)
    return np.where(is_confident, regions.known.classes, UNKNOWN_CLASS)


def _check_neighbor_agreement(
    regions: Regions, references: Regions, neighbors: Neighbors, min_agreement: float
) -> Array:
    """Return whether the mean probability of each region's known class among its neighbors reaches `min_agreement`.

    One prediction is unreliable: the generator confidently classifies some zebras as horses, but not the majority.
    """
    if regions.known is None or references.known is None:
        return np.zeros(len(regions), bool)
    same_class_mask = references.known.classes[neighbors.indices] == regions.known.classes[:, None]
    neighbor_probabilities = same_class_mask * _mask_outlier_probabilities(references.known)[neighbors.indices]
    agreement = neighbors.average_values(neighbor_probabilities, default=_mask_outlier_probabilities(regions.known))
    return agreement >= min_agreement


def _mask_outlier_probabilities(predictions: KnownClassPredictions) -> Array:
    return np.asarray(predictions.probabilities * (predictions.prototype_z_scores > MIN_PROTOTYPE_Z_SCORE))

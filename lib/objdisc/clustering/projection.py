"""The projection of regions into the vector space in which they are clustered and classified."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import numpy as np
import safetensors.numpy

from objdisc.storage.files import write_bytes
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import Array, l2_normalize
from objdisc.structures.regions import Regions

MAX_COMPONENTS = 256
MIN_SAMPLES_PER_COMPONENT = 8
SIDE_WEIGHT = 0.1


@dataclass(frozen=True)
class EmbeddingProjection:
    """An affine map of a region's normalized embedding, and another of the logarithms of its width and height."""

    mean: Array  # [E]
    matrix: Array  # [E, D]
    mean_log_sides: Array  # [2]
    side_weights: Array  # [2]

    @property
    def output_dim(self) -> int:
        return int(self.matrix.shape[1] + len(self.side_weights))

    @classmethod
    def fit(cls, regions: Regions, whitening: float, column_weights: Array | float = 1) -> Self:
        """Fit a PCA that divides each component by its variance to the power `whitening`.

        Partial whitening keeps the largest components, such as indoors against outdoors, from dominating the others.

        Args:
            column_weights: [E] factors of the normalized embeddings, which apply before the PCA.
        """
        embeddings = l2_normalize(regions.embeddings)
        weights = np.reshape(column_weights, (-1, 1))
        covariance = np.cov(embeddings.T, bias=True) * weights * weights.T
        variances, components = np.linalg.eigh(covariance)  # by ascending variance
        component_count = max(1, min(MAX_COMPONENTS, len(embeddings) // MIN_SAMPLES_PER_COMPONENT))
        matrix = components[:, -component_count:] * variances[-component_count:].clip(min=1e-9) ** -whitening
        return cls(
            mean=embeddings.mean(axis=0),
            matrix=(weights * matrix).astype(np.float32),
            mean_log_sides=_compute_log_sides(regions.boxes, np).mean(axis=0),
            side_weights=np.full(2, SIDE_WEIGHT),
        )

    @classmethod
    def create_identity(cls, embedding_dim: int) -> Self:
        """Return the projection that only normalizes the embedding, and ignores the box."""
        return cls(
            mean=np.zeros(embedding_dim, np.float32),
            matrix=np.eye(embedding_dim, dtype=np.float32),
            mean_log_sides=np.zeros(2),
            side_weights=np.zeros(2),
        )

    @classmethod
    def load(cls, path: StoragePath) -> Self:
        """Read a projection from a safetensors file."""
        tensors = safetensors.numpy.load(path.read_bytes())
        return cls(
            mean=tensors["mean"],
            matrix=tensors["matrix"],
            mean_log_sides=tensors["mean_log_sides"],
            side_weights=tensors["side_weights"],
        )

    def save(self, path: StoragePath) -> None:
        """Write the projection to a safetensors file, whose keys are a storage format."""
        tensors = {
            "mean": self.mean,
            "matrix": self.matrix,
            "mean_log_sides": self.mean_log_sides,
            "side_weights": self.side_weights,
        }
        write_bytes(path, safetensors.numpy.save({key: np.ascontiguousarray(array) for key, array in tensors.items()}))

    def project_regions(self, regions: Regions) -> Array:
        """Return the [R, D + 2] unit vectors of `regions`."""
        vectors: Array = self.project(regions.embeddings, regions.boxes, np, l2_normalize)
        return vectors

    def project(self, embeddings: Any, boxes: Any, array_module: ModuleType, normalize: Callable[[Any], Any]) -> Any:
        """Return the [R, D + 2] unit vectors of [R, E] embeddings and their [R, 4] boxes.

        Args:
            array_module: numpy, or torch for tracing.
            normalize: Scales the rows of that module's arrays to unit length.
        """
        mean = array_module.asarray(self.mean)
        matrix = array_module.asarray(self.matrix)
        mean_log_sides = array_module.asarray(self.mean_log_sides)
        side_weights = array_module.asarray(self.side_weights)
        appearance_features = normalize((normalize(embeddings) - mean) @ matrix)
        size_features = (_compute_log_sides(boxes, array_module) - mean_log_sides) * side_weights
        return normalize(array_module.concatenate([appearance_features, size_features], 1))


def _compute_log_sides(boxes: Any, array_module: ModuleType) -> Any:
    return array_module.log(boxes[:, 2:] - boxes[:, :2])

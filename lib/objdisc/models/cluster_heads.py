"""Each cluster's detection head: a linear classifier and a linear box regressor on the shared regions."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from objdisc.ops.boxes import decode_boxes
from objdisc.structures.regions import UNKNOWN_CLASS, Regions

INITIAL_WEIGHT_SCALE = 10.0
INITIAL_KNOWN_WEIGHT = 3.0
INITIAL_BIAS = -6.0
CLASSIFIER_EXPONENT = 0.25  # of the classifier's probability in a detection's score
REGRESSOR_BIAS_INPUT = 3.0

# The key of each field in heads.safetensors.
_STORED_KEYS = {
    "known_classes": "known_classes",
    "centroids": "centroids",
    "weights": "weights",
    "known_weights": "known_weights",
    "biases": "biases",
    "regressors": "regressors",
}


@dataclass(frozen=True, kw_only=True)
class HeadInputs:
    """Regions as the heads read them. Each tensor has R rows."""

    vectors: Tensor  # [R, D] in the space of the centroids
    scores: Tensor
    known_classes: Tensor
    known_scores: Tensor  # zeros if the generator predicts no classes
    regressor_inputs: Tensor | None = None  # [R, P, F + 1]; the first of P is for the region's own box
    box_deltas: Tensor | None = None  # [R, P, 4]; the regressor's targets

    @classmethod
    def from_regions(cls, regions: Regions, vectors: Tensor) -> HeadInputs:
        """Move `regions` to the device of their projected `vectors`."""
        device = vectors.device
        scores = torch.tensor(regions.scores, device=device)
        known_classes = torch.full_like(scores, UNKNOWN_CLASS, dtype=torch.long)
        known_scores = torch.zeros_like(scores)
        if regions.known is not None:
            known_classes = torch.tensor(regions.known.classes, device=device)
            known_scores = torch.tensor(regions.known.scores, device=device)
        regressor_inputs = None
        box_deltas = None
        pairs = regions.regression_pairs
        if pairs is not None:
            box_features = torch.tensor(pairs.box_features, device=device)
            regressor_inputs = compute_regressor_inputs(
                box_features.unflatten(1, (pairs.pair_count, pairs.feature_dim))
            )
            box_deltas = torch.tensor(pairs.box_deltas, device=device).unflatten(1, (pairs.pair_count, 4))
        return cls(
            vectors=vectors,
            scores=scores,
            known_classes=known_classes,
            known_scores=known_scores,
            regressor_inputs=regressor_inputs,
            box_deltas=box_deltas,
        )


def compute_regressor_inputs(box_features: Tensor) -> Tensor:
    """Standardize [..., F] box features, and append a constant for the bias."""
    feature_dim = int(box_features.shape[-1])  # constant, also when traced
    return F.pad(F.layer_norm(box_features.float(), [feature_dim]), (0, 1), value=REGRESSOR_BIAS_INPUT)


@dataclass(frozen=True, kw_only=True)
class ClusterHeads:
    """The heads of K clusters."""

    known_classes: Tensor  # [K] the known class that the cluster represents, or UNKNOWN_CLASS
    centroids: Tensor  # [K, D]
    weights: Tensor  # [K, D]
    known_weights: Tensor  # [K] on the generator's score for that class
    biases: Tensor  # [K]
    regressors: Tensor  # [K, F + 1, 4] corrections to the generator's boxes

    @classmethod
    def from_centroids(cls, centroids: Tensor, known_classes: Tensor, box_feature_dim: int) -> ClusterHeads:
        """Return untrained heads, which classify by similarity to the centroids and leave boxes unchanged."""
        ones = centroids.new_ones(len(centroids))
        return cls(
            known_classes=known_classes,
            centroids=centroids,
            weights=INITIAL_WEIGHT_SCALE * centroids,
            known_weights=INITIAL_KNOWN_WEIGHT * ones,
            biases=INITIAL_BIAS * ones,
            regressors=ones.new_zeros(len(ones), box_feature_dim + 1, 4),
        )

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], device: torch.device) -> ClusterHeads:
        """Build heads from tensors by stored key."""
        return cls(**{name: tensors[key].to(device) for name, key in _STORED_KEYS.items()})

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors by stored key."""
        return {key: getattr(self, name) for name, key in _STORED_KEYS.items()}

    def __len__(self) -> int:
        return len(self.biases)

    def __getitem__(self, indices: Tensor) -> ClusterHeads:
        return ClusterHeads(**{name: getattr(self, name)[indices] for name in _STORED_KEYS})

    def __setitem__(self, indices: Tensor | slice, heads: ClusterHeads) -> None:
        for name in _STORED_KEYS:
            getattr(self, name)[indices] = getattr(heads, name)

    def compute_logits(self, inputs: HeadInputs) -> Tensor:
        """Return the [R, K] classifier logits."""
        known_scores = (inputs.known_classes[:, None] == self.known_classes) * inputs.known_scores[:, None]
        return inputs.vectors @ self.weights.T + known_scores * self.known_weights + self.biases

    def classify_by_logits(self, inputs: HeadInputs) -> tuple[Tensor, Tensor]:
        """Return each region's best head and its detection score."""
        logits, head_indices = self.compute_logits(inputs).max(dim=1)
        return head_indices, inputs.scores * logits.sigmoid() ** CLASSIFIER_EXPONENT

    def classify_by_centroids(self, inputs: HeadInputs) -> tuple[Tensor, Tensor]:
        """Return each region's nearest centroid and its detection score."""
        similarities, head_indices = (inputs.vectors @ self.centroids.T).max(dim=1)
        return head_indices, inputs.scores * similarities.clamp(0, 1)

    def refine_boxes(self, inputs: HeadInputs, head_indices: Tensor, boxes: Tensor) -> Tensor:
        """Apply to each of [R, 4] `boxes` the regressor of its head, if the generator gives box features."""
        if inputs.regressor_inputs is None:
            return boxes
        deltas = torch.einsum("rh,rhd->rd", inputs.regressor_inputs[:, 0], self.regressors[head_indices])
        return decode_boxes(boxes, deltas)

"""A linear classifier of the labeled classes on region embeddings, for a generator that is not trained on them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from objdisc.structures.regions import KnownClassPredictions, Regions

# The key of each field in base.safetensors.
_STORED_KEYS = {
    "weights": "known.weights",
    "biases": "known.biases",
    "mean": "known.mean",
    "prototypes": "known.prototypes",
    "similarity_means": "known.similarity_means",
    "similarity_stds": "known.similarity_stds",
}


class KnownClassOutputs(NamedTuple):
    """Each tensor has R rows."""

    classes: Tensor
    probabilities: Tensor
    prototype_z_scores: Tensor


@dataclass(frozen=True, kw_only=True)
class KnownClassifier:
    """A softmax over C known classes and a background, which covers other objects and badly localized boxes."""

    weights: Tensor  # [C + 1, E + 1]; the last row is the background's, and the last column reads the region's score
    biases: Tensor  # [C + 1]
    mean: Tensor  # [E] of the normalized embeddings
    prototypes: Tensor  # [C, E] unit vectors
    similarity_means: Tensor  # [C] of each class's examples to its prototype
    similarity_stds: Tensor  # [C]

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> KnownClassifier | None:
        """Build the classifier from a generator's tensors by stored key. Return None if they include none."""
        if _STORED_KEYS["weights"] not in tensors:
            return None
        return cls(**{name: tensors[key] for name, key in _STORED_KEYS.items()})

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors by stored key."""
        return {key: getattr(self, name).contiguous() for name, key in _STORED_KEYS.items()}

    def classify_regions(self, regions: Regions) -> KnownClassPredictions:
        """Return the most probable known class of each region."""
        outputs = self.classify(torch.tensor(regions.embeddings), torch.tensor(regions.scores))
        return KnownClassPredictions(
            classes=outputs.classes.numpy(),
            probabilities=outputs.probabilities.numpy(),
            scores=outputs.probabilities.numpy(),  # the probability already reflects the localization
            prototype_z_scores=outputs.prototype_z_scores.numpy(),
        )

    def classify(self, embeddings: Tensor, scores: Tensor) -> KnownClassOutputs:
        """Compute `classify_regions` from [R, E] embeddings and [R] scores, with tensor operations only."""
        inputs = compute_classifier_inputs(embeddings, scores, self.mean)
        probabilities, classes = F.linear(inputs, self.weights, self.biases).softmax(dim=1)[:, :-1].max(dim=1)
        similarities = (inputs[:, :-1] * self.prototypes[classes]).sum(dim=1)
        z_scores = (similarities - self.similarity_means[classes]) / self.similarity_stds[classes]
        return KnownClassOutputs(classes, probabilities, z_scores)


def compute_classifier_inputs(embeddings: Tensor, scores: Tensor, mean: Tensor) -> Tensor:
    """Return [R, E + 1] inputs: each centered embedding as a unit vector, and the logarithm of the region's score."""
    vectors = F.normalize(F.normalize(embeddings.float()) - mean)
    return torch.cat([vectors, scores.clamp(min=1e-3).log()[:, None]], dim=1)

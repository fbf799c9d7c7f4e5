"""The interface of a proposal generator."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor, nn

from objdisc.models.backbone import Backbone
from objdisc.models.image_batch import ImageBatch, InputSpec
from objdisc.structures.arrays import Array
from objdisc.structures.regions import RegionAttributes
from objdisc.structures.table import column


@dataclass(frozen=True, kw_only=True)
class Proposals(RegionAttributes):
    """A generator's boxes, in image order and then by descending score.

    A generator that pools a backbone's last layer under each box passes the result on, so that an embedder with the
    same backbone need not pool it again.
    """

    pooled_features: Array | None = column("pooled_features", optional=True)  # [R, C] float16
    pooled_from: Backbone | None = None
    semantic_features: Array | None = column("semantic_features", optional=True)  # [R, S] in a text space


class ProposalGenerator(Protocol):
    """Proposes the boxes of the objects in images."""

    @property
    def input_spec(self) -> InputSpec: ...

    def generate_proposals(self, batch: ImageBatch) -> Proposals:
        """Return up to `extract.regions_per_image` boxes per image that score at least `extract.min_score`."""


@dataclass(frozen=True)
class TrainingSample:
    """One image's backbone features and target boxes."""

    features: Tensor  # [H, W, C]; they have gradients if the backbone is being trained
    boxes: Tensor  # [N, 4] in patches
    classes: Tensor | None  # [N]; None for pseudo-labels, which are not exhaustive, so that nothing is background


@runtime_checkable
class TrainableProposalGenerator(ProposalGenerator, Protocol):
    """A generator that `base`, self-training and `train.full_clusters` can train."""

    @property
    def backbone(self) -> Backbone: ...

    @property
    def network(self) -> nn.Module:
        """The trainable module after the backbone. It maps a sequence of `TrainingSample` to named mean losses."""

    def fit_class_statistics(self, samples: Iterable[TrainingSample]) -> None:
        """Compute, after supervised training, whatever is not learned by gradient descent."""

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the weights of `network`, by stored key."""

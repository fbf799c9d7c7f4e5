"""Optional interfaces through which a component becomes part of an ONNX graph.

A graph processes one image with tensor operations only. It keeps padding rows until its last step, because ONNX cannot
reshape an empty batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, cast, runtime_checkable

from torch import Tensor, nn
from torch.nn import functional as F

from objdisc.models.backbone import Backbone
from objdisc.ops.boxes import make_size_tensor
from objdisc.ops.resize import bicubic_kernel, crop_and_resize


class TracedImage:
    """A uint8 [height, width, 3] image. Each backbone's features are computed once."""

    def __init__(self, pixels: Tensor) -> None:
        self.pixels = pixels
        self.size = make_size_tensor(*pixels.shape[:2])  # [2]: width and height
        self._features: dict[Backbone, Tensor] = {}

    def get_features(self, backbone: Backbone) -> Tensor:
        """Return the [H, W, C] features, rounded to float16 as `ImageBatch` stores them."""
        if backbone not in self._features:
            # Traced sizes are tensors.
            width, height = cast("Sequence[int]", backbone.compute_input_sides(self.size.double()).long())
            resized = crop_and_resize(self.pixels, F.pad(self.size, (2, 0))[None], width, height, bicubic_kernel)
            self._features[backbone] = backbone(resized)[0].half().float()
        return self._features[backbone]

    def compute_patch_scale(self, backbone: Backbone) -> Tensor:
        """Return the [4] factors that convert a box from the backbone's patches to pixels."""
        return (self.size / make_size_tensor(*self.get_features(backbone).shape[:2])).repeat(2)


@dataclass(frozen=True, kw_only=True)
class TracedProposals:
    """The tensors of `Proposals` that inference reads. Each has R rows."""

    valid_mask: Tensor
    boxes: Tensor  # in pixels
    scores: Tensor
    known_classes: Tensor | None = None
    known_scores: Tensor | None = None
    box_features: Tensor | None = None  # [R, F]
    pooled_features: Tensor | None = None
    pooled_from: Backbone | None = None
    semantic_features: Tensor | None = None


@runtime_checkable
class TraceableGenerator(Protocol):
    def list_modules(self) -> list[nn.Module]:
        """Return the modules whose parameters the graph needs."""

    def trace_proposals(self, image: TracedImage) -> TracedProposals:
        """Compute `generate_proposals` for one image."""


@runtime_checkable
class TraceableEmbedder(Protocol):
    def list_modules(self) -> list[nn.Module]:
        """Return the modules whose parameters the graph needs."""

    def trace_embeddings(self, image: TracedImage, proposals: TracedProposals) -> Tensor:
        """Compute `embed_regions` for one image."""

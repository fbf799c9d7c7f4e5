"""The `joint` embedder."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdisc.models.backbone import Backbone
from objdisc.models.embedders.crop import CropEmbedder
from objdisc.models.embedders.roi_pooling import RoIPoolingEmbedder
from objdisc.models.image_batch import ImageBatch
from objdisc.models.proposal_generators.base import Proposals
from objdisc.models.tracing import TracedImage, TracedProposals
from objdisc.structures.arrays import Array

CROP_CONTEXT_FACTOR = 1.15


class JointEmbedder:
    """Concatenates unit vectors of equal weight, each of which separates classes that the others confuse.

    The backbone's patches under the box carry the context, and those of an enlarged crop the detail. The generator's
    semantic features, if it has any, carry the category.
    """

    def __init__(self, backbone: Backbone, crop_size: int) -> None:
        self._backbone = backbone
        self._embedders = (
            RoIPoolingEmbedder(backbone),
            CropEmbedder(backbone, crop_size, CROP_CONTEXT_FACTOR, pools_patches=True),
        )
        self.input_spec = self._embedders[0].input_spec.merge(self._embedders[1].input_spec)

    def embed_regions(self, batch: ImageBatch, proposals: Proposals) -> Array:
        parts = [embedder.embed_regions(batch, proposals) for embedder in self._embedders]
        if proposals.semantic_features is not None:
            parts.append(proposals.semantic_features)
        return _join_embeddings([torch.tensor(part) for part in parts]).numpy()

    def list_modules(self) -> list[nn.Module]:
        return [self._backbone]

    def trace_embeddings(self, image: TracedImage, proposals: TracedProposals) -> Tensor:
        parts = [embedder.trace_embeddings(image, proposals) for embedder in self._embedders]
        if proposals.semantic_features is not None:
            parts.append(proposals.semantic_features)
        return _join_embeddings(parts)


def _join_embeddings(parts: list[Tensor]) -> Tensor:
    return torch.cat([F.normalize(part.float()) for part in parts], dim=1).half()

"""The `roi_pooling` embedder."""

import torch
from torch import Tensor, nn

from objdisc.models.backbone import Backbone
from objdisc.models.image_batch import ImageBatch, InputSpec, convert_to_patches
from objdisc.models.proposal_generators.base import Proposals
from objdisc.models.tracing import TracedImage, TracedProposals
from objdisc.ops.pooling import gaussian_roi_pool
from objdisc.structures.arrays import Array


class RoIPoolingEmbedder:
    """Embeds a region as the center-weighted mean of the backbone's last-layer patches under its box."""

    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self.input_spec = InputSpec.from_backbone(backbone)

    @torch.no_grad()
    def embed_regions(self, batch: ImageBatch, proposals: Proposals) -> Array:
        if proposals.pooled_from is self._backbone and proposals.pooled_features is not None:
            return proposals.pooled_features
        embeddings = []
        for item, features in zip(batch.items, batch.get_features(self._backbone), strict=True):
            boxes = proposals.boxes[proposals.image_indices == item.index]
            embeddings.append(self._pool_last_layer(features, convert_to_patches(boxes, item.image, features)))
        return torch.cat(embeddings).half().cpu().numpy()

    def list_modules(self) -> list[nn.Module]:
        return [self._backbone]

    def trace_embeddings(self, image: TracedImage, proposals: TracedProposals) -> Tensor:
        if proposals.pooled_from is self._backbone and proposals.pooled_features is not None:
            return proposals.pooled_features
        boxes = proposals.boxes / image.compute_patch_scale(self._backbone)
        return self._pool_last_layer(image.get_features(self._backbone), boxes).half()

    def _pool_last_layer(self, features: Tensor, boxes: Tensor) -> Tensor:
        return gaussian_roi_pool(features[..., -self._backbone.out_channels[-1] :].float(), boxes)

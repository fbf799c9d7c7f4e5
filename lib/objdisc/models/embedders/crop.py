"""The `crop` embedder."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from objdisc.backends.devices import pin_memory
from objdisc.data.images import DecodedImage
from objdisc.models.backbone import Backbone
from objdisc.models.image_batch import ImageBatch, InputSpec
from objdisc.models.proposal_generators.base import Proposals
from objdisc.models.tracing import TracedImage, TracedProposals
from objdisc.ops.boxes import scale_boxes
from objdisc.ops.pooling import POOLING_RELATIVE_STD, compute_gaussian_weights
from objdisc.ops.resize import bicubic_kernel, crop_and_resize
from objdisc.structures.arrays import Array

MAX_CROP_BATCH_SIZE = 512


class CropEmbedder:
    """Embeds a region from its crop, which is stretched to a square."""

    def __init__(
        self, backbone: Backbone, crop_size: int, context_factor: float = 1.0, pools_patches: bool = False
    ) -> None:
        """Create the embedder.

        Args:
            context_factor: scales each box about its center before it is cropped.
            pools_patches: whether to take the center-weighted mean of the crop's patches, and not its class token.
        """
        self._backbone = backbone
        self._context_factor = context_factor
        self._pools_patches = pools_patches
        self._crop_size = max(1, round(crop_size / backbone.patch_size)) * backbone.patch_size
        self.input_spec = replace(InputSpec.from_backbone(backbone), backbones=())  # it reads no dense features
        self._run_batches = backbone.backend.wrap_function(
            lambda crops: {"embeddings": self._embed_crops(crops)}, MAX_CROP_BATCH_SIZE
        )

    @torch.no_grad()
    def embed_regions(self, batch: ImageBatch, proposals: Proposals) -> Array:
        if not len(proposals):
            return np.zeros((0, self._backbone.out_channels[-1]), np.float16)
        crops: list[Tensor] = []
        crop_indices = []
        for item in batch.items:
            boxes = proposals.boxes[proposals.image_indices == item.index]
            if len(boxes):
                # A class-aware generator can propose one box for several classes.
                distinct_boxes, inverse_indices = np.unique(boxes, axis=0, return_inverse=True)
                areas = self._add_context(torch.tensor(distinct_boxes), torch.tensor(item.image.original_size))
                crop_indices.append(len(crops) + inverse_indices)
                crops += self._crop_boxes(item.image, areas.numpy()).unbind()
        embeddings = torch.cat([outputs["embeddings"] for _, outputs in self._run_batches(crops)])
        return np.asarray(embeddings.cpu().numpy()[np.concatenate(crop_indices)])

    def list_modules(self) -> list[nn.Module]:
        return [self._backbone]

    def trace_embeddings(self, image: TracedImage, proposals: TracedProposals) -> Tensor:
        areas = self._add_context(proposals.boxes, image.size)
        return self._embed_crops(crop_and_resize(image.pixels, areas, self._crop_size, self._crop_size, bicubic_kernel))

    def _add_context(self, boxes: Tensor, image_size: Tensor) -> Tensor:
        if self._context_factor == 1:
            return boxes
        return scale_boxes(boxes, self._context_factor).clamp(min=0).minimum(image_size.repeat(2))

    def _embed_crops(self, crops: Tensor) -> Tensor:
        if not self._pools_patches:
            return self._backbone.extract_global_features(crops).half()
        grid_size = self._crop_size // self._backbone.patch_size
        features: Tensor = self._backbone(crops)[..., -self._backbone.out_channels[-1] :]  # [R, H, W, C]
        box = scale_boxes(F.pad(features.new_full((1, 2), grid_size), (2, 0)), 1 / self._context_factor)
        weights = compute_gaussian_weights(box, grid_size, grid_size, POOLING_RELATIVE_STD)
        return (weights @ features.flatten(1, 2))[:, 0].half()

    def _crop_boxes(self, image: DecodedImage, boxes: Array) -> Tensor:
        """Return dense uint8 [R, 3, size, size] crops. A GPU cuts its own, because Pillow would keep it waiting."""
        device = self._backbone.device
        if device.type == "cpu":
            crops = np.array([image.crop(box, self._crop_size, Image.Resampling.BICUBIC) for box in boxes.tolist()])
            return torch.from_numpy(crops).permute(0, 3, 1, 2)
        pixels, scaled_boxes = (
            pin_memory(torch.from_numpy(array), device).to(device, non_blocking=True)
            for array in (np.array(image.image), image.scale_boxes(boxes))
        )
        resized = crop_and_resize(pixels, scaled_boxes, self._crop_size, self._crop_size, bicubic_kernel)
        return resized.to(torch.uint8, memory_format=torch.contiguous_format)

"""The pretrained feature extractor: a timm ViT, or a ResNet-50."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from safetensors import SafetensorError
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import ResNet, VisionTransformer
from torch import Tensor, nn
from torch.nn import functional as F

from objdisc.backends.base import InferenceBackend
from objdisc.backends.devices import pin_memory
from objdisc.backends.kernels import should_use_fused_attention
from objdisc.config import DINO_RESNET, BackboneSettings
from objdisc.errors import InputError, format_cause
from objdisc.models.architectures import get_architecture, make_architecture_error
from objdisc.models.weights import BackboneSpec, resolve_weights_path
from objdisc.storage.files import as_local_path

RESNET_STRIDE = 16
MAX_UNFUSED_GRID_SIZE = 48  # the memory of unfused attention grows with the fourth power of the grid size
MIN_DECODED_SIDE = 960  # keeps detail for crops
MAX_IMAGE_BATCH_SIZE = 64
MAX_SAME_SHAPE_BATCH_SIZE = 16
GPU_BYTES_PER_FEATURE = 128  # an upper estimate of the backbone's and the generator's activations


class Backbone(nn.Module):
    """Maps uint8 pixels to one grid of patch features, concatenated from three depths.

    Attributes:
        cache_key: identifies its features in a `FeatureCache`. None if they must not be cached.
    """

    def __init__(
        self, network: nn.Module, max_grid_size: int, backend: InferenceBackend, cache_key: str | None = None
    ) -> None:
        super().__init__()
        self.network: Any = network
        self.max_grid_size = max_grid_size
        self.backend = backend
        self.cache_key = cache_key
        layer_info: Any = network.feature_info
        if isinstance(network, VisionTransformer):
            self.patch_size: int = network.patch_embed.patch_size[0]
            self._out_indices = [len(layer_info) * third // 3 - 1 for third in (1, 2, 3)]
            is_fused = should_use_fused_attention(backend.device, backend.uses_bf16)
            blocks: Any = network.blocks
            for block in blocks:
                block.attn.fused_attn = is_fused or max_grid_size > MAX_UNFUSED_GRID_SIZE
        else:
            self.patch_size = RESNET_STRIDE
            self._out_indices = [2, 3, 4]
        self.out_channels: list[int] = [layer_info[index]["num_chs"] for index in self._out_indices]
        self._pixel_mean: Tensor = nn.Buffer(torch.tensor(IMAGENET_DEFAULT_MEAN)[:, None, None], persistent=False)
        self._pixel_std: Tensor = nn.Buffer(torch.tensor(IMAGENET_DEFAULT_STD)[:, None, None], persistent=False)
        self.requires_grad_(False).eval().to(backend.device)
        self._run_batches = backend.wrap_function(
            lambda pixels: {"features": self(pixels).half()}, MAX_SAME_SHAPE_BATCH_SIZE
        )

    @property
    def device(self) -> torch.device:
        return self.backend.device

    @property
    def batch_size(self) -> int:
        """Images per batch. One image fills a CPU's caches; a GPU takes what its memory holds."""
        if self.device.type != "cuda":
            return 1
        total_bytes: int = torch.cuda.get_device_properties(self.device).total_memory
        bytes_per_image = GPU_BYTES_PER_FEATURE * self.max_grid_size**2 * sum(self.out_channels)
        return max(1, min(MAX_IMAGE_BATCH_SIZE, total_bytes // bytes_per_image))

    @property
    def min_decoded_side(self) -> int:
        """The length of an image's long side beyond which more pixels are not used."""
        return max(self.max_grid_size * self.patch_size, MIN_DECODED_SIDE)

    def get_input_size(self, image_size: tuple[int, int]) -> tuple[int, int]:
        """Return the width and height to which an image of `image_size` is resized."""
        width, height = self.compute_input_sides(np.array(image_size)).astype(int).tolist()
        return width, height

    def compute_input_sides(self, sides: Any) -> Any:
        """Round an array or tensor of sides to whole patches, `max_grid_size` on the long side, without padding."""
        return (sides * self.max_grid_size / sides.max()).round().clip(min=1) * self.patch_size

    def preprocess_image(self, image: Image.Image) -> Tensor:
        """Resize an RGB image to a uint8 [3, height, width] tensor on the CPU."""
        resized = image.resize(self.get_input_size(image.size), Image.Resampling.BICUBIC)
        return pin_memory(torch.from_numpy(np.array(resized)), self.device).permute(2, 0, 1)

    def extract_features(self, images: Sequence[Tensor]) -> list[Tensor]:
        """Return the float16 [H, W, C] features of preprocessed images of any sizes, without gradients."""
        features: dict[int, Tensor] = {}
        for indices, outputs in self._run_batches(images):
            features.update(zip(indices, outputs["features"], strict=True))
        return [features[index] for index in range(len(images))]

    def forward(self, pixels: Tensor) -> Tensor:
        """Map [B, 3, height, width] pixels to float32 [B, H, W, sum(out_channels)] features."""
        grid_size = [side // self.patch_size for side in pixels.shape[2:]]
        is_resnet = isinstance(self.network, ResNet)
        with self.backend.autocast():
            layers = self.network.forward_intermediates(
                self._normalize_pixels(pixels),
                indices=self._out_indices,
                norm=True,
                intermediates_only=True,
                output_fmt="NCHW" if is_resnet else "NLC",
            )
        if is_resnet:  # its layers differ in stride and in scale
            layers = [F.interpolate(layer.float(), grid_size, mode="bilinear", antialias=True) for layer in layers]
            layers = [(F.normalize(layer) * layer.shape[1] ** 0.5).flatten(2).transpose(1, 2) for layer in layers]
        return torch.cat(layers, dim=-1).reshape(-1, *grid_size, sum(self.out_channels)).float()

    def extract_global_features(self, crops: Tensor) -> Tensor:
        """Map [B, 3, height, width] pixels to [B, out_channels[-1]] pooled features: a ViT's class token."""
        with self.backend.autocast():
            features: Tensor = self.network(self._normalize_pixels(crops))
        return features.float()

    def _normalize_pixels(self, pixels: Tensor) -> Tensor:
        return (pixels.to(self.device, non_blocking=True) / 255 - self._pixel_mean) / self._pixel_std


def load_frozen_backbone(spec: BackboneSpec, backend: InferenceBackend) -> Backbone:
    """Load a pretrained backbone for inference. It can be neither trained nor saved."""
    network = load_pretrained_network(spec.settings)
    backbone = Backbone(network, spec.settings.max_grid_size, backend, spec.cache_key)
    backend.optimize_module(network)
    return backbone


def load_fine_tuned_backbone(
    settings: BackboneSettings, state_dict: Mapping[str, Tensor], backend: InferenceBackend
) -> Backbone:
    """Load a backbone for inference from the state dict of its timm network."""
    network = _create_network(settings.name)
    network.load_state_dict(state_dict)
    backbone = Backbone(network, settings.max_grid_size, backend)
    backend.optimize_module(network)
    return backbone


def load_pretrained_network(settings: BackboneSettings) -> nn.Module:
    """Load a backbone's timm network, on the CPU."""
    network = _create_network(settings.name)
    weights_path = resolve_weights_path(settings)
    try:
        # Strict, so that a supervised checkpoint, which has a classifier, cannot pass for a self-supervised one.
        with as_local_path(weights_path) as local_path:
            network.load_state_dict(timm.models.load_state_dict(str(local_path), weights_only=True))
    except (RuntimeError, pickle.UnpicklingError, SafetensorError, EOFError) as error:
        architecture = get_architecture(settings.name)
        raise InputError(
            f"{weights_path} does not contain a {architecture} without a classifier: {format_cause(error)}"
        ) from error
    return network


def _create_network(name: str) -> nn.Module:
    architecture = get_architecture(name)
    # A new run is validated more strictly. A stored detector keeps working with any ViT that it was trained on.
    if not timm.is_model(architecture) or not (architecture.startswith("vit_") or name == DINO_RESNET):
        raise make_architecture_error(name)
    options: dict[str, Any] = {} if name == DINO_RESNET else {"dynamic_img_size": True}
    network: nn.Module = timm.create_model(architecture, num_classes=0, **options)
    return network

"""The text and image encoders of OWL-ViT and OWLv2. Each one keeps only its own weights in memory."""

import itertools
import tempfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert

from objdisc.backends.base import InferenceBackend
from objdisc.backends.kernels import scaled_dot_product_attention
from objdisc.errors import InputError, format_cause
from objdisc.models.open_vocabulary.base import BATCH_SIZE_BY_DEVICE_TYPE
from objdisc.models.open_vocabulary.checkpoint import OWLV2_TYPE, PretrainedCheckpoint
from objdisc.models.open_vocabulary.queries import BoxEmbeddings
from objdisc.models.tracing import TracedImage
from objdisc.ops.boxes import make_size_tensor
from objdisc.ops.resize import bicubic_kernel, crop_and_resize
from objdisc.ops.tiling import compute_panorama_tiles, find_cut_boxes
from objdisc.storage.files import copy_path
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import group_indices

MAX_BOX_COUNT = 576  # all boxes of OWL-ViT B/32; OWLv2 keeps those with the highest objectness
TEXT_BATCH_SIZE = 256
ATTENTION_IMPLEMENTATION = "objdisc"


class OwlTextEncoder:
    """Embeds texts in the space of the box embeddings."""

    def __init__(self, checkpoint: PretrainedCheckpoint, device: torch.device) -> None:
        self._device = device
        self._tokenizer = checkpoint.load(transformers.AutoTokenizer)
        self._network = _load_network(checkpoint).base_model
        self.max_token_count: int = self._network.config.text_config.max_position_embeddings
        del self._network.vision_model
        self._network.to(device)

    def tokenize_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each text, including the start and end tokens."""
        return list(self._tokenizer(list(texts), split_special_tokens=True)["input_ids"])

    def encode_tokens(self, token_ids: Sequence[list[int]]) -> Tensor:
        """Return [texts, D] unit vectors. Texts are batched by length, so that none is padded."""
        embeddings: dict[int, Tensor] = {}
        for _, indices in group_indices(np.array([len(text_ids) for text_ids in token_ids])):
            for batch_indices in np.split(indices, range(TEXT_BATCH_SIZE, len(indices), TEXT_BATCH_SIZE)):
                input_ids = torch.tensor([token_ids[index] for index in batch_indices], device=self._device)
                features = self._network.get_text_features(input_ids).pooler_output.cpu()
                embeddings.update(zip(batch_indices, features, strict=True))
        return F.normalize(torch.stack([embeddings[index] for index in range(len(token_ids))]))


class TileBoxes(NamedTuple):
    """The boxes of all tiles of an image, as the N rows of tensors. `BoxEmbeddings` describes the columns."""

    boxes: Tensor
    embeddings: Tensor  # float32
    logit_shifts: Tensor
    logit_scales: Tensor
    valid_mask: Tensor  # false for a box that its tile cuts

    def concatenate(self, other: TileBoxes) -> TileBoxes:
        """Return these rows, followed by those of `other`."""
        return TileBoxes(*map(torch.cat, zip(self, other, strict=True)))


class OwlImageEncoder:
    """Predicts boxes with their embeddings. It loads its weights on first use."""

    def __init__(self, checkpoint: PretrainedCheckpoint, backend: InferenceBackend) -> None:
        self._checkpoint = checkpoint
        self._backend = backend
        self._processor = checkpoint.load(transformers.AutoImageProcessor)
        self._is_owlv2 = checkpoint.model_type == OWLV2_TYPE  # it pads an image to a square, where OWL-ViT stretches it
        self.device = backend.device
        self.input_side: int = self._processor.size.height

    @property
    def patch_size(self) -> int:
        return int(self.network.config.vision_config.patch_size)

    def encode_images(self, images: Sequence[Image.Image]) -> list[BoxEmbeddings]:
        """Return one table per upright RGB image, with boxes in its pixels. Every image index is 0."""
        tiles = [compute_panorama_tiles(make_size_tensor(image.height, image.width)) for image in images]
        return [
            BoxEmbeddings(
                image_indices=np.zeros(len(outputs.boxes), np.int64),
                boxes=outputs.boxes.cpu().numpy(),
                embeddings=outputs.embeddings.half().cpu().numpy(),
                logit_shifts=outputs.logit_shifts.cpu().numpy(),
                logit_scales=outputs.logit_scales.cpu().numpy(),
            )[outputs.valid_mask.cpu().numpy()]
            for outputs in self.encode_tiles(images, tiles)
        ]

    @torch.no_grad()
    def encode_tiles(
        self, images: Sequence[Image.Image], tiles: Sequence[Tensor], is_exact: bool = False
    ) -> list[TileBoxes]:
        """Return the boxes of each upright RGB image, given its [T, 4] tiles.

        Args:
            is_exact: whether to resize exactly as `trace_tiles` does, which is slower on a large image.
        """
        device = self.device
        pairs = [(image, tile) for image, image_tiles in zip(images, tiles, strict=True) for tile in image_tiles]
        parts = []
        for batch in itertools.batched(pairs, BATCH_SIZE_BY_DEVICE_TYPE[device.type], strict=False):
            crops = [self._crop_tile(image, tile, is_exact) for image, tile in batch]
            pixels = self._processor(crops, return_tensors="pt")["pixel_values"].to(device)
            batch_tiles = torch.stack([tile for _, tile in batch]).to(device)
            image_sizes = batch_tiles.new_tensor([image.size for image, _ in batch])
            parts.append(self._predict_boxes(pixels, batch_tiles, image_sizes))
        columns = [torch.cat(tensors).split(list(map(len, tiles))) for tensors in zip(*parts, strict=True)]
        return [TileBoxes(*(tensor.flatten(0, 1) for tensor in tensors)) for tensors in zip(*columns, strict=True)]

    def trace_tiles(self, image: TracedImage, tiles: Tensor, input_side: Any = None) -> TileBoxes:
        """Compute `encode_tiles` for one image with tensor operations only. OWLv2's preprocessing is not implemented.

        Args:
            input_side: a scalar tensor that replaces the model's own resolution.
        """
        side = self.input_side if input_side is None else input_side
        crops = crop_and_resize(image.pixels, tiles, side, side, bicubic_kernel)
        mean = torch.tensor(self._processor.image_mean)[:, None, None]
        std = torch.tensor(self._processor.image_std)[:, None, None]
        outputs = self._predict_boxes((crops / 255 - mean) / std, tiles, image.size[None], input_side is not None)
        return TileBoxes(*(tensor.flatten(0, 1) for tensor in outputs))

    def save(self, directory: StoragePath) -> str:
        """Write a checkpoint whose text encoder has no layers and a vocabulary of two tokens. Return its digest."""
        network = _load_network(self._checkpoint)
        text_config = network.config.text_config
        text_config.num_hidden_layers = 0
        text_config.vocab_size = 2
        network.base_model.text_model = type(network.base_model.text_model)(text_config)
        with tempfile.TemporaryDirectory(prefix="objdisc-") as temporary_directory:
            try:
                network.save_pretrained(temporary_directory)
            except SafetensorError as error:  # safetensors raises it for a full disk
                raise InputError(f"cannot write to {temporary_directory}: {format_cause(error)}") from error
            self._processor.save_pretrained(temporary_directory)
            copy_path(Path(temporary_directory), directory)
            return PretrainedCheckpoint(temporary_directory).digest

    @cached_property
    def network(self) -> Any:
        """The detector of transformers, without its text encoder."""
        network = _load_network(self._checkpoint)
        del network.base_model.text_model
        transformers.AttentionInterface.register(ATTENTION_IMPLEMENTATION, _compute_attention)
        network.config.vision_config._attn_implementation = ATTENTION_IMPLEMENTATION
        network.to(self.device)
        self._backend.optimize_module(network.base_model.vision_model)
        return network

    def _predict_boxes(
        self, pixels: Tensor, tiles: Tensor, image_sizes: Tensor, is_resized: bool = False
    ) -> tuple[Tensor, ...]:
        """Return the columns of `TileBoxes` as [T, P, ...] tensors, given the normalized pixels of [T, 4] tiles."""
        network = self.network
        with self._backend.autocast():
            feature_map = network.image_embedder(pixels, interpolate_pos_encoding=is_resized)[0].float()
        patch_features = feature_map.flatten(1, 2)  # [T, P, C]
        boxes = box_convert(network.box_predictor(patch_features, feature_map, is_resized), "cxcywh", "xyxy")
        tile_sizes = (tiles[:, 2:] - tiles[:, :2]).repeat(1, 2)[:, None]  # [T, 1, 4]
        input_sizes = tile_sizes
        if self._is_owlv2:
            box_count = min(MAX_BOX_COUNT, patch_features.shape[1])
            top_indices = network.objectness_predictor(patch_features).topk(box_count).indices[..., None]
            patch_features = patch_features.take_along_dim(top_indices, dim=1)
            boxes = boxes.take_along_dim(top_indices, dim=1)
            input_sizes = tile_sizes.amax(dim=2, keepdim=True)
        pixel_boxes = (boxes.clamp(min=0) * input_sizes).minimum(tile_sizes) + tiles[:, None, :2].repeat(1, 1, 2)
        head = network.class_head
        return (
            pixel_boxes,
            F.normalize(head.dense0(patch_features), dim=-1),
            head.logit_shift(patch_features)[..., 0],
            head.elu(head.logit_scale(patch_features))[..., 0] + 1,
            ~find_cut_boxes(pixel_boxes, tiles, image_sizes),
        )

    def _crop_tile(self, image: Image.Image, tile: Tensor, is_exact: bool) -> Image.Image:
        """Downscale a large tile by integer factors, because the processor resizes slowly, in floating point."""
        left, top, right, bottom = tile.long().tolist()
        if is_exact and not self._is_owlv2:
            return image.resize((self.input_side,) * 2, Image.Resampling.BICUBIC, (left, top, right, bottom))
        size = (right - left, bottom - top)
        lengths = [max(size)] * 2 if self._is_owlv2 else size
        x_factor, y_factor = (max(1, length // (2 * self.input_side)) for length in lengths)
        return image.reduce((x_factor, y_factor), (left, top, right, bottom))


def _load_network(checkpoint: PretrainedCheckpoint) -> Any:
    is_owlv2 = checkpoint.model_type == OWLV2_TYPE
    network_class = transformers.Owlv2ForObjectDetection if is_owlv2 else transformers.OwlViTForObjectDetection
    return checkpoint.load(network_class).requires_grad_(False)


def _compute_attention(
    layer: nn.Module, queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    return scaled_dot_product_attention(queries, keys, values).transpose(1, 2), None

"""The efficiency of a detector's components: the parts `trunk` and `heads`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import time_call
from objdisc import Detector
from objdisc.backends.devices import configure_malloc, get_default_device
from objdisc.backends.eager import build_backend
from objdisc.data.images import ImageRecord
from objdisc.inference.metadata import (
    DEFAULT_SCORE_THRESHOLDS,
    HEADS_FILE_NAME,
    DetectorMetadata,
    find_detector_directory,
)
from objdisc.models.backbone import load_frozen_backbone, load_pretrained_network
from objdisc.storage.files import copy_path

BACKBONE_IMAGE_SIZE = (640, 480)
BACKBONE_ROUND_COUNT = 9
CPU_MATRIX_SIZE = 2048
GPU_MATRIX_SIZE = 8192


@torch.no_grad()
def measure_backbone_efficiency(run_path: Path) -> float:
    """Return the FLOP rate of a run's backbone, as a fraction of that of a large matmul in the same precision."""
    configure_malloc()
    device = get_default_device()
    backend = build_backend(device)
    detector_directory = find_detector_directory(run_path)
    spec = DetectorMetadata.read(detector_directory).to_backbone_spec(detector_directory)
    backbone = load_frozen_backbone(spec, backend)
    pixels = backbone.preprocess_image(Image.new("RGB", BACKBONE_IMAGE_SIZE)).to(device)
    pixels = pixels.expand(backbone.batch_size, -1, -1, -1)

    meta_network = load_pretrained_network(spec.settings).to("meta")
    with FlopCounterMode(display=False) as flop_counter:
        meta_network(pixels.float().to("meta"))
    matrix_size = GPU_MATRIX_SIZE if device.type == "cuda" else CPU_MATRIX_SIZE
    dtype = torch.bfloat16 if backend.uses_bf16 else torch.float32
    matrix = torch.randn(matrix_size, matrix_size, device=device, dtype=dtype)

    # `item` waits for the GPU. The two alternate, so that a change in the machine's load affects both.
    durations = [
        (time_call(lambda: backbone(pixels)[0, 0, 0, 0].item()), time_call(lambda: (matrix @ matrix)[0, 0].item()))
        for _ in range(BACKBONE_ROUND_COUNT)
    ]
    backbone_seconds, matmul_seconds = np.median(durations, axis=0)
    backbone_flop_rate = flop_counter.get_total_flops() / backbone_seconds
    matmul_flop_rate = 2 * matrix_size**3 / matmul_seconds
    return float(backbone_flop_rate / matmul_flop_rate)


def measure_head_count_slowdown(
    run_path: Path, images: Sequence[ImageRecord], small_head_count: int, large_head_count: int
) -> float:
    """Return the median ratio of an image's detection time with `large_head_count` to that with `small_head_count`."""
    ratios = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        small_detector = _build_detector(run_path, Path(temporary_directory, "small"), small_head_count)
        large_detector = _build_detector(run_path, Path(temporary_directory, "large"), large_head_count)
        for image in images:
            small_detector(image.path)  # warm-up for this image's shape
            large_detector(image.path)
            small_seconds = time_call(small_detector, image.path)
            ratios.append(time_call(large_detector, image.path) / small_seconds)
    return float(np.median(ratios))


def _build_detector(run_path: Path, output_directory: Path, head_count: int) -> Detector:
    """Copy a run's detector, with its heads repeated or truncated to `head_count`."""
    copy_path(find_detector_directory(run_path), output_directory)
    heads_path = output_directory / HEADS_FILE_NAME
    tensors = safetensors.torch.load_file(heads_path)
    head_indices = torch.arange(head_count) % len(tensors["biases"])
    safetensors.torch.save_file({key: tensor[head_indices] for key, tensor in tensors.items()}, heads_path)
    metadata = DetectorMetadata.read(output_directory)
    changes = {
        "cluster_names": [None] * head_count,
        "thresholds": dict.fromkeys(range(head_count), DEFAULT_SCORE_THRESHOLDS[metadata.proposals.type]),
        "merged": {},
    }
    return Detector(output_directory, metadata.model_copy(update=changes), get_default_device())

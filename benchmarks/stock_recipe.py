"""The peer of the image benchmarks: torchvision's Faster R-CNN ResNet-50 FPN, then DINO ViT-S/16 on ten crops."""

from collections.abc import Sequence

import timm
import torch
from PIL import Image
from torch import Tensor
from torchvision.models.detection import fasterrcnn_resnet50_fpn
from torchvision.transforms.v2.functional import to_dtype, to_image

from benchmarks.timing import Measurement, measure_steady_state
from objdisc.backends.devices import get_default_device, prefers_bf16
from objdisc.config import DINO, BackboneSettings
from objdisc.data.images import ImageRecord
from objdisc.models.weights import resolve_weights_path

CLASS_COUNT = 21  # VOC's classes and the background
CROPS_PER_IMAGE = 10
CROP_SIZE = 224
TUNED_CPU_BATCH_SIZE = 2
TUNED_GPU_BATCH_SIZE = 8
MIN_BATCH_COUNT = 3


@torch.no_grad()
def measure_stock_recipe(images: Sequence[ImageRecord], is_tuned: bool) -> Measurement:
    """Measure the time per image. If `is_tuned`, use channels-last tensors, batches, and bf16 where it is faster."""
    device = get_default_device()
    # Without a score threshold, random weights take as long as trained ones, and they need no download.
    detector = fasterrcnn_resnet50_fpn(weights_backbone=None, num_classes=CLASS_COUNT, box_score_thresh=0)
    detector.to(device).eval()
    weights_path = resolve_weights_path(BackboneSettings(name=DINO))
    embedder = timm.create_model(DINO, checkpoint_path=str(weights_path)).eval().to(device)
    batch_size = 1
    if is_tuned:
        batch_size = TUNED_GPU_BATCH_SIZE if device.type == "cuda" else TUNED_CPU_BATCH_SIZE
        detector.to(memory_format=torch.channels_last)

    def convert_to_tensor(image: Image.Image) -> Tensor:
        pixels: Tensor = to_dtype(to_image(image).to(device), scale=True)
        return pixels

    def process_batch(start_index: int) -> None:
        batch = [images[index % len(images)].read() for index in range(start_index, start_index + batch_size)]
        with torch.autocast(device.type, torch.bfloat16, enabled=is_tuned and prefers_bf16(device)):
            predictions = detector([convert_to_tensor(image) for image in batch])
            crops = [
                image.crop(box).resize((CROP_SIZE, CROP_SIZE))
                for image, prediction in zip(batch, predictions, strict=True)
                for box in prediction["boxes"][:CROPS_PER_IMAGE].tolist()
            ]
            embedder(torch.stack([convert_to_tensor(crop) for crop in crops])).cpu()

    start_indices = range(0, max(len(images), MIN_BATCH_COUNT * batch_size), batch_size)
    return measure_steady_state(process_batch, start_indices).divide_time(batch_size)

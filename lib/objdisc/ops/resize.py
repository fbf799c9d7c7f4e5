"""Pillow's `resize` as matrix products, which export to ONNX and run on a GPU.

ONNX's resize operators take one box at a time or use other filters, and detections are sensitive to the difference.
"""

from collections.abc import Callable

import torch
from torch import Tensor

type ResamplingKernel = Callable[[Tensor], Tensor]  # maps distances to weights


def bicubic_kernel(distances: Tensor) -> Tensor:
    """Evaluate the filter of `PIL.Image.Resampling.BICUBIC`."""
    x = distances.abs().clamp(max=2)
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)


def box_kernel(distances: Tensor) -> Tensor:
    """Evaluate the filter of `PIL.Image.Resampling.BOX`."""
    return ((distances > -0.5) & (distances <= 0.5)).float()


def crop_and_resize(image: Tensor, boxes: Tensor, width: int, height: int, kernel: ResamplingKernel) -> Tensor:
    """Crop boxes from an image, and resize each crop as Pillow does.

    Args:
        image: [image_height, image_width, 3] uint8.
        boxes: [R, 4] in pixels of `image`.

    Returns:
        [R, 3, height, width] float32, with integer values from 0 to 255.
    """
    image_height, image_width, _ = image.shape
    x_weights = _compute_axis_weights(boxes[:, 0], boxes[:, 2], image_width, width, kernel)
    y_weights = _compute_axis_weights(boxes[:, 1], boxes[:, 3], image_height, height, kernel)
    # Pillow rounds after each axis.
    resized_in_x = _quantize(x_weights @ image.permute(1, 2, 0).flatten(1).float())  # [R, width, 3 image_height]
    resized = _quantize(resized_in_x.reshape(-1, 3 * width, image_height) @ y_weights.transpose(1, 2))
    return resized.reshape(-1, width, 3, height).permute(0, 2, 3, 1)


def _compute_axis_weights(
    start: Tensor, end: Tensor, input_length: int, output_length: int, kernel: ResamplingKernel
) -> Tensor:
    """Return the [R, output_length, input_length] weights that resample each interval from `start` to `end`."""
    step = (end - start).double()[:, None, None] / output_length
    output_centers = torch.arange(output_length, device=start.device).double() + 0.5
    input_centers = torch.arange(input_length, device=start.device).double() + 0.5
    sample_points = start.double()[:, None, None] + output_centers[:, None] * step
    weights = kernel(((input_centers - sample_points) / step.clamp(min=1)).float())
    return weights / weights.sum(dim=2, keepdim=True)


def _quantize(values: Tensor) -> Tensor:
    return (values + 0.5).floor().clamp(0, 255)

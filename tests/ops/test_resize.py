import numpy as np
import pytest
import torch
from PIL import Image

from objdisc.ops.resize import bicubic_kernel, box_kernel, crop_and_resize


@pytest.mark.parametrize(
    ("kernel", "resample"), [(bicubic_kernel, Image.Resampling.BICUBIC), (box_kernel, Image.Resampling.BOX)]
)
@pytest.mark.parametrize("box", [(0, 0, 90, 70), (10.3, 5.7, 61.2, 69.9), (80.1, 0, 90, 3.3), (4.2, 4.2, 4.9, 4.6)])
def test_crop_and_resize_matches_pillow(kernel, resample, box):
    pixels = np.random.default_rng(0).integers(256, size=(70, 90, 3), dtype=np.uint8)
    expected = Image.fromarray(pixels).resize((24, 16), resample, box)

    (crop,) = crop_and_resize(torch.tensor(pixels), torch.tensor([box], dtype=torch.float32), 24, 16, kernel)

    np.testing.assert_allclose(crop.permute(1, 2, 0), expected, atol=1)

"""Models on the CPU in float32, so that results do not depend on the hardware's support for bf16."""

import torch

from objdisc.backends.eager import build_backend
from objdisc.config import BackboneSettings
from objdisc.models.backbone import load_frozen_backbone
from objdisc.models.weights import BackboneSpec

FLOAT32_BACKEND = build_backend(torch.device("cpu"), allow_bf16=False)


def load_backbone(setting_values):
    """Load the frozen backbone that a `trunk` section selects."""
    return load_frozen_backbone(BackboneSpec.from_settings(BackboneSettings(**setting_values)), FLOAT32_BACKEND)

"""Which backbones are supported. Importing this module imports neither timm nor torch."""

import re

from objdisc.config import DINO, DINO_RESNET, DINOV2, BackboneSettings
from objdisc.errors import InputError

# timm's `VisionTransformer` with linear patch embedding and sequential blocks. Its other `vit_*` models have rotary or
# relative positions (DINOv3, PE), a convolutional stem, or parallel blocks (`pwee`, `xp`, `18x2`).
_PLAIN_VIT_PATTERN = re.compile(
    r"vit_(?!d?pwee)[a-z0-9]+_patch\d+"
    r"(_(\d+|36x1|clip|dinov2|gap|map|miil|plus|quickgelu|radio_v\d|reg\d|rpn|siglip|tipsv2))+"
)


def get_architecture(backbone_name: str) -> str:
    """Return the timm architecture of a backbone, which is its name without the tag of its weights."""
    return backbone_name.partition(".")[0]


def is_supported_architecture(backbone_name: str) -> bool:
    """Return whether `Backbone` can read the features of the network that has this name."""
    return backbone_name == DINO_RESNET or bool(_PLAIN_VIT_PATTERN.fullmatch(get_architecture(backbone_name)))


def make_architecture_error(backbone_name: str, setting_name: str = "trunk") -> InputError:
    """Return the error for a backbone whose architecture is unknown or not supported."""
    return InputError(
        f"{setting_name}.name must be one of timm's plain ViTs, such as {DINOV2} or {DINO}, or {DINO_RESNET}; "
        f"got {backbone_name!r}"
    )


def validate_backbone(backbone: BackboneSettings, setting_name: str) -> None:
    """Raise `InputError` if a backbone's architecture, or the normalization of its hub weights, is not supported."""
    if not is_supported_architecture(backbone.name):
        raise make_architecture_error(backbone.name, setting_name)
    if backbone.weights or backbone.name in (DINO, DINOV2, DINO_RESNET):
        return
    import timm

    if timm.is_model_pretrained(backbone.name):
        config = timm.get_pretrained_cfg(backbone.name)
        if config and (config.mean, config.std) != (timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD):
            raise InputError(
                f"{setting_name}.name must name weights that take ImageNet's normalisation, such as {DINOV2}; "
                f"{backbone.name} takes mean {config.mean} and std {config.std}"
            )

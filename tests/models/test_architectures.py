from unittest.mock import Mock

import pytest
import timm
import torch

from objdisc.backends.kernels import fold_layer_scales
from objdisc.config import DINO, DINO_RESNET, DINOV2, resolve_settings
from objdisc.errors import InputError
from objdisc.models.architectures import is_supported_architecture
from objdisc.models.backbone import Backbone
from objdisc.models.spec import ExtractorSpec, validate_backbones
from support.models import FLOAT32_BACKEND


@pytest.fixture(autouse=True)
def forbid_downloads(monkeypatch):
    monkeypatch.setattr("objdisc.models.weights.fetch_model_file", Mock(side_effect=AssertionError("downloaded")))


def test_supported_architectures_are_the_plain_vits_of_timm():
    parallel_block_names = timm.list_models(["vit_*_18x2_*", "vit_*_xp_*", "vit_*pwee_*"])
    expected = set(timm.list_models("vit_*", module="vision_transformer")) - set(parallel_block_names)

    assert set(filter(is_supported_architecture, timm.list_models())) == expected


@pytest.mark.parametrize(
    "name",
    [
        "vit_small_patch16_dinov3.lvd1689m",
        "vit_small_r26_s32_224",
        "vit_relpos_small_patch16_224",
        "swin_tiny_patch4_window7_224",
        "convnext_tiny.dinov3_lvd1689m",
        "eva02_tiny_patch14_224",
        "resnet50.a1_in1k",
    ],
)
def test_unsupported_architecture_is_refused_before_any_download(name):
    with pytest.raises(InputError, match=rf"^trunk\.name must be .* got '{name}'$"):
        ExtractorSpec.from_settings(resolve_settings({"trunk": {"name": name}, "embedder": {"trunk": {"name": DINO}}}))
    with pytest.raises(InputError, match=rf"^embedder\.trunk\.name must be .* got '{name}'$"):
        ExtractorSpec.from_settings(resolve_settings({"embedder": {"trunk": {"name": name}}}))


@pytest.mark.parametrize("name", ["vit_base_patch16_siglip_224.webli", "vit_base_patch16_siglip_224"])
def test_hub_weights_with_another_normalization_are_refused(name):
    with pytest.raises(InputError, match=r"ImageNet's normalisation.* takes mean \(0.5, 0.5, 0.5\)"):
        ExtractorSpec.from_settings(resolve_settings({"trunk": {"name": name}}))


@pytest.mark.parametrize(
    "name",
    [DINO, DINOV2, DINO_RESNET, "vit_base_patch8_224.dino", "vit_base_patch16_224.mae", "vit_giant_patch14_dinov2"],
)
def test_documented_backbones_are_accepted(name):
    validate_backbones(resolve_settings({"trunk": {"name": name}}))


@pytest.mark.parametrize(
    "name", ["vit_giant_patch14_reg4_dinov2", "vit_base_patch16_rpn_224", "vit_dwee_patch16_reg1_gap_256"]
)
def test_last_features_match_the_forward_pass_of_timm(name):
    network = timm.create_model(name, num_classes=0, dynamic_img_size=True, embed_dim=24, num_heads=2, depth=6)
    backbone = Backbone(network, 8, FLOAT32_BACKEND)
    pixels = torch.randint(256, (1, 3, 2 * backbone.patch_size, 3 * backbone.patch_size), dtype=torch.uint8)
    expected = network.forward_features(backbone._normalize_pixels(pixels))[:, network.num_prefix_tokens :]

    fold_layer_scales(network)

    torch.testing.assert_close(backbone(pixels)[..., -24:].flatten(1, 2), expected)

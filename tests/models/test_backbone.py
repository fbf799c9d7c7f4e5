import copy

import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image
from torch.nn import functional as F

from objdisc.backends.eager import EagerBackend, build_backend
from objdisc.config import DINO_RESNET, BackboneSettings
from objdisc.errors import InputError
from objdisc.models.backbone import Backbone, load_fine_tuned_backbone, load_frozen_backbone, load_pretrained_network
from objdisc.models.weights import BackboneSpec
from support.devices import requires_gpu
from support.models import load_backbone

IMAGE = Image.effect_mandelbrot((200, 100), (-2, -1, 1, 1), 50).convert("RGB")


@pytest.fixture(scope="module")
def backbone(tiny_backbone):
    return load_backbone(tiny_backbone)


def compute_features(backbone):
    return backbone(backbone.preprocess_image(IMAGE)[None])


def test_features_have_the_aspect_ratio_of_the_image(backbone):
    assert compute_features(backbone).shape == (1, 4, 8, 3 * 192)


@pytest.mark.parametrize(
    ("image_size", "expected"), [((5000, 3), (128, 16)), ((3, 5000), (16, 128)), ((4, 3), (128, 96))]
)
def test_input_size_is_a_positive_number_of_patches(backbone, image_size, expected):
    assert backbone.get_input_size(image_size) == expected


def test_extract_features_keeps_the_order_of_mixed_shapes(backbone):
    images = [backbone.preprocess_image(image) for image in (IMAGE, IMAGE.resize((50, 200)), IMAGE.rotate(30))]
    expected = [backbone(pixels[None])[0].half() for pixels in images]

    torch.testing.assert_close(backbone.extract_features(images), expected, atol=1e-3, rtol=2e-3)


def test_bf16_features_are_float32_and_close_to_full_precision(backbone):
    # Without `optimize_module`, whose packed weights need a CPU with bf16 instructions.
    bf16_backend = EagerBackend(torch.device("cpu"), uses_bf16=True)

    features = compute_features(Backbone(copy.deepcopy(backbone.network), backbone.max_grid_size, bf16_backend))

    assert features.dtype == torch.float32
    assert 0.99 < F.cosine_similarity(features, compute_features(backbone), dim=-1).mean() < 1


@requires_gpu
def test_gpu_features_are_close_to_cpu_features():
    spec = BackboneSpec.from_settings(BackboneSettings(grid=8))
    expected = compute_features(load_backbone({"grid": 8}))

    actual = compute_features(load_frozen_backbone(spec, build_backend(torch.device("cuda"))))

    assert F.cosine_similarity(actual.cpu(), expected, dim=-1).mean() > 0.99


def test_fine_tuned_backbone_has_the_given_weights_and_no_cache_key(backbone, tiny_backbone):
    settings = BackboneSettings(name=tiny_backbone["name"], grid=tiny_backbone["grid"])

    loaded = load_fine_tuned_backbone(settings, backbone.network.state_dict(), backbone.backend)

    assert torch.equal(compute_features(loaded), compute_features(backbone))
    assert loaded.cache_key is None


def test_weights_with_a_classifier_are_refused(tiny_backbone, tmp_path):
    classifier = {"head.weight": torch.zeros(10, 192), "head.bias": torch.zeros(10)}
    path = tmp_path / "supervised.safetensors"
    safetensors.torch.save_file(safetensors.torch.load_file(tiny_backbone["weights"]) | classifier, path)

    with pytest.raises(InputError, match="without a classifier"):
        load_pretrained_network(BackboneSettings(name=tiny_backbone["name"], weights=path))


@pytest.mark.parametrize("name", ["vit_absent_patch16_224", "convnext_tiny", "resnet50.a1_in1k"])
def test_unsupported_architecture_is_refused(name):
    with pytest.raises(InputError, match=rf"trunk\.name must be .* got '{name}'"):
        load_pretrained_network(BackboneSettings(name=name))


@pytest.mark.slow
def test_resnet_loads_from_a_torchvision_checkpoint_without_a_classifier(tmp_path):
    path = tmp_path / "resnet.pth"
    settings = {"name": DINO_RESNET, "weights": path, "grid": 8}
    weights = torchvision.models.resnet50().state_dict()
    torch.save(weights, path)
    with pytest.raises(InputError, match="without a classifier"):
        load_pretrained_network(BackboneSettings(**settings))

    torch.save({name: tensor for name, tensor in weights.items() if not name.startswith("fc.")}, path)
    resnet = load_backbone(settings)

    assert compute_features(resnet).shape == (1, 4, 8, 512 + 1024 + 2048)
    assert resnet.extract_global_features(resnet.preprocess_image(IMAGE)[None]).shape == (1, 2048)

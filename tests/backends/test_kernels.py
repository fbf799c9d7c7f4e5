import pytest
import timm
import torch
from torch.nn import functional as F

from objdisc.backends import kernels
from support.devices import on_each_device


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@on_each_device
@pytest.mark.parametrize("row_count", [0, 7])
def test_matmul_matches_torch(device, row_count, monkeypatch):
    monkeypatch.setattr(kernels, "has_cpu_features", lambda *_: True)
    left = torch.rand(row_count, 20, device=device)
    right = torch.rand(20, 12, device=device)[:, :5]
    torch.testing.assert_close(kernels.matmul(left, right), left @ right, atol=0, rtol=2e-3)


def test_matmul_passes_contiguous_tensors_to_onednn(monkeypatch):
    monkeypatch.setattr(kernels, "has_cpu_features", lambda *_: True)
    monkeypatch.setattr(kernels, "_apply_onednn_linear", lambda inputs, weight, bias: (inputs, weight.T))
    strided = torch.rand(5, 12)[:, :5]
    for right in (strided, strided.T):
        assert [operand.is_contiguous() for operand in kernels.matmul(strided, right)] == [True, True]


def test_unfused_attention_matches_torch(monkeypatch):
    monkeypatch.setattr(kernels, "should_use_fused_attention", lambda *_: False)
    queries, keys, values = torch.randn(3, 2, 4, 9, 8)
    expected = F.scaled_dot_product_attention(queries, keys, values)
    torch.testing.assert_close(kernels.scaled_dot_product_attention(queries, keys, values), expected)


def test_fold_layer_scales_preserves_output():
    network = timm.models.VisionTransformer(32, embed_dim=24, depth=2, num_heads=2, init_values=1).eval()
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    pixels = torch.randn(1, 3, 32, 32)
    expected = network(pixels)

    kernels.fold_layer_scales(network)

    assert not any("gamma" in name for name in network.state_dict())
    torch.testing.assert_close(network(pixels), expected)

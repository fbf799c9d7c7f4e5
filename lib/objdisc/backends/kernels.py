"""Matrix products, attention and linear layers that are faster than torch's default kernels."""

import torch
from timm.layers import LayerScale
from torch import Tensor, nn
from torch.nn import functional as F

from objdisc.backends.devices import AMD_CPU_FEATURE, has_cpu_features

TYPICAL_TOKEN_COUNT = 1024  # oneDNN chooses the layout of packed weights for this input size


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply float32 [N, K] and [K, M] matrices. Their values must be within the range of float16."""
    if left.requires_grad or right.requires_grad or torch._C._is_tracing():
        return left @ right
    if left.is_cuda:
        return (left.half() @ right.half()).float()
    if left.is_cpu and has_cpu_features("avx512_f", AMD_CPU_FEATURE):
        # On these CPUs oneDNN is 3 times as fast as MKL, but 1,000 times slower on non-contiguous inputs.
        return _apply_onednn_linear(left.contiguous(), right.contiguous().T, None)
    return left @ right


def should_use_fused_attention(device: torch.device, uses_bf16: bool) -> bool:
    """Return whether torch's fused attention kernel is the fastest option.

    On a CPU, it benefits from bf16 only with AMX. Without AMX, separate matrix products take 40% of its time.
    """
    return device.type != "cpu" or not uses_bf16 or has_cpu_features("amx_bf16")


def scaled_dot_product_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Compute unmasked attention. The arguments and the result are [B, heads, N, D]."""
    if should_use_fused_attention(queries.device, queries.dtype == torch.bfloat16):
        return F.scaled_dot_product_attention(queries, keys, values)
    scaled_queries = queries * queries.shape[-1] ** -0.5
    # One head at a time, so that its attention weights stay in the CPU cache.
    heads = zip(scaled_queries.flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1), strict=True)
    return torch.stack([(query @ key.T).softmax(dim=-1) @ value for query, key, value in heads]).view(queries.shape)


def fold_layer_scales(network: nn.Module) -> None:
    """Fold each `LayerScale` of a timm ViT into the preceding linear layer, in place."""
    for block in getattr(network, "blocks", ()):
        for name, layer in (("ls1", block.attn.proj), ("ls2", block.mlp.fc2)):
            scale = getattr(block, name, None)  # a post-norm block has none
            if isinstance(scale, LayerScale):
                layer.weight.data *= scale.gamma.data[:, None]
                layer.bias.data *= scale.gamma.data
                setattr(block, name, nn.Identity())


def pack_linear_layers(network: nn.Module) -> None:
    """Convert the linear layers to bf16 and, on a CPU, to oneDNN's layout, in place.

    Autocast would repeat the conversion on every call. The network cannot be trained afterwards.
    """
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if type(layer) is nn.Linear:
                layer.bfloat16()
                setattr(parent, name, _PackedLinear(layer) if layer.weight.is_cpu else layer)


class _PackedLinear(nn.Module):
    """The kernel that `torch.compile` selects for a frozen linear layer on a CPU, without needing a C++ compiler."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight, TYPICAL_TOKEN_COUNT)
        self._bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return _apply_onednn_linear(inputs.bfloat16(), self._weight, self._bias)


def _apply_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs

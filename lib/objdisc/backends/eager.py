"""The torch back end: bf16 where it is faster, packed weights, and CUDA graphs on a GPU."""

from dataclasses import dataclass

import torch
from torch import nn

from objdisc.backends.base import GroupedFunction, InferenceBackend
from objdisc.backends.cuda_graphs import BatchFunction, BatchRunner
from objdisc.backends.devices import prefers_bf16
from objdisc.backends.kernels import fold_layer_scales, pack_linear_layers


@dataclass(frozen=True)
class EagerBackend:
    device: torch.device
    uses_bf16: bool

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bf16)

    def optimize_module(self, module: nn.Module) -> None:
        if self.uses_bf16:
            fold_layer_scales(module)
            pack_linear_layers(module)

    def wrap_function(self, function: BatchFunction, max_batch_size: int) -> GroupedFunction:
        return BatchRunner(function, self.device, max_batch_size)


def build_backend(device: torch.device, allow_bf16: bool = True) -> InferenceBackend:
    """Return the back end for `device`."""
    return EagerBackend(device, allow_bf16 and prefers_bf16(device))

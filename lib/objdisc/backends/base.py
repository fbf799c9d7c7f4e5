"""The interface through which models run on a device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor, nn

from objdisc.backends.cuda_graphs import BatchFunction, TensorDict

# Takes tensors of any shapes. Returns, for each batch of equal shapes, its indices among them and its outputs.
type GroupedFunction = Callable[[Sequence[Tensor]], list[tuple[list[int], TensorDict]]]


class InferenceBackend(Protocol):
    """Decides a model's device, precision and batching. Models contain none of that policy."""

    @property
    def device(self) -> torch.device: ...

    @property
    def uses_bf16(self) -> bool: ...

    def autocast(self) -> AbstractContextManager[object]:
        """Return the precision context for a backbone's forward pass."""

    def optimize_module(self, module: nn.Module) -> None:
        """Rewrite a frozen module in place for faster inference. It cannot be trained or saved afterwards."""

    def wrap_function(self, function: BatchFunction, max_batch_size: int) -> GroupedFunction:
        """Return a function that applies `function` to batches of tensors with equal shapes."""

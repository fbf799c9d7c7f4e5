"""The training loop of every network."""

import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor, nn

from objdisc.progress import ProgressCallback
from objdisc.storage.artifacts import Artifact
from objdisc.storage.records import Record

WARMUP_FRACTION = 0.1
WEIGHT_DECAY = 0.05
MAX_GRADIENT_NORM = 5.0
STEPS_PER_REPORT = 10
_STEP_COUNT_KEY = "done"
_PARAMETER_KEY = "value"


class CheckpointMetadata(Record):
    step: int


@dataclass(frozen=True)
class CheckpointPolicy:
    """Every worker resumes from `artifact`. The one with `is_writer` saves to it."""

    artifact: Artifact
    min_interval_seconds: float
    is_writer: bool = True


class Trainer:
    """Trains with AdamW, gradient clipping, and a learning rate that warms up and then decays linearly to zero.

    Attributes:
        completed_steps: greater than zero from the start if the trainer resumed from a checkpoint.
    """

    def __init__(
        self,
        model: nn.Module,
        learning_rates: Sequence[tuple[nn.Module, float]],
        step_count: int,
        checkpoint: CheckpointPolicy | None = None,
    ) -> None:
        """Prepare to train, and restore the checkpoint if it is complete.

        Args:
            model: maps a batch to named losses, which are summed.
            learning_rates: each module to train, with its peak learning rate.
        """
        self._model = model
        self._step_count = step_count
        self._checkpoint = checkpoint
        self._parameters = [parameter for module, _ in learning_rates for parameter in module.parameters()]
        groups = [{"params": module.parameters(), "lr": learning_rate} for module, learning_rate in learning_rates]
        self._optimizer = torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)
        self.completed_steps = 0
        if checkpoint and checkpoint.artifact.is_complete():
            self._load_state(safetensors.torch.load(checkpoint.artifact.path.read_bytes()))
        first_step = self.completed_steps
        self._scheduler = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda step: _compute_learning_rate_factor(first_step + step, step_count)
        )

    def train(self, batches: Iterator[object], progress: ProgressCallback, batches_per_step: int = 1) -> None:
        """Run the remaining steps. Each accumulates the gradients of `batches_per_step` batches.

        A batch is drawn just before its forward pass, so `batches` may seed torch's random state for it.
        """
        recent_losses = []
        last_save_time = time.monotonic()
        while self.completed_steps < self._step_count:
            for batch in itertools.islice(batches, batches_per_step):
                loss = torch.stack(list(self._model(batch).values())).sum()
                (loss / batches_per_step).backward()
                recent_losses.append(loss.detach())
            nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM, error_if_nonfinite=True)
            self._optimizer.step()
            self._optimizer.zero_grad()
            self._scheduler.step()
            self.completed_steps += 1
            if self.completed_steps % STEPS_PER_REPORT:
                continue
            policy = self._checkpoint
            if policy and policy.is_writer and time.monotonic() - last_save_time >= policy.min_interval_seconds:
                metadata = CheckpointMetadata(step=self.completed_steps)
                policy.artifact.write(safetensors.torch.save(self._get_state()), metadata)
                last_save_time = time.monotonic()
            progress(self.completed_steps, self._step_count, training_loss=float(torch.stack(recent_losses).mean()))
            recent_losses.clear()

    def _get_state(self) -> dict[str, Tensor]:
        """Return the parameters and the optimizer's state as flat tensors, which need no pickle."""
        tensors = {_STEP_COUNT_KEY: torch.tensor(self.completed_steps)}
        for index, parameter in enumerate(self._parameters):
            state = {_PARAMETER_KEY: parameter.detach(), **self._optimizer.state[parameter]}
            tensors |= {f"{index}.{name}": tensor for name, tensor in state.items()}
        return tensors

    def _load_state(self, tensors: Mapping[str, Tensor]) -> None:
        self.completed_steps = int(tensors[_STEP_COUNT_KEY])
        for index, parameter in enumerate(self._parameters):
            prefix = f"{index}."
            state = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
            parameter.detach().copy_(state.pop(_PARAMETER_KEY))
            self._optimizer.state[parameter] = {
                name: tensor.to(parameter.device, copy=True) for name, tensor in state.items()
            }


def _compute_learning_rate_factor(step: int, step_count: int) -> float:
    warmup_factor = (step + 1) / (WARMUP_FRACTION * step_count)
    decay_factor = (1 - step / step_count) / (1 - WARMUP_FRACTION)
    return min(warmup_factor, decay_factor, 1)

import itertools
from unittest.mock import Mock

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from objdisc.progress import ignore_progress
from objdisc.storage.artifacts import Artifact
from objdisc.training.loop import MAX_GRADIENT_NORM, CheckpointMetadata, CheckpointPolicy, Trainer

STEP_COUNT = 30


class TwoLossModel(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = nn.Linear(3, 2)
        self.second = nn.Linear(3, 1)

    def forward(self, batch):
        return {"first": self.first(batch).square().mean(), "second": (self.second(batch) - 1).square().mean()}


def make_batch(step):
    return torch.rand(4, 3, generator=torch.Generator().manual_seed(step))


def create_trainer(model, checkpoint=None, step_count=STEP_COUNT):
    return Trainer(model, [(model.first, 0.1), (model.second, 0.01)], step_count, checkpoint)


def train_model(seed=0, checkpoint=None, failing_step=None):
    """Return the serialized weights after the last step. Loading the batch of `failing_step` raises `OSError`."""
    model = TwoLossModel(seed)
    trainer = create_trainer(model, checkpoint)

    def iterate_batches():
        for step in itertools.count(trainer.completed_steps):
            if step == failing_step:
                raise OSError("interrupted")
            yield make_batch(step)

    trainer.train(iterate_batches(), ignore_progress)
    return safetensors.torch.save(model.state_dict())


@pytest.fixture
def checkpoint(tmp_path):
    return CheckpointPolicy(Artifact(tmp_path / "checkpoint.safetensors"), min_interval_seconds=0)


@pytest.fixture
def optimizer_steps():
    """A list that receives the learning rates and the flattened gradient of each optimizer step."""
    steps = []

    def record_step(optimizer, _args, _kwargs):
        groups = optimizer.param_groups
        gradient = torch.cat([parameter.grad.flatten() for group in groups for parameter in group["params"]])
        steps.append(([group["lr"] for group in groups], gradient))

    with register_optimizer_step_pre_hook(record_step):
        yield steps


def test_resume_from_checkpoint_matches_uninterrupted_training(checkpoint):
    expected = train_model(seed=0)
    with pytest.raises(OSError, match="interrupted"):
        train_model(seed=0, checkpoint=checkpoint, failing_step=17)
    assert checkpoint.artifact.read_metadata(CheckpointMetadata).step == 10

    # With another seed, the results match only if the checkpoint restores the weights.
    actual = train_model(seed=1, checkpoint=checkpoint)

    assert actual == expected
    assert train_model(seed=1) != expected


def test_truncated_checkpoint_is_ignored(checkpoint):
    train_model(checkpoint=checkpoint)
    assert create_trainer(TwoLossModel(), checkpoint).completed_steps == STEP_COUNT

    checkpoint.artifact.path.write_bytes(checkpoint.artifact.path.read_bytes()[:-1])

    assert create_trainer(TwoLossModel(), checkpoint).completed_steps == 0


@pytest.mark.parametrize(("min_interval_seconds", "is_writer"), [(3600, True), (0, False)])
def test_only_the_writer_saves_and_only_after_the_interval(tmp_path, min_interval_seconds, is_writer):
    train_model(
        checkpoint=CheckpointPolicy(Artifact(tmp_path / "checkpoint.safetensors"), min_interval_seconds, is_writer)
    )

    assert not any(tmp_path.iterdir())


def test_accumulated_gradient_is_that_of_the_summed_losses_of_one_large_batch(optimizer_steps):
    batches = [make_batch(step) for step in range(3)]
    reference_model = TwoLossModel()
    loss = sum(reference_model(torch.cat(batches)).values())
    expected = nn.utils.parameters_to_vector(torch.autograd.grad(loss, reference_model.parameters()))
    assert expected.norm() < MAX_GRADIENT_NORM

    create_trainer(TwoLossModel(), step_count=1).train(iter(batches), ignore_progress, batches_per_step=3)

    ((_, gradient),) = optimizer_steps
    torch.testing.assert_close(gradient, expected)


def test_gradient_is_clipped(optimizer_steps):
    create_trainer(TwoLossModel(), step_count=1).train(iter([100 * make_batch(0)]), ignore_progress)

    ((_, gradient),) = optimizer_steps
    assert gradient.norm() == pytest.approx(MAX_GRADIENT_NORM, rel=1e-4)


def test_non_finite_gradient_stops_training():
    with pytest.raises(RuntimeError, match="non-finite"):
        create_trainer(TwoLossModel()).train(itertools.repeat(torch.full((1, 3), torch.nan)), ignore_progress)


def test_learning_rates_warm_up_and_then_decay_linearly(optimizer_steps):
    factors = [1 / 3, 2 / 3, 1, *(remaining_steps / 27 for remaining_steps in range(27, 0, -1))]

    train_model()

    torch.testing.assert_close(
        [learning_rates for learning_rates, _ in optimizer_steps], [[0.1 * factor, 0.01 * factor] for factor in factors]
    )


def test_progress_reports_the_mean_loss_since_the_last_report():
    layer = nn.Linear(1, 1)
    progress = Mock()
    trainer = Trainer(lambda step: {"loss": 0 * layer.weight.sum() + step}, [(layer, 0.1)], step_count=20)

    trainer.train(itertools.count(), progress)

    assert progress.call_args_list == [((10, 20), {"training_loss": 4.5}), ((20, 20), {"training_loss": 14.5})]

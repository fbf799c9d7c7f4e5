"""Training a proposal generator on the labeled classes."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

import safetensors.torch
import torch

from objdisc.backends.eager import build_backend
from objdisc.config import BaseTrainingSettings, ResourceSettings
from objdisc.data.mosaics import MosaicSample
from objdisc.execution.base import WorkerContext
from objdisc.models.backbone import Backbone, load_frozen_backbone
from objdisc.models.feature_cache import FeatureCache, open_training_cache
from objdisc.models.proposal_generators.base import TrainingSample
from objdisc.models.proposal_generators.build import RandomWeights, build_trainable_generator
from objdisc.models.spec import ExtractorSpec
from objdisc.models.weights import CheckpointHeader
from objdisc.progress import ignore_progress
from objdisc.storage.artifacts import Artifact
from objdisc.storage.files import write_bytes
from objdisc.storage.paths import StoragePath
from objdisc.training.loop import CheckpointPolicy, Trainer
from objdisc.training.samples import iterate_shuffled, load_mosaic_sample


@dataclass(frozen=True, kw_only=True)
class SupervisedTraining:
    """The function of a `TrainingJob` that trains a generator on a frozen backbone, with data parallelism.

    Each slot of the batch has its own mosaics and random numbers. The number of workers therefore changes no result,
    and a mosaic's cached features are needed on one worker only.
    """

    spec: ExtractorSpec
    mosaics: list[MosaicSample]
    class_names: list[str]
    step_count: int
    settings: BaseTrainingSettings
    resources: ResourceSettings
    seed: int
    checkpoint: Artifact
    output_path: StoragePath

    @property
    def allowed_world_sizes(self) -> list[int]:
        """The numbers of workers that divide the batch evenly."""
        return [size for size in range(1, self.settings.batch_size + 1) if self.settings.batch_size % size == 0]

    def __call__(self, context: WorkerContext) -> None:
        backbone = load_frozen_backbone(self.spec.backbone, build_backend(context.device))
        torch.manual_seed(self.seed)
        generator = build_trainable_generator(self.spec, RandomWeights(len(self.class_names)), backbone)
        is_main_worker = context.rank == 0
        trainer = Trainer(
            context.distribute_module(generator.network),
            [(generator.network, self.settings.learning_rate)],
            self.step_count,
            CheckpointPolicy(self.checkpoint, self.resources.checkpoint_seconds, is_writer=is_main_worker),
        )
        slot_indices = range(context.rank, self.settings.batch_size, context.world_size)
        with open_training_cache(self.resources, context.world_size) as cache:
            batches = self._iterate_batches(slot_indices, trainer.completed_steps, backbone, cache)
            trainer.train(batches, context.report_progress if is_main_worker else ignore_progress, len(slot_indices))
            if is_main_worker:
                generator.fit_class_statistics(
                    load_mosaic_sample(mosaic, self.class_names, backbone, cache)
                    for mosaic in self._get_slot_mosaics(0)
                )
                header = CheckpointHeader(backbone_sha256=self.spec.backbone.sha256, class_names=self.class_names)
                content = safetensors.torch.save(generator.to_tensors(), header.to_safetensors_metadata())
                write_bytes(self.output_path, content)

    def _get_slot_mosaics(self, slot_index: int) -> list[MosaicSample]:
        return self.mosaics[slot_index :: self.settings.batch_size] or self.mosaics

    def _iterate_batches(
        self, slot_indices: range, completed_steps: int, backbone: Backbone, cache: FeatureCache
    ) -> Iterator[list[TrainingSample]]:
        slot_iterators = {
            slot: itertools.islice(
                iterate_shuffled(self._get_slot_mosaics(slot), f"{self.seed} {slot}"), completed_steps, None
            )
            for slot in slot_indices
        }
        for step in itertools.count(completed_steps + 1):
            for slot, mosaics in slot_iterators.items():
                torch.manual_seed(random.Random(f"{self.seed} {slot} {step}").getrandbits(32))
                flip = bool(torch.rand(1) < 0.5)
                yield [load_mosaic_sample(next(mosaics), self.class_names, backbone, cache, flip)]

"""Self-training: tuning a proposal generator on its own most confident regions in unlabeled images."""

from contextlib import suppress
from dataclasses import dataclass

import safetensors.torch
import torch

from objdisc.backends.eager import build_backend
from objdisc.clustering.algorithm import select_pseudo_labels
from objdisc.config import ResourceSettings
from objdisc.data.images import ImageRecord, UnreadableImageError
from objdisc.data.mosaics import MosaicSample
from objdisc.execution.base import WorkerContext
from objdisc.models.embedders.build import build_embedder
from objdisc.models.feature_cache import FeatureCache, open_training_cache
from objdisc.models.image_batch import ImageLoader
from objdisc.models.proposal_generators.base import TrainableProposalGenerator
from objdisc.models.proposal_generators.build import build_trainable_generator, read_weights
from objdisc.models.region_extractor import RegionExtractor, create_backbone_provider
from objdisc.models.spec import ExtractorSpec
from objdisc.storage.artifacts import Artifact
from objdisc.storage.paths import StoragePath
from objdisc.structures.regions import Regions
from objdisc.training.loop import Trainer
from objdisc.training.samples import (
    PseudoLabeledImage,
    group_boxes_by_image,
    iterate_shuffled,
    load_mosaic_sample,
    load_pseudo_labeled_sample,
)

LEARNING_RATE = 4e-4


@dataclass(frozen=True, kw_only=True)
class SelfTraining:
    """The function of a single-worker `TrainingJob`. It resumes at the first incomplete round.

    Attributes:
        round_weights: where to store the generator after each round.
    """

    spec: ExtractorSpec
    initial_weights_path: StoragePath
    round_weights: list[Artifact]
    unlabeled_images: list[ImageRecord]
    mosaics: list[MosaicSample]
    class_names: list[str]
    steps_per_round: int
    resources: ResourceSettings
    seed: int

    def __call__(self, context: WorkerContext) -> None:
        get_backbone = create_backbone_provider(build_backend(context.device))
        backbone = get_backbone(self.spec.backbone)
        embedder = build_embedder(self.spec, get_backbone)
        images = self._exclude_crashing_images(context)
        input_paths = [self.initial_weights_path, *(artifact.path for artifact in self.round_weights)]
        with open_training_cache(self.resources, context.world_size) as cache:
            for round_index, artifact in enumerate(self.round_weights):
                if artifact.is_complete():
                    continue
                generator = build_trainable_generator(self.spec, read_weights(input_paths[round_index]), backbone)
                pseudo_labels = self._generate_pseudo_labels(RegionExtractor(generator, embedder), images, cache)
                if pseudo_labels:
                    self._train_round(round_index, generator, pseudo_labels, cache, context)
                artifact.write(safetensors.torch.save(generator.to_tensors()))

    def _exclude_crashing_images(self, context: WorkerContext) -> list[ImageRecord]:
        images = self.unlabeled_images

        def try_decoding(image: ImageRecord) -> None:
            # This counts as progress, or three crashing images would use up the job's retries.
            context.report_progress(images.index(image) - len(images), 1)
            with suppress(UnreadableImageError):
                image.read()

        skip_reasons = context.find_crashing_images(images, try_decoding)
        return [image for image in images if image.id not in skip_reasons]

    def _generate_pseudo_labels(
        self, extractor: RegionExtractor, images: list[ImageRecord], cache: FeatureCache
    ) -> list[PseudoLabeledImage]:
        batches = list(filter(len, ImageLoader(images, extractor.input_spec, cache).map_batches(extractor.predict)))
        if not batches:
            return []
        regions = Regions.concatenate(batches)
        return group_boxes_by_image(regions[select_pseudo_labels(regions, len(images), self.seed)], images)

    def _train_round(
        self,
        round_index: int,
        generator: TrainableProposalGenerator,
        pseudo_labels: list[PseudoLabeledImage],
        cache: FeatureCache,
        context: WorkerContext,
    ) -> None:
        """Each step pairs a pseudo-labeled image with a labeled mosaic, which keeps the generator from drifting."""

        def report_progress(completed: int, total: int, /, **metrics: float) -> None:
            context.report_progress(round_index * total + completed, len(self.round_weights) * total, **metrics)

        order_seed = f"{self.seed} {round_index}"
        pairs = zip(
            iterate_shuffled(pseudo_labels, order_seed), iterate_shuffled(self.mosaics, order_seed), strict=True
        )
        batches = (
            [
                load_pseudo_labeled_sample(image, generator.backbone, cache),
                load_mosaic_sample(mosaic, self.class_names, generator.backbone, cache),
            ]
            for image, mosaic in pairs
        )
        torch.manual_seed(self.seed + round_index)
        trainer = Trainer(generator.network, [(generator.network, LEARNING_RATE)], self.steps_per_round)
        trainer.train(batches, report_progress)

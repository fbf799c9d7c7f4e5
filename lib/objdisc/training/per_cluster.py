"""Training every cluster's head, and the whole network of each cluster in `train.full_clusters`."""

import functools
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import safetensors.torch
import torch
from torch import Tensor

from objdisc.backends.eager import build_backend
from objdisc.config import TrainSettings
from objdisc.data.images import ImageRecord
from objdisc.errors import InputError
from objdisc.execution.base import WorkerContext
from objdisc.models.backbone import Backbone, load_pretrained_network
from objdisc.models.cluster_heads import ClusterHeads
from objdisc.models.proposal_generators.build import build_trainable_generator, get_fine_tuned_weights, read_weights
from objdisc.models.spec import ExtractorSpec
from objdisc.progress import ignore_progress
from objdisc.run_store.checkpoints import get_full_cluster_weights, get_head_weights
from objdisc.run_store.clusters import CLUSTERS_PER_GROUP, ClusterStore
from objdisc.storage.artifacts import Artifact, ArtifactDirectory
from objdisc.storage.paths import StoragePath
from objdisc.storage.records import Record
from objdisc.training.head_fitter import HeadFitter
from objdisc.training.loop import Trainer
from objdisc.training.samples import group_boxes_by_image, load_fine_tuning_sample

BACKBONE_LEARNING_RATE = 1e-5
GENERATOR_LEARNING_RATE = 2e-4


class _TaskMetadata(Record):
    seconds: float


@dataclass(frozen=True, kw_only=True)
class PerClusterTraining:
    """The function of a `TrainingJob` whose workers share out independent tasks, one per weights file.

    Attributes:
        full_cluster_ids: the clusters whose fine-tuned networks remain to be written.
        group_indices: the groups whose heads remain to be written.
        previous_directory: if set, its weights are kept bit for bit, except those of `changed_cluster_ids`.
    """

    clusters: ClusterStore
    output_directory: ArtifactDirectory
    full_cluster_ids: Sequence[int]
    group_indices: Sequence[int]
    settings: TrainSettings
    spec: ExtractorSpec
    generator_weights_path: StoragePath
    images: Sequence[ImageRecord]
    missing_image_indices: Sequence[int]
    seed: int
    previous_directory: ArtifactDirectory | None = None
    changed_cluster_ids: Sequence[int] = ()

    def __call__(self, context: WorkerContext) -> None:
        fitter = HeadFitter(self.clusters, self.settings, context.device)
        tasks: dict[Artifact, Callable[[], dict[str, Tensor]]] = {}
        for cluster_id in self.full_cluster_ids:
            artifact = get_full_cluster_weights(self.output_directory, cluster_id)
            tasks[artifact] = functools.partial(self._fine_tune_network, cluster_id, context.device)
        for group_index in self.group_indices:
            artifact = get_head_weights(self.output_directory, group_index)
            tasks[artifact] = functools.partial(self._fit_group, fitter, group_index)

        for task_index, artifact in list(enumerate(tasks))[context.rank :: context.world_size]:
            if not artifact.is_complete():
                start_time = time.monotonic()
                tensors = {key: tensor.contiguous() for key, tensor in tasks[artifact]().items()}
                artifact.write(safetensors.torch.save(tensors), _TaskMetadata(seconds=time.monotonic() - start_time))
                context.report_progress(task_index + 1, len(tasks))

    def _fit_group(self, fitter: HeadFitter, group_index: int) -> dict[str, Tensor]:
        cluster_ids = fitter.list_cluster_ids(group_index)
        if self.previous_directory is None:
            return fitter.fit_heads(group_index, cluster_ids).to_tensors()
        heads = fitter.get_initial_heads(group_index)
        previous_path = get_head_weights(self.previous_directory, group_index).path
        if previous_path.is_file():  # a split can start a new group
            previous_heads = ClusterHeads.from_tensors(read_weights(previous_path), heads.biases.device)
            heads[: len(previous_heads)] = previous_heads
        changed_ids = [cluster_id for cluster_id in self.changed_cluster_ids if cluster_id in cluster_ids]
        if changed_ids:
            heads[torch.tensor(changed_ids) - cluster_ids.start] = fitter.fit_heads(group_index, changed_ids)
        return heads.to_tensors()

    def _fine_tune_network(self, cluster_id: int, device: torch.device) -> dict[str, Tensor]:
        """Fine-tune copies of the backbone and the generator on one cluster's regions, with no background loss."""
        if self.previous_directory and cluster_id not in self.changed_cluster_ids:
            return read_weights(get_full_cluster_weights(self.previous_directory, cluster_id).path)
        regions = self.clusters.read_group_examples(cluster_id // CLUSTERS_PER_GROUP)
        members = regions[regions.cluster_ids == cluster_id].omit_images(self.missing_image_indices)
        images = group_boxes_by_image(members, self.images)
        if not images:
            raise InputError(f"train.full_clusters has {cluster_id}, but all of its images were deleted or edited")
        backbone_settings = self.spec.backbone.settings
        network = load_pretrained_network(backbone_settings)
        backbone = Backbone(network, backbone_settings.max_grid_size, build_backend(device)).requires_grad_(True)
        generator = build_trainable_generator(self.spec, read_weights(self.generator_weights_path), backbone)

        torch.manual_seed(self.seed)
        sampled_images = random.Random(self.seed).choices(images, k=self.settings.full_steps)
        learning_rates = [(backbone, BACKBONE_LEARNING_RATE), (generator.network, GENERATOR_LEARNING_RATE)]
        trainer = Trainer(generator.network, learning_rates, self.settings.full_steps)
        trainer.train(([load_fine_tuning_sample(image, backbone)] for image in sampled_images), ignore_progress)
        return get_fine_tuned_weights(generator)

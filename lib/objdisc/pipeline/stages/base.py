"""The `base` stage."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from objdisc.config import BaseTrainingSettings
from objdisc.data.annotations import list_class_names
from objdisc.data.formats.image_sizes import measure_images
from objdisc.data.mosaics import plan_mosaics
from objdisc.errors import InputError
from objdisc.execution.base import BatchInferenceJob, Executor, TrainingJob
from objdisc.models.baked_vocabulary import TENSOR_FILE_NAME
from objdisc.models.open_vocabulary.checkpoint import PretrainedCheckpoint
from objdisc.models.open_vocabulary.prompts import load_default_vocabulary
from objdisc.models.weights import CheckpointHeader, find_packaged_checkpoint
from objdisc.pipeline.plan import ParentRun, Plan
from objdisc.progress import ProgressCallback
from objdisc.run_store.checkpoints import get_base_weights_path
from objdisc.run_store.record import BaseResult
from objdisc.storage.artifacts import Artifact, ArtifactDirectory
from objdisc.storage.files import copy_path, write_bytes
from objdisc.storage.hashing import KEY_LENGTH, KeyValue, compute_file_digest
from objdisc.storage.parquet import read_table
from objdisc.storage.paths import StoragePath
from objdisc.structures.regions import Regions

if TYPE_CHECKING:
    from objdisc.models.known_classifier import KnownClassifier

MIN_MOSAIC_COUNT = 32
NO_VISIBLE_BOX_MESSAGE = "no labelled box has any area inside its image"


class BaseStage:
    """Prepares the proposal generator, and teaches it the labeled classes if there are any."""

    name = "base"
    description = "Prepare the proposal generator, and learn the labelled classes."
    revision = 2

    def get_key_inputs(self, plan: Plan) -> tuple[KeyValue, ...]:
        spec = plan.extractor_spec
        settings = plan.settings
        source: tuple[KeyValue, ...]
        if spec.proposals.type == "open_vocabulary":
            source = (load_default_vocabulary(),)
            if plan.labeled_images:  # the classifier reads the regions as `extract` computes them
                source += (plan.labeled_images, settings.base.images_per_class, settings.seed, settings.extract)
                source += spec.get_embedder_key_inputs()
        elif plan.labeled_images:
            source = (plan.labeled_images, settings.base, settings.seed)
        else:
            source = (compute_file_digest(find_packaged_checkpoint(spec.backbone)),)
        return (spec.backbone.cache_key, *source, *spec.get_generator_key_inputs())

    def is_unchanged(self, plan: Plan, parent: ParentRun) -> bool:
        return True  # a plan has a parent only if it keeps that run's generator

    def run(self, plan: Plan, executor: Executor, progress: ProgressCallback) -> BaseResult:
        weights_path = get_base_weights_path(plan.directories[self.name])
        if plan.extractor_spec.proposals.type == "open_vocabulary":
            result = self._prepare_open_vocabulary(plan, weights_path, executor, progress)
        elif plan.labeled_images:
            result = self._train_generator(plan, weights_path, executor, progress)
        else:
            result = _copy_checkpoint(find_packaged_checkpoint(plan.extractor_spec.backbone), weights_path)
        result.digest = compute_file_digest(weights_path)[:KEY_LENGTH]
        return result

    def _prepare_open_vocabulary(
        self, plan: Plan, weights_path: StoragePath, executor: Executor, progress: ProgressCallback
    ) -> BaseResult:
        """Store the default vocabulary's queries and, with labels, a classifier of the known classes."""
        import safetensors.torch
        import torch

        from objdisc.models.open_vocabulary.owl import OwlModel

        directory = plan.directories[self.name].path
        spec = plan.extractor_spec
        checkpoint = PretrainedCheckpoint(spec.proposals.model)
        model = OwlModel(checkpoint, torch.device("cpu"), original_digest=spec.proposal_model_digest)
        queries = model.encode_prompts([], include_default_vocabulary=True)
        queries.save(directory)
        tensors = queries.to_tensors()
        result = BaseResult()
        if plan.labeled_images:
            result, classifier = self._learn_known_classes(plan, directory / TENSOR_FILE_NAME, executor, progress)
            tensors |= classifier.to_tensors()
        write_bytes(weights_path, safetensors.torch.save(tensors))
        return result

    def _learn_known_classes(
        self, plan: Plan, queries_path: StoragePath, executor: Executor, progress: ProgressCallback
    ) -> tuple[BaseResult, KnownClassifier]:
        from objdisc.models.region_extractor import load_region_extractor
        from objdisc.training.known_classes import fit_known_classifier, match_known_classes, select_training_indices

        settings = plan.settings
        measurements = measure_images(plan.labeled_images)
        measurements.validate()
        usable_images = [image for image, _ in measurements.images]
        indices = select_training_indices(usable_images, settings.base.images_per_class, settings.seed)
        images = [measurements.images[index] for index in indices]
        if not any(any(image.iterate_visible_annotations(size)) for image, size in images):
            raise InputError(NO_VISIBLE_BOX_MESSAGE)
        records = [image.record for image, _ in images]
        job = BatchInferenceJob(
            name=self.name,
            images=records,
            build_predictor=functools.partial(load_region_extractor, plan.extractor_spec, queries_path),
            output_directory=ArtifactDirectory(plan.directories[self.name].path / "regions"),
            required_paths=plan.get_required_paths(records),
        )
        inference_result = executor.run_inference(job, progress)
        job.output_directory.mark_complete(inference_result)
        if not inference_result.row_count:
            raise InputError("found no regions in the labelled images; lower extract.min_score")
        regions = Regions.concatenate([read_table(path, Regions) for path in job.output_directory.list_shard_paths()])
        class_names = list_class_names(plan.labeled_images)
        classes = match_known_classes(regions, images, class_names)
        result = BaseResult(
            class_names=class_names,
            sample_count=len(images),
            worker_count=inference_result.worker_count,
            skip_reasons=dict(sorted((measurements.join_reasons() | inference_result.skip_reasons).items())),
        )
        return result, fit_known_classifier(regions, classes, len(class_names))

    def _train_generator(
        self, plan: Plan, weights_path: StoragePath, executor: Executor, progress: ProgressCallback
    ) -> BaseResult:
        from objdisc.training.loop import CheckpointMetadata
        from objdisc.training.supervised import SupervisedTraining

        settings = plan.settings
        directory = plan.directories[self.name]
        mosaic_count, step_count = compute_schedule(settings.base, len(plan.labeled_images))
        mosaics, skip_reasons = plan_mosaics(plan.labeled_images, mosaic_count, settings.base.mosaics, settings.seed)
        if not mosaics:
            raise InputError(NO_VISIBLE_BOX_MESSAGE)
        result = BaseResult(
            class_names=list_class_names(plan.labeled_images),
            sample_count=len(mosaics),
            step_count=step_count,
            skip_reasons=dict(sorted(skip_reasons.items())),
        )
        checkpoint = Artifact(directory.path / "checkpoint.safetensors")
        if checkpoint.is_complete():
            result.resumed_at_step = checkpoint.read_metadata(CheckpointMetadata).step
        training = SupervisedTraining(
            spec=plan.extractor_spec,
            mosaics=mosaics,
            class_names=result.class_names,
            step_count=step_count,
            settings=settings.base,
            resources=settings.resources,
            seed=settings.seed,
            checkpoint=checkpoint,
            output_path=weights_path,
        )
        job = TrainingJob(
            function=training,
            output_directory=directory,
            allowed_world_sizes=training.allowed_world_sizes,
            required_paths=plan.get_required_paths([plan.labeled_images[0].record]),
        )
        result.worker_count = executor.run_training(job, progress)
        checkpoint.remove()
        return result


def compute_schedule(settings: BaseTrainingSettings, image_count: int) -> tuple[int, int]:
    """Return the number of mosaics and of training steps for `image_count` labeled images."""
    mosaic_count = max(MIN_MOSAIC_COUNT, round(settings.views_per_image * image_count))
    return mosaic_count, max(settings.min_steps, settings.epochs * mosaic_count // settings.batch_size)


def _copy_checkpoint(checkpoint_path: Path, weights_path: StoragePath) -> BaseResult:
    copy_path(checkpoint_path, weights_path)
    class_names = CheckpointHeader.read(checkpoint_path).class_names
    return BaseResult(class_names=class_names, packaged_checkpoint=checkpoint_path.stem)

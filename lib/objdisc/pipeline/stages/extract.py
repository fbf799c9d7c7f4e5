"""The `extract` stage."""

import functools

from objdisc.data.annotations import list_class_names
from objdisc.data.mosaics import plan_mosaics
from objdisc.execution.base import BatchInferenceJob, Executor, TrainingJob
from objdisc.pipeline.plan import ParentRun, Plan
from objdisc.progress import ProgressCallback
from objdisc.run_store.checkpoints import find_generator_weights, get_base_weights_path, get_self_training_weights
from objdisc.run_store.record import ExtractResult
from objdisc.run_store.regions import list_increments
from objdisc.storage.artifacts import find_incomplete_indices
from objdisc.storage.files import list_files
from objdisc.storage.hashing import KEY_LENGTH, KeyValue, compute_file_digest
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import sample_evenly


class ExtractStage:
    """Self-trains the generator, if there are labels, and stores the regions of the unlabeled images."""

    name = "extract"
    description = "Find and embed the regions of the unlabelled images."
    revision = 3

    def get_key_inputs(self, plan: Plan) -> tuple[KeyValue, ...]:
        embedder_inputs = plan.extractor_spec.get_embedder_key_inputs()
        return (plan.new_images, plan.settings.extract, plan.settings.self_training, *embedder_inputs)

    def is_unchanged(self, plan: Plan, parent: ParentRun) -> bool:
        return not plan.new_images

    def run(self, plan: Plan, executor: Executor, progress: ProgressCallback) -> ExtractResult:
        from objdisc.models.region_extractor import load_region_extractor

        result = ExtractResult()
        if (plan.extractor_spec.proposals.type, plan.extractor_spec.embedder_type) == ("open_vocabulary", "joint"):
            from objdisc.models.open_vocabulary.queries import QueryEmbeddings

            result.semantic_dim = QueryEmbeddings.load(plan.directories["base"].path).embeddings.shape[1]
        weights_path = get_base_weights_path(plan.directories["base"])
        round_count = count_self_training_rounds(plan)
        if plan.parent:
            parent_directory = plan.parent.directories[self.name]
            weights_path = find_generator_weights(plan.directories["base"], parent_directory)
            result.previous_increments = [increment.path.name for increment in list_increments(parent_directory)]
        elif round_count:
            weights_path = self._self_train(plan, round_count, executor, progress)
            result.self_training_rounds = round_count
            result.digest = compute_file_digest(weights_path)[:KEY_LENGTH]
        job = BatchInferenceJob(
            name=self.name,
            images=plan.new_images,
            build_predictor=functools.partial(load_region_extractor, plan.extractor_spec, weights_path),
            output_directory=plan.directories[self.name],
            required_paths=plan.get_required_paths(plan.new_images),
            first_image_index=plan.first_new_image_index,
            previous_image_count=plan.first_new_image_index,
        )
        return ExtractResult.model_validate(executor.run_inference(job, progress).to_json() | result.to_json())

    def _self_train(self, plan: Plan, round_count: int, executor: Executor, progress: ProgressCallback) -> StoragePath:
        """Run the incomplete rounds, and return the path of the last round's weights."""
        from objdisc.training.self_training import SelfTraining

        settings = plan.settings
        directory = plan.directories[self.name]
        round_weights = [get_self_training_weights(directory, number) for number in range(1, round_count + 1)]
        incomplete_indices = find_incomplete_indices(round_weights)
        if incomplete_indices:
            # All other files came from weights that are about to be replaced.
            complete_rounds = round_weights[: incomplete_indices[0]]
            valid_paths = {path for artifact in complete_rounds for path in (artifact.path, artifact.marker_path)}
            for path in set(list_files(directory.path).values()) - valid_paths:
                path.unlink(missing_ok=True)
            step_count = settings.self_training.steps
            mosaics, _ = plan_mosaics(plan.labeled_images, step_count, settings.base.mosaics, settings.seed)
            image_indices = sample_evenly(len(plan.images), settings.self_training.images)
            training = SelfTraining(
                spec=plan.extractor_spec,
                initial_weights_path=get_base_weights_path(plan.directories["base"]),
                round_weights=round_weights,
                unlabeled_images=[plan.images[index] for index in image_indices],
                mosaics=mosaics,
                class_names=list_class_names(plan.labeled_images),
                steps_per_round=step_count,
                resources=settings.resources,
                seed=settings.seed,
            )
            job = TrainingJob(
                function=training, output_directory=directory, required_paths=plan.get_required_paths(plan.images)
            )
            # The stage's progress counts extracted images.
            executor.run_training(job, lambda completed, total, /, **metrics: progress(0, len(plan.images), **metrics))
        return round_weights[-1].path


def count_self_training_rounds(plan: Plan) -> int:
    """Return the number of rounds, which is 0 if `base` trains no generator or the images are too few."""
    settings = plan.settings.self_training
    return settings.rounds if plan.trains_generator and len(plan.images) >= settings.images else 0

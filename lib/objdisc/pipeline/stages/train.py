"""The `train` stage."""

from dataclasses import replace

from objdisc.errors import InputError
from objdisc.execution.base import Executor, TrainingJob
from objdisc.execution.local import LocalExecutor
from objdisc.pipeline.plan import ParentRun, Plan
from objdisc.progress import ProgressCallback
from objdisc.run_store.checkpoints import get_full_cluster_weights, get_head_weights
from objdisc.run_store.clusters import ClusterStore, count_groups
from objdisc.run_store.record import TrainResult
from objdisc.storage.artifacts import ArtifactDirectory, find_incomplete_indices
from objdisc.storage.hashing import KeyValue


class TrainStage:
    """Trains each cluster's head, and fine-tunes a whole network for each of `train.full_clusters`."""

    name = "train"
    description = "Train a classifier and a box regressor for each cluster."
    revision = 3

    def get_key_inputs(self, plan: Plan) -> tuple[KeyValue, ...]:
        return (plan.settings.train,)

    def is_unchanged(self, plan: Plan, parent: ParentRun) -> bool:
        return plan.settings.train == parent.record.settings.train

    def run(self, plan: Plan, executor: Executor, progress: ProgressCallback) -> TrainResult:
        from objdisc.training.per_cluster import PerClusterTraining

        directory = plan.directories[self.name]
        clusters = ClusterStore(plan.directories["cluster"])
        cluster_result = clusters.read_result()
        full_ids = sorted(set(plan.settings.train.full_clusters))
        if full_ids and full_ids[-1] >= cluster_result.cluster_count:
            raise InputError(
                f"train.full_clusters has {full_ids[-1]}, but there are {cluster_result.cluster_count} clusters"
            )
        result = TrainResult(head_count=cluster_result.cluster_count, full_clusters=full_ids, worker_count=0)

        full_weights = [get_full_cluster_weights(directory, cluster_id) for cluster_id in full_ids]
        head_weights = [get_head_weights(directory, index) for index in range(count_groups(result.head_count))]
        previous_directory = self._find_reusable_directory(plan)
        training = PerClusterTraining(
            clusters=clusters,
            output_directory=directory,
            full_cluster_ids=[full_ids[index] for index in find_incomplete_indices(full_weights)],
            group_indices=find_incomplete_indices(head_weights),
            settings=plan.settings.train,
            spec=plan.extractor_spec,
            generator_weights_path=plan.get_generator_weights_path(),
            images=plan.images if full_ids else [],
            missing_image_indices=plan.image_changes.missing_indices,
            seed=plan.settings.seed,
        )
        if previous_directory:
            result.retrained_cluster_ids = cluster_result.changed_cluster_ids
            training = replace(
                training, previous_directory=previous_directory, changed_cluster_ids=result.retrained_cluster_ids
            )

        task_count = len(full_weights) + len(head_weights)
        completed_count = task_count - len(training.full_cluster_ids) - len(training.group_indices)

        def count_task(completed: int, total: int, /, **metrics: float) -> None:
            nonlocal completed_count
            completed_count = min(completed_count + 1, task_count)
            progress(completed_count, task_count, **metrics)

        if completed_count < task_count:
            if previous_directory or task_count == 1:  # a few heads take less time than starting Ray Train
                executor = LocalExecutor(plan.settings.resources)
            job = TrainingJob(
                function=training,
                output_directory=directory,
                allowed_world_sizes=range(1, task_count + 1),
                required_paths=plan.get_required_paths([]),
            )
            result.worker_count = executor.run_training(job, count_task)
        return result

    def _find_reusable_directory(self, plan: Plan) -> ArtifactDirectory | None:
        """Return the parent run's weights, if only the clusters that a review changed need new ones."""
        parent = plan.parent
        if not parent or not plan.keeps_parent_clusters or plan.new_images or not self.is_unchanged(plan, parent):
            return None
        directory = parent.directories.get(self.name)
        return directory if directory and directory.is_complete() else None

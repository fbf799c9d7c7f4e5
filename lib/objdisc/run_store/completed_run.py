"""A read-only view of a run whose last stage is complete."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from objdisc.data.catalog import ImageCatalog
from objdisc.data.formats.readers import read_annotations
from objdisc.data.formats.submission import DISCOVERY_COLUMNS, SubmissionTable, read_submission_csv
from objdisc.data.images import ImageRecord
from objdisc.errors import InputError
from objdisc.inference.metadata import DetectorMetadata
from objdisc.run_store.clusters import ClusterStore
from objdisc.run_store.directory import RunDirectory
from objdisc.run_store.images import RunImages
from objdisc.run_store.inputs import RunInputs
from objdisc.run_store.record import BaseResult, ClusterResult, ExtractResult, ReduceResult, RunRecord
from objdisc.run_store.regions import list_increments
from objdisc.storage.artifacts import ArtifactDirectory
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import Array


@dataclass(frozen=True)
class CompletedRun:
    """The outputs of a run, or of one of its snapshots, as the report, the exports and reviews read them."""

    path: StoragePath
    record: RunRecord
    base_result: BaseResult
    extract_result: ExtractResult
    cluster_result: ClusterResult
    reduce_result: ReduceResult

    @classmethod
    def load(cls, path: StoragePath) -> CompletedRun:
        """Open the run at `path`, or raise `InputError` if it is not complete."""
        run = RunDirectory(path)
        record = run.read_record() if run.record_path.is_file() else RunRecord()
        stages = record.stages
        if not (stages.base and stages.extract and stages.cluster and stages.reduce):
            raise InputError(f"{path} is not a finished run")
        return cls(path, record, stages.base, stages.extract, stages.cluster, stages.reduce)

    @property
    def outputs_path(self) -> StoragePath:
        return RunDirectory(self.path).get_outputs_path(self.record)

    @property
    def detector_directory(self) -> StoragePath:
        return self.outputs_path / "detector"

    @cached_property
    def detector_metadata(self) -> DetectorMetadata:
        return DetectorMetadata.read(self.detector_directory)

    @cached_property
    def stage_directories(self) -> dict[str, ArtifactDirectory]:
        return RunDirectory(self.path).get_recorded_directories(self.record)

    @cached_property
    def discovery_table(self) -> SubmissionTable:
        """The rows of `discovery.csv`."""
        return read_submission_csv(self.outputs_path / "discovery.csv", DISCOVERY_COLUMNS)

    @cached_property
    def manifest(self) -> list[ImageRecord]:
        """The unlabeled images as they were extracted. A run without a manifest lists its inputs instead."""
        return self._stored_manifest or self._list_files()[: self.record.settings.limit]

    @cached_property
    def recorded_images(self) -> RunImages:
        """The unlabeled images as the outputs name them. Their paths may be out of date."""
        return RunImages.from_manifest(self.manifest, self.record.image_changes)

    @cached_property
    def catalog(self) -> ImageCatalog:
        return RunDirectory(self.path).read_catalog(self._stored_manifest)

    @cached_property
    def image_indices(self) -> Array:
        """The image index of each row of `discovery_table`. It is -1 if a run without a manifest lost the image."""
        index_by_id = {image.id: index for index, image in self.recorded_images.available_images.items()}
        return np.array([index_by_id.get(image_id, -1) for image_id in self.discovery_table.image_ids], dtype=np.int64)

    def locate_images(self, other_sources: Sequence[StoragePath] = (), is_required: bool = True) -> RunImages:
        """Return the unlabeled images as they are now, in the run's inputs or in `other_sources`.

        Raises:
            InputError: if `is_required` is true and none of the images is found.
        """
        located = RunImages.from_listing(self.manifest, self._list_files(other_sources), self.catalog)
        if is_required and not located.available_images:
            raise InputError(
                f"none of the images of {self.path} is at {self.record.inputs.images or self.record.inputs.labeled}; "
                "give their new path with --images"
            )
        return located

    def list_extract_increments(self) -> list[ArtifactDirectory]:
        """Return the run's `extract` directories, oldest first, or none if its working files were deleted."""
        directory = self.stage_directories["extract"]
        return list_increments(directory) if directory.has_marker() else []

    def open_cluster_store(self) -> ClusterStore:
        """Return the files of the `cluster` stage, after checking that their image indices refer to `manifest`."""
        directory = self.stage_directories["cluster"]
        if not self.cluster_result.digest or not directory.is_complete():
            raise InputError(f"{self.path} lacks the working files of `cluster`; `objdisc reduce` rebuilds them")
        clusters = ClusterStore(directory)
        if not self._stored_manifest and not (
            len(self.locate_images().images) == self.extract_result.image_count
            and np.array_equal(np.sort(self.image_indices), np.sort(clusters.read_assignments().image_indices))
        ):
            raise InputError(
                f"{self.record.inputs.images} has gained or lost images since the run, which has no manifest"
            )
        return clusters

    def select_reported_clusters(self, cluster_ids: Sequence[int]) -> list[int]:
        """Return the `cluster_ids` that no review has rejected or merged, or raise `InputError` if there are none."""
        review_state = self.record.review_state
        reported_ids = sorted(set(cluster_ids).difference(review_state.merged, review_state.rejected))
        if not reported_ids:
            raise InputError("a review has rejected those clusters, or merged them into others")
        return reported_ids

    @cached_property
    def _stored_manifest(self) -> list[ImageRecord]:
        return RunDirectory(self.path).read_manifest(self.record)

    def _list_files(self, other_sources: Sequence[StoragePath] = ()) -> list[ImageRecord]:
        inputs = RunInputs.from_record(self.record)
        files = inputs.with_added_images(other_sources).list_unlabeled_files()
        if not inputs.images and inputs.labeled and inputs.labeled.exists():  # a selfcheck discovers in labeled images
            return [*(image.record for image in read_annotations(inputs.labeled).images), *files]
        return files

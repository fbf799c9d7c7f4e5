"""A run's resolved inputs and settings. `planner.py` and `incremental.py` build plans."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from objdisc.config import Settings
from objdisc.data.annotations import AnnotatedImage
from objdisc.data.catalog import ImageCatalog
from objdisc.data.images import ImageRecord
from objdisc.data.problems import InputProblem
from objdisc.models.open_vocabulary.checkpoint import CONFIG_FILE_NAME
from objdisc.models.spec import ExtractorSpec
from objdisc.review.membership import MembershipChanges
from objdisc.review.state import ReviewState
from objdisc.run_store.checkpoints import find_generator_weights
from objdisc.run_store.directory import RunDirectory
from objdisc.run_store.inputs import RunInputs
from objdisc.run_store.record import ImageChanges, RunRecord
from objdisc.storage.artifacts import ArtifactDirectory
from objdisc.storage.paths import StoragePath, parse_path


@dataclass(frozen=True)
class ParentRun:
    """The recorded state of the run that a plan builds on."""

    record: RunRecord
    directories: dict[str, ArtifactDirectory]
    image_count: int


@dataclass(frozen=True)
class TeacherPredictions:
    """A teacher model's detections on the run's images, which replace k-means."""

    model_name: str
    class_names: list[str]
    path: StoragePath  # a `DetectionBatch` in Parquet


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything that the stages read. It stays on the driver: workers get a job.

    Attributes:
        keys: each stage's cache key, or the name of a directory that is kept from the parent run.
        directories: they depend on the outputs of earlier stages, so `resolve_directories` updates them.
    """

    run: RunDirectory
    inputs: RunInputs
    settings: Settings
    extractor_spec: ExtractorSpec
    images: list[ImageRecord]
    heldout_images: list[ImageRecord] = field(default_factory=list)
    labeled_images: list[AnnotatedImage] = field(default_factory=list)
    image_changes: ImageChanges = field(default_factory=ImageChanges)
    input_problems: list[InputProblem] = field(default_factory=list)
    catalog: ImageCatalog = field(default_factory=ImageCatalog)
    parent: ParentRun | None = None
    teacher: TeacherPredictions | None = None
    review_state: ReviewState = field(default_factory=ReviewState)
    membership_changes: MembershipChanges = field(default_factory=MembershipChanges)
    keys: dict[str, str] = field(default_factory=dict)
    directories: dict[str, ArtifactDirectory] = field(default_factory=dict)

    @property
    def first_new_image_index(self) -> int:
        return self.parent.image_count if self.parent else 0

    @property
    def new_images(self) -> list[ImageRecord]:
        """The images that the parent run lacks."""
        return self.images[self.first_new_image_index :]

    @property
    def trains_generator(self) -> bool:
        """Whether `base` trains the proposal generator on the labeled images."""
        return bool(self.labeled_images) and self.settings.proposals.type == "frozen_rcnn"

    @property
    def keeps_parent_clusters(self) -> bool:
        """Whether the parent run's clusters keep their ids."""
        if self.parent is None:
            return False
        parent_settings = self.parent.record.settings
        return (self.settings.cluster, self.settings.seed) == (parent_settings.cluster, parent_settings.seed)

    def resolve_directories(self) -> Plan:
        """Return the plan with the directories that follow from the stages that are complete now."""
        return replace(self, directories=self.run.resolve_stage_directories(self.keys))

    def get_generator_weights_path(self) -> StoragePath:
        """Return the weights that extracted the run's first images. `extract` must be complete."""
        return find_generator_weights(self.directories["base"], self.directories["extract"])

    def get_required_paths(self, images: list[ImageRecord]) -> list[StoragePath]:
        """Return a sample of the paths that a worker needs to process `images`."""
        spec = self.extractor_spec
        weights_paths = [backbone.settings.weights for backbone in spec.backbones]
        if spec.proposal_model_digest and Path(spec.proposals.model).is_absolute():
            weights_paths.append(Path(spec.proposals.model, CONFIG_FILE_NAME))
        return [self.run.record_path, *(parse_path(image.path) for image in images[:1]), *filter(None, weights_paths)]

    def get_storage_paths(self) -> list[StoragePath]:
        """Return a sample of the paths that the workers of any stage need."""
        image_lists = (
            [image.record for image in self.labeled_images[:1]],
            self.images,
            self.new_images,
            self.heldout_images,
        )
        return [path for images in image_lists for path in self.get_required_paths(images)]

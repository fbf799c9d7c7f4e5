"""The schema of `run.json` and of each stage's `done.json`. docs/formats.md describes them."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, JsonValue, field_serializer, field_validator

from objdisc.config import Settings, resolve_settings
from objdisc.data.problems import InputProblem
from objdisc.execution.base import InferenceResult
from objdisc.models.spec import ExtractorSpec
from objdisc.review.state import ReviewState
from objdisc.storage.hashing import KeyValue
from objdisc.storage.records import OpenRecord, Record

RUN_FORMAT = 4


class StageResult(OpenRecord):
    """What every stage records."""

    directory: Annotated[str, Field(alias="folder")] = ""  # relative to the run; only run.json has it
    seconds: float = 0
    worker_count: Annotated[int, Field(alias="workers")] = 0  # 0 if the work ran in the driver
    worker_gigabytes: float = 0
    driver_gigabytes: float = 0
    digest: str = ""  # of an output that can differ between machines for equal inputs


class BaseResult(StageResult):
    class_names: Annotated[list[str], Field(alias="classes")] = []
    packaged_checkpoint: Annotated[str, Field(alias="shipped")] = ""
    sample_count: Annotated[int, Field(alias="views")] = 0
    step_count: Annotated[int, Field(alias="steps")] = 0
    resumed_at_step: int = 0
    skip_reasons: Annotated[dict[str, str], Field(alias="skipped")] = {}


class ExtractResult(StageResult, InferenceResult):
    self_training_rounds: int = 0
    semantic_dim: int = 0  # the last columns of each embedding, which are the generator's semantic features
    previous_increments: Annotated[list[str], Field(alias="earlier")] = []  # directories of the earlier images


class TeacherSummary(OpenRecord):
    model_name: Annotated[str, Field(alias="teacher")]
    class_names: Annotated[list[str], Field(alias="names")]  # one per cluster
    absent_class_names: Annotated[list[str], Field(alias="absent")]
    background_count: Annotated[int, Field(alias="background")]


class ClusterResult(StageResult):
    cluster_count: Annotated[int, Field(alias="clusters")] = 0
    known_cluster_count: Annotated[int, Field(alias="known_clusters")] = 0
    row_count: Annotated[int, Field(alias="rows")] = 0
    shard_count: Annotated[int, Field(alias="shards")] = 0
    new_cluster_count: Annotated[int, Field(alias="new_clusters")] = 0
    changed_cluster_ids: Annotated[list[int], Field(alias="changed")] = []
    ancestor_digests: Annotated[list[str], Field(alias="ancestors")] = []
    teacher: Annotated[TeacherSummary | None, Field(alias="taught")] = None
    faiss_device: Annotated[str, Field(alias="faiss")] = ""
    thread_count: Annotated[int, Field(alias="threads")] = 0

    @property
    def clustering_history(self) -> list[str]:
        """The digests of this clustering's ancestors, then its own. A cluster id means the same in all of them."""
        return [*self.ancestor_digests, self.digest]


class TrainResult(StageResult):
    head_count: Annotated[int, Field(alias="heads")] = 0
    retrained_cluster_ids: Annotated[list[int], Field(alias="retrained")] = []
    full_clusters: list[int] = []


class DetectResult(StageResult, InferenceResult):
    pass


class ReduceResult(StageResult):
    discovery_row_count: Annotated[int, Field(alias="discovery_rows")] = 0
    detection_row_count: Annotated[int, Field(alias="detection_rows")] = 0
    skipped_image_count: Annotated[int, Field(alias="skipped_images")] = 0


class StageResults(OpenRecord):
    """The result of each complete stage, in pipeline order."""

    base: BaseResult | None = None
    extract: ExtractResult | None = None
    cluster: ClusterResult | None = None
    train: TrainResult | None = None
    detect: DetectResult | None = None
    reduce: ReduceResult | None = None

    @classmethod
    def from_results(cls, results: Mapping[str, StageResult]) -> StageResults:
        """Build the record from results by stage name. Each is parsed as its stage's result type."""
        return cls.model_validate({name: result.to_json() for name, result in results.items()})

    def to_results(self) -> dict[str, StageResult]:
        """Return the results that are present, by stage name."""
        return {name: result for name, result in self if isinstance(result, StageResult)}


class InputPaths(OpenRecord):
    labeled: str | None = None
    images: str | None = None
    heldout: str | None = None


class ImageChanges(Record):
    """How a run's unlabeled images differ from its manifest, by image index."""

    missing_indices: Annotated[list[int], Field(alias="missing")] = []  # deleted or edited
    renamed_ids: Annotated[dict[int, str], Field(alias="renamed")] = {}

    def get_key_inputs(self) -> tuple[KeyValue, ...]:
        """Return what identifies the changes in a cache key. No change adds nothing."""
        return (self.missing_indices, self.renamed_ids) if self.missing_indices or self.renamed_ids else ()


class WeightsRecord(OpenRecord):
    name: str = ""
    sha256: str = ""
    embedder_sha256: str = ""  # only with `embedder.trunk`
    proposal_model_digest: str = ""  # only with the `open_vocabulary` generator


class RunRecord(OpenRecord):
    """The content of `run.json`. The defaults describe a directory in which nothing has run."""

    location: str | None = None  # the run directory's path, from which a move is detected
    inputs: InputPaths = InputPaths()
    added_images: list[str] = []
    input_problems: list[InputProblem] = []
    image_changes: ImageChanges = ImageChanges()
    heldout_key: str = ""
    review_state: Annotated[ReviewState, Field(alias="decisions")] = ReviewState()
    setting_values: Annotated[dict[str, JsonValue], Field(alias="settings")] = {}
    versions: dict[str, str] = {}
    weights: WeightsRecord = WeightsRecord()
    leaderboard_eligible: bool = False
    leaderboard_reasons: list[str] = []
    stages: StageResults = StageResults()
    is_continued: Annotated[bool, Field(alias="continued")] = False  # built on an earlier state of this run
    snapshot_path: Annotated[str | None, Field(alias="earlier")] = None  # that state, relative to the run
    is_publishing: Annotated[bool, Field(alias="publishing")] = False  # the outputs are still being replaced

    @property
    def settings(self) -> Settings:
        """The recorded settings. Those added by later releases have their defaults."""
        return resolve_settings(self.setting_values)

    def get_extractor_spec(self) -> ExtractorSpec:
        """Return the recorded generator and embedder, without reading their weights."""
        weights = self.weights
        return ExtractorSpec.from_settings(
            self.settings, weights.sha256, weights.embedder_sha256, weights.proposal_model_digest
        )

    @field_validator("setting_values")
    @classmethod
    def _migrate_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        """`self_supervised` was called `general` before that preset had a model of its own."""
        if values and values.get("preset", "general") == "general" and "model" not in values.get("proposals", {}):
            return values | {"preset": "self_supervised"}
        return values

    @field_serializer("review_state")
    def _serialize_review_state(self, review_state: ReviewState) -> dict[str, Any]:
        return review_state.to_json()  # with all keys, also the unset ones

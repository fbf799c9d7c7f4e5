"""`detector.json` and the file names of a detector directory. It does not import torch. See docs/formats.md."""

from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, ValidationError, model_validator

from objdisc.config import (
    OWL_VIT,
    BackboneSettings,
    EmbedderSettings,
    EmbedderType,
    ExtractSettings,
    ProposalSettings,
    ProposalType,
)
from objdisc.errors import InputError, format_validation_error
from objdisc.models.spec import ExtractorSpec
from objdisc.models.weights import BackboneSpec
from objdisc.storage.paths import StoragePath, is_remote
from objdisc.storage.records import Record, parse_record, read_versioned_json, write_versioned_record

DETECTOR_FORMAT = 4
METADATA_FILE_NAME = "detector.json"
GENERATOR_FILE_NAME = "base.safetensors"
PROJECTION_FILE_NAME = "projection.safetensors"
HEADS_FILE_NAME = "heads.safetensors"
BACKBONE_FILE_STEM = "trunk"
EMBEDDER_BACKBONE_FILE_STEM = "embedder"
PROPOSAL_MODEL_DIRECTORY_NAME = "proposals"
PENDING_DIRECTORY_NAME = ".pending"  # in a run directory, while its outputs are being replaced

# docs/results.md gives their precision and recall.
DEFAULT_SCORE_THRESHOLDS: dict[ProposalType, float] = {"frozen_rcnn": 0.5, "open_vocabulary": 0.4}
DETECTION_NMS_IOU_THRESHOLD = 0.45


class BackboneMetadata(Record):
    """A backbone, and where its weights are."""

    backbone_name: Annotated[str, Field(alias="trunk")]
    backbone_file: Annotated[str | None, Field(alias="trunk_file")]  # in the detector directory; None for the hub
    backbone_sha256: Annotated[str, Field(alias="trunk_sha256")]
    max_grid_size: Annotated[int, Field(alias="grid")]

    def to_backbone_spec(self, directory: StoragePath) -> BackboneSpec:
        """Return the spec of the backbone of the detector in `directory`."""
        weights = directory / self.backbone_file if self.backbone_file else None
        values = {"name": self.backbone_name, "weights": weights, "grid": self.max_grid_size}
        return BackboneSpec(BackboneSettings.model_validate(values), self.backbone_sha256)


class ProposalMetadata(Record):
    """A proposal generator. The other fields describe the pretrained model of `open_vocabulary`."""

    type: ProposalType
    model_name: Annotated[str | None, Field(alias="model")] = None
    model_directory: str | None = None  # a copy in the detector directory, which replaces the named model
    model_digest: str | None = None

    def to_settings(self, directory: StoragePath) -> ProposalSettings:
        """Return the settings of the generator of the detector in `directory`."""
        if self.model_directory:
            if is_remote(directory):
                raise InputError(f"transformers loads only local directories; copy {directory} to a disk")
            return ProposalSettings(type=self.type, model=str(directory.resolve() / self.model_directory))
        return ProposalSettings(type=self.type, model=self.model_name or OWL_VIT)


class EmbedderMetadata(Record):
    type: EmbedderType
    backbone: BackboneMetadata | None = None  # None: the generator's


class DetectorMetadata(BackboneMetadata):
    """The content of `detector.json`. It spells out every setting, so that later defaults cannot change a detector."""

    proposals: ProposalMetadata
    embedder: EmbedderMetadata
    crop_size: int
    class_aware: bool
    regions_per_image: int
    min_score: float
    nearest_centroid: bool
    known_classes: list[str]
    cluster_names: list[str | None]
    full_clusters: list[int]
    # The reported clusters, each with its minimum score. The other heads still compete for each region.
    thresholds: dict[int, Annotated[float, Field(ge=0, le=1)]]
    merged: dict[int, int] = {}  # heads that are reported as another cluster

    @model_validator(mode="after")
    def _check_cluster_ids(self) -> Self:
        for cluster_id in (*self.thresholds, *self.merged, *self.merged.values()):
            if cluster_id not in range(len(self.cluster_names)):
                raise ValueError(f"there is no cluster {cluster_id}; ids run from 0 to {len(self.cluster_names) - 1}")
        return self

    @classmethod
    def read(cls, directory: StoragePath) -> DetectorMetadata:
        """Read the metadata of any format from a detector directory."""
        path = directory / METADATA_FILE_NAME
        content = read_versioned_json(path, DETECTOR_FORMAT)
        if content["format"] < 2:
            cluster_ids = range(len(content.get("cluster_names") or ()))
            content["thresholds"] = dict.fromkeys(cluster_ids, DEFAULT_SCORE_THRESHOLDS["frozen_rcnn"])
        if content["format"] < 4:
            content["proposals"] = {"type": "frozen_rcnn"}
            content["embedder"] = {"type": EmbedderSettings().resolve_type(content.get("crop_size", 0))}
        return parse_record(cls, content, path)

    def write(self, directory: StoragePath) -> None:
        """Write `detector.json` in the current format."""
        write_versioned_record(directory / METADATA_FILE_NAME, self, DETECTOR_FORMAT)

    def to_extractor_spec(self, directory: StoragePath) -> ExtractorSpec:
        """Return the spec of the generator and the embedder of the detector in `directory`."""
        try:
            spec = ExtractorSpec(
                backbone=self.to_backbone_spec(directory),
                proposals=self.proposals.to_settings(directory),
                proposal_model_digest=self.proposals.model_digest or "",
                embedder_type=self.embedder.type,
                extract=ExtractSettings(
                    class_aware=self.class_aware,
                    crop_size=self.crop_size,
                    regions_per_image=self.regions_per_image,
                    min_score=self.min_score,
                ),
                nms_iou_threshold=DETECTION_NMS_IOU_THRESHOLD,
            )
            if self.embedder.backbone:
                return replace(spec, separate_embedder_backbone=self.embedder.backbone.to_backbone_spec(directory))
        except ValidationError as error:
            raise InputError(
                f"{directory / METADATA_FILE_NAME} is damaged: {format_validation_error(error)}"
            ) from error
        return spec

    def resolve_merged_id(self, head_index: int) -> int:
        """Return the cluster id under which a head's detections are reported."""
        return self.merged.get(head_index, head_index)

    def get_cluster_name(self, cluster_id: int) -> str:
        """Return a cluster's name, or `cluster-ID` if it has none."""
        return self.cluster_names[cluster_id] or f"cluster-{cluster_id}"


def get_full_cluster_file_name(cluster_id: int) -> str:
    """Return the file name of the fine-tuned weights of a cluster in `train.full_clusters`."""
    return f"full-{cluster_id}.safetensors"


def find_detector_directory(path: StoragePath) -> StoragePath:
    """Return the detector directory of the finished run at `path`, or `path` if it is one itself."""
    for directory in (path / "detector", path / PENDING_DIRECTORY_NAME / "detector", path):
        if (directory / METADATA_FILE_NAME).is_file():
            return directory
    raise InputError(f"{path} is neither a finished run nor a detector directory")

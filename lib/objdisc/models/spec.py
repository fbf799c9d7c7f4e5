"""The description of a region extractor, from which any process can build it. It does not import torch."""

from dataclasses import dataclass

from objdisc.config import EmbedderSettings, EmbedderType, ExtractSettings, ProposalSettings, Settings
from objdisc.errors import InputError
from objdisc.models.architectures import validate_backbone
from objdisc.models.baked_vocabulary import get_public_model_name
from objdisc.models.open_vocabulary.checkpoint import GROUNDING_DINO_TYPE, PretrainedCheckpoint
from objdisc.models.weights import BackboneSpec, Eligibility, get_backbone_eligibility
from objdisc.storage.hashing import KeyValue

DISCOVERY_NMS_IOU_THRESHOLD = 0.35


@dataclass(frozen=True, kw_only=True)
class ExtractorSpec:
    """Selects and configures a proposal generator and an embedder."""

    backbone: BackboneSpec
    proposals: ProposalSettings
    proposal_model_digest: str = ""  # only for `open_vocabulary`
    embedder_type: EmbedderType
    separate_embedder_backbone: BackboneSpec | None = None
    extract: ExtractSettings
    nms_iou_threshold: float = DISCOVERY_NMS_IOU_THRESHOLD

    @classmethod
    def from_settings(
        cls, settings: Settings, backbone_sha256: str = "", embedder_sha256: str = "", proposal_model_digest: str = ""
    ) -> ExtractorSpec:
        """Resolve the components that `settings` select. Weights whose hash is not given are fetched and hashed."""
        if not backbone_sha256:  # a stored run stays readable whatever its backbone
            validate_backbones(settings)
        embedder_backbone = None
        if settings.embedder.backbone:
            embedder_backbone = BackboneSpec.from_settings(settings.embedder.backbone, embedder_sha256)
        if settings.proposals.type == "open_vocabulary" and not proposal_model_digest:
            proposal_model_digest = _fetch_proposal_model(settings.proposals).digest
        return cls(
            backbone=BackboneSpec.from_settings(settings.backbone, backbone_sha256),
            proposals=settings.proposals,
            proposal_model_digest=proposal_model_digest,
            embedder_type=settings.embedder.resolve_type(settings.extract.crop_size),
            separate_embedder_backbone=embedder_backbone,
            extract=settings.extract,
        )

    @property
    def embedder_backbone(self) -> BackboneSpec:
        return self.separate_embedder_backbone or self.backbone

    @property
    def backbones(self) -> list[BackboneSpec]:
        """The distinct backbones, the generator's first."""
        return list(dict.fromkeys([self.backbone, self.embedder_backbone]))

    def verify_weights(self) -> None:
        """Raise `InputError` if any pretrained weights differ from those that the spec records."""
        for backbone in self.backbones:
            backbone.verify_weights()
        if self.proposals.type == "open_vocabulary":
            PretrainedCheckpoint(self.proposals.model).verify_digest(self.proposal_model_digest)

    def get_generator_key_inputs(self) -> tuple[KeyValue, ...]:
        """Return what identifies the generator in a cache key, besides its backbone. The default adds nothing."""
        return () if self.proposals.type == "frozen_rcnn" else (self.proposals.type, self.proposal_model_digest)

    def get_embedder_key_inputs(self) -> tuple[KeyValue, ...]:
        """Return what identifies the embedder in a cache key, besides `extract`. The default adds nothing."""
        default_type = EmbedderSettings().resolve_type(self.extract.crop_size)
        if (self.embedder_type, self.embedder_backbone.cache_key) == (default_type, self.backbone.cache_key):
            return ()
        return (self.embedder_type, self.embedder_backbone.cache_key)


def validate_backbones(settings: Settings) -> None:
    """Raise `InputError` if `settings` select a backbone that is not supported. Nothing is downloaded."""
    validate_backbone(settings.backbone, "trunk")
    if settings.embedder.backbone:
        validate_backbone(settings.embedder.backbone, "embedder.trunk")


def get_model_eligibility(settings: Settings) -> Eligibility:
    """Return whether the leaderboard accepts the weights of every component that `settings` select."""
    return Eligibility.from_components([_get_generator_eligibility(settings), _get_embedder_eligibility(settings)])


def _fetch_proposal_model(settings: ProposalSettings) -> PretrainedCheckpoint:
    checkpoint = PretrainedCheckpoint(settings.model)
    if checkpoint.model_type == GROUNDING_DINO_TYPE:
        raise InputError(f"proposals.model must be an OWL-ViT or an OWLv2, got {checkpoint.model_type!r}")
    return checkpoint


def _get_generator_eligibility(settings: Settings) -> Eligibility:
    match settings.proposals.type:
        case "frozen_rcnn":
            return get_backbone_eligibility(settings.backbone)
        case "open_vocabulary":
            model_name = get_public_model_name(settings.proposals.model)
            return Eligibility(False, [f"{model_name} learnt from text and from labelled boxes"])


def _get_embedder_eligibility(settings: Settings) -> Eligibility:
    match settings.embedder.resolve_type(settings.extract.crop_size):
        case "roi_pooling" | "crop" | "joint":
            return get_backbone_eligibility(settings.embedder.backbone or settings.backbone)

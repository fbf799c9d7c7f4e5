"""Where weights come from: the hub, a user's file or the package. This module does not import torch."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field
from safetensors import safe_open

from objdisc.config import DINO, DINO_RESNET, DINOV2, BackboneSettings
from objdisc.errors import InputError
from objdisc.models.hub import ModelNotFoundError, fetch_model_file
from objdisc.storage.hashing import compute_cache_key, compute_file_digest
from objdisc.storage.paths import StoragePath
from objdisc.storage.records import Record

PACKAGED_CHECKPOINT_DIRECTORY = Path(__file__).with_name("pretrained")
_HEADER_KEY = "objdisc"
_SELF_SUPERVISED_ON_IMAGENET = {
    DINO,
    DINO_RESNET,
    "vit_small_patch8_224.dino",
    "vit_base_patch16_224.dino",
    "vit_base_patch8_224.dino",
}


@dataclass(frozen=True)
class Eligibility:
    """Whether the leaderboard accepts a result, given the data that its weights were trained on."""

    is_eligible: bool
    reasons: Sequence[str]

    @classmethod
    def from_components(cls, components: Iterable[Eligibility]) -> Eligibility:
        """Return the conjunction of `components`, with the reasons of those that decide it."""
        components = list(components)
        is_eligible = all(component.is_eligible for component in components)
        deciding_components = (component for component in components if component.is_eligible == is_eligible)
        reasons = (reason for component in deciding_components for reason in component.reasons)
        return cls(is_eligible, list(dict.fromkeys(reasons)))


@dataclass(frozen=True)
class BackboneSpec:
    """A backbone's settings, with the SHA-256 of its weights."""

    settings: BackboneSettings
    sha256: str

    @classmethod
    def from_settings(cls, settings: BackboneSettings, sha256: str = "") -> BackboneSpec:
        """Return the spec. Unless `sha256` is given, the weights are hashed, and downloaded first if necessary."""
        return cls(settings, sha256 or compute_file_digest(resolve_weights_path(settings)))

    @property
    def cache_key(self) -> str:
        """Identifies the features that this backbone computes."""
        return compute_cache_key(self.settings.name, self.settings.max_grid_size, self.sha256)

    def verify_weights(self) -> StoragePath:
        """Return the path of the weights, or raise `InputError` if their SHA-256 is not `sha256`."""
        weights_path = resolve_weights_path(self.settings)
        actual_sha256 = compute_file_digest(weights_path)
        if actual_sha256 != self.sha256:
            raise InputError(
                f"checksum mismatch for {weights_path} (trunk.name={self.settings.name!r}): "
                f"the detector was trained on SHA-256 {self.sha256}, got {actual_sha256}"
            )
        return weights_path


class CheckpointHeader(Record):
    """The safetensors metadata that makes a proposal generator's checkpoint self-describing."""

    backbone_sha256: Annotated[str, Field(alias="trunk_sha256")]
    class_names: Annotated[list[str], Field(alias="classes")]

    @classmethod
    def read(cls, path: Path) -> CheckpointHeader:
        """Read the header of a local checkpoint."""
        with safe_open(path, "numpy") as file:
            return cls.model_validate_json(file.metadata()[_HEADER_KEY])

    def to_safetensors_metadata(self) -> dict[str, str]:
        """Return the header as `safetensors.torch.save` takes it."""
        return {_HEADER_KEY: json.dumps(self.to_json())}


def resolve_weights_path(backbone: BackboneSettings) -> StoragePath:
    """Return the user's weights file, or else timm's file from the Hugging Face hub."""
    if backbone.weights:
        if not backbone.weights.is_file():
            raise InputError(f"trunk.weights: {backbone.weights} is not a file")
        return backbone.weights
    if backbone.name == DINO_RESNET:
        raise InputError(f"{DINO_RESNET} needs trunk.weights, the path of dino_resnet50_pretrain.pth")
    repo_id = f"timm/{backbone.name}"
    try:
        return fetch_model_file(repo_id, "model.safetensors")
    except ModelNotFoundError as error:
        raise InputError(
            f"cannot get the weights of {repo_id}; check trunk.name or set trunk.weights: {error}"
        ) from error


def find_packaged_checkpoint(backbone: BackboneSpec) -> Path:
    """Return the packaged proposal generator that was trained on this backbone's weights, or raise `InputError`."""
    for path in sorted(PACKAGED_CHECKPOINT_DIRECTORY.glob("*.safetensors")):
        if CheckpointHeader.read(path).backbone_sha256 == backbone.sha256:
            return path
    source = backbone.settings.weights or backbone.settings.name
    raise InputError(f"no packaged base detector was trained on the weights of {source}; give --labeled")


def get_backbone_eligibility(backbone: BackboneSettings) -> Eligibility:
    """Return whether the leaderboard accepts a backbone's weights."""
    if backbone.name in _SELF_SUPERVISED_ON_IMAGENET:
        reasons = [f"{backbone.name} is self-supervised on ImageNet 2012 alone"]
        if backbone.weights:
            reasons.append(f"{backbone.weights.name} is assumed to contain those weights; see its sha256")
        return Eligibility(True, reasons)
    if "dinov2" in backbone.name:
        return Eligibility(False, [f"{backbone.name} was pretrained on LVD-142M, not on ImageNet 2012 alone"])
    return Eligibility(False, [f"{backbone.name} is not known to be self-supervised on ImageNet 2012 alone"])


def get_backbone_license(backbone: BackboneSettings) -> str:
    """Return the terms of a backbone's weights, for `LICENCES.md`."""
    if backbone.weights:
        return "Those of the file that `trunk.weights` named"
    if backbone.name in (*_SELF_SUPERVISED_ON_IMAGENET, DINOV2):
        return "Apache-2.0 (https://www.apache.org/licenses/LICENSE-2.0), by Meta AI"
    return f"See https://huggingface.co/timm/{backbone.name}"

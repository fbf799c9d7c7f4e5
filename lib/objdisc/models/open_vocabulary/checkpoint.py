"""Locating, identifying and loading the files of a text-image model."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError

from objdisc.config import resolve_model_name
from objdisc.errors import InputError, format_cause
from objdisc.models.hub import ModelNotFoundError, fetch_model_directory
from objdisc.storage.hashing import compute_cache_key, compute_file_digest

CONFIG_FILE_NAME = "config.json"
OWLV2_TYPE = "owlv2"
GROUNDING_DINO_TYPE = "grounding-dino"
SUPPORTED_MODEL_TYPES = ("owlvit", OWLV2_TYPE, GROUNDING_DINO_TYPE)


@dataclass(frozen=True)
class PretrainedCheckpoint:
    """A model in the format of transformers."""

    name: str  # on the Hugging Face hub, or the absolute path of a directory

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Parse a hub name or the path of a directory. An existing directory takes precedence."""
        return cls(resolve_model_name(name))

    @cached_property
    def model_type(self) -> str:
        """One of `SUPPORTED_MODEL_TYPES`."""
        directory = self.fetch_directory()
        config_path = directory / CONFIG_FILE_NAME
        if not config_path.is_file() or not any(directory.glob("*.safetensors")):
            raise InputError(f"the model {self.name} needs a {CONFIG_FILE_NAME} and weights in safetensors format")
        try:
            model_type = json.loads(config_path.read_bytes()).get("model_type")
        except ValueError as error:
            raise InputError(f"{config_path} is not valid JSON; download it again: {format_cause(error)}") from error
        if model_type not in SUPPORTED_MODEL_TYPES:
            raise InputError(
                f"the model_type of {self.name} must be one of {', '.join(SUPPORTED_MODEL_TYPES)}, got {model_type!r}"
            )
        return str(model_type)

    @cached_property
    def digest(self) -> str:
        """A short hash of the weights."""
        weights_paths = sorted(self.fetch_directory().glob("model*.safetensors"))
        return compute_cache_key(*map(compute_file_digest, weights_paths))

    def verify_digest(self, expected_digest: str) -> None:
        """Raise `InputError` if the weights are not those that a vocabulary was encoded with."""
        if self.digest != expected_digest:
            raise InputError(
                f"the vocabulary was encoded with other weights than those of {self.name}: "
                f"expected digest {expected_digest}, got {self.digest}"
            )

    def fetch_directory(self) -> Path:
        """Return the local directory of the model's files, which are downloaded if they are not cached."""
        path = Path(self.name)
        if path.is_absolute() and path.is_dir():
            return path
        try:
            return fetch_model_directory(self.name)
        except ModelNotFoundError as error:
            raise InputError(f"the model {self.name} is neither a directory nor on the hub: {error}") from error

    def load(self, pretrained_class: Any) -> Any:
        """Load the model, tokenizer, processor or configuration that `pretrained_class` of transformers reads."""
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        directory = self.fetch_directory()
        try:
            return pretrained_class.from_pretrained(directory, local_files_only=True, trust_remote_code=False)
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(f"cannot load the model {self.name}: {format_cause(error)}") from error

"""What commands need to know of open-vocabulary models without importing torch or transformers."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import ConfigDict, Field

from objdisc.storage.paths import StoragePath
from objdisc.storage.records import Record, read_versioned_record, write_versioned_record

METADATA_FILE_NAME = "vocabulary.json"
TENSOR_FILE_NAME = "vocabulary.safetensors"
VOCABULARY_FORMAT = 1


class VocabularyMetadata(Record):
    """The content of `vocabulary.json`."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    model_name: Annotated[str, Field(alias="model")]
    model_digest: Annotated[str, Field(alias="digest")]
    leaderboard_eligible: bool = False
    class_names: Annotated[list[str], Field(alias="names")]

    @classmethod
    def read(cls, directory: StoragePath) -> Self:
        """Read the metadata of the vocabulary in `directory`."""
        return read_versioned_record(directory / METADATA_FILE_NAME, cls, VOCABULARY_FORMAT)

    def write(self, directory: StoragePath) -> None:
        """Write the metadata to `directory`."""
        write_versioned_record(directory / METADATA_FILE_NAME, self, VOCABULARY_FORMAT)


def is_baked_vocabulary(directory: StoragePath) -> bool:
    """Return whether `directory` has the metadata of an encoded vocabulary."""
    return (directory / METADATA_FILE_NAME).is_file()


def get_public_model_name(model_name: str) -> str:
    """Return a hub name unchanged, and a directory's name without the rest of its absolute path."""
    path = Path(model_name)
    return path.name if path.is_absolute() else model_name

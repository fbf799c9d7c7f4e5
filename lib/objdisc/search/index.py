"""Stored box embeddings, with which a new query needs no image model. docs/vocabulary.md describes the directory."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from objdisc.data.catalog import ImageCatalog
from objdisc.data.images import ImageRecord
from objdisc.data.manifest import read_manifest, write_manifest
from objdisc.errors import InputError
from objdisc.execution.base import InferenceResult
from objdisc.models.open_vocabulary.owl import OwlModel
from objdisc.models.open_vocabulary.queries import BoxEmbeddings
from objdisc.search.batch import EmbeddingPredictor, JobRunner, read_image_tables
from objdisc.storage.artifacts import ArtifactDirectory
from objdisc.storage.files import list_files
from objdisc.storage.hashing import compute_cache_key
from objdisc.storage.locking import LOCK_NAME, lock_directory
from objdisc.storage.paths import StoragePath
from objdisc.storage.records import OpenRecord, read_versioned_record, write_versioned_record

INDEX_FORMAT = 1


class IndexMetadata(OpenRecord):
    """The content of `index.json`."""

    model_name: Annotated[str, Field(alias="model")]
    model_digest: Annotated[str, Field(alias="digest")]
    batch_names: Annotated[list[str], Field(alias="batches")]
    leaderboard_eligible: bool = False


@dataclass(frozen=True)
class IndexBatch:
    """The images that were added to an index at once."""

    directory: ArtifactDirectory
    images: list[ImageRecord]


@dataclass(frozen=True)
class IndexLookup:
    """The entries of an index for a list of requested images.

    Attributes:
        matches: each batch that has a requested image, with the requested indices of each of the batch's images.
        skip_reasons: for the requested images that failed to decode, by their requested id.
    """

    matches: list[tuple[IndexBatch, list[list[int]]]]
    skip_reasons: dict[str, str]

    def read_embeddings(self) -> Iterator[tuple[int, BoxEmbeddings]]:
        """Yield the index and the box embeddings of each requested image that was decoded, in storage order."""
        for batch, requested_indices in self.matches:
            for stored_index, packed_table in read_image_tables(batch.directory, BoxEmbeddings):
                for requested_index in requested_indices[stored_index]:
                    yield requested_index, _unpack_embeddings(packed_table)


@dataclass(frozen=True)
class EmbeddingIndex:
    """The box embeddings of one model. An image is identified by its content."""

    path: StoragePath
    model: OwlModel

    def add_images(self, images: Sequence[ImageRecord], runner: JobRunner) -> IndexLookup:
        """Embed the images that the index lacks, as a new batch, and return the entries of all `images`.

        Raises:
            InputError: if the directory is locked, has other files, or is the index of another model.
        """
        self._read_metadata()  # before the lock creates a file in a directory that is not an index
        with lock_directory(self.path):
            metadata = self._read_metadata()
            self._write_metadata(metadata)
            stored_images = [image for batch in self._list_batches() for image in batch.images]
            catalog = ImageCatalog.read(self.path)
            catalog.add_origins("unlabeled", stored_images)
            images = catalog.identify_images("unlabeled", images)
            catalog.write(self.path)
            stored_identities = {image.identity for image in stored_images}
            missing_images = [image for image in images if image.identity not in stored_identities]
            if missing_images:
                batch_name = f"images-{compute_cache_key(missing_images)}"
                directory = ArtifactDirectory(self.path / batch_name)
                write_manifest(directory.path, missing_images)
                build_predictor = functools.partial(EmbeddingPredictor, self.model.checkpoint, _pack_embeddings)
                runner.run(missing_images, build_predictor, directory, len(images) - len(missing_images))
                batch_names = [*dict.fromkeys([*metadata.batch_names, batch_name])]  # a damaged batch keeps its name
                self._write_metadata(metadata.model_copy(update={"batch_names": batch_names}))
        return self._look_up_images(images)

    def _look_up_images(self, images: Sequence[ImageRecord]) -> IndexLookup:
        """Find each of `images` in the first batch that has it."""
        pending_indices = defaultdict(list)
        for index, image in enumerate(images):
            pending_indices[image.identity].append(index)
        matches = []
        skip_reasons: dict[str, str] = {}
        for batch in self._list_batches():
            requested_indices = [pending_indices.pop(image.identity, []) for image in batch.images]
            if not any(requested_indices):
                continue
            matches.append((batch, requested_indices))
            stored_reasons = batch.directory.read_metadata(InferenceResult).skip_reasons
            for stored_image, indices in zip(batch.images, requested_indices, strict=True):
                if stored_image.id in stored_reasons:
                    skip_reasons |= {images[index].id: stored_reasons[stored_image.id] for index in indices}
        return IndexLookup(matches, skip_reasons)

    @property
    def _metadata_path(self) -> StoragePath:
        return self.path / "index.json"

    def _read_metadata(self) -> IndexMetadata:
        """Read and validate `index.json`. A new or empty directory is an index without batches."""
        if not self._metadata_path.is_file():
            if self.path.is_file() or any(not name.startswith(LOCK_NAME) for name in list_files(self.path)):
                raise InputError(f"{self.path} is in use and is not an index; specify a new or empty directory")
            return IndexMetadata(
                model_name=self.model.checkpoint.name,
                model_digest=self.model.digest,
                batch_names=[],
                leaderboard_eligible=False,
            )
        metadata = read_versioned_record(self._metadata_path, IndexMetadata, INDEX_FORMAT)
        if metadata.model_digest != self.model.digest:
            raise InputError(
                f"the index {self.path} was made with other weights: it has digest {metadata.model_digest} "
                f"({metadata.model_name}), and the model has {self.model.digest}"
            )
        return metadata

    def _write_metadata(self, metadata: IndexMetadata) -> None:
        write_versioned_record(self._metadata_path, metadata, INDEX_FORMAT)

    def _list_batches(self) -> list[IndexBatch]:
        """Return the undamaged batches. The images of a damaged one count as missing."""
        directories = (ArtifactDirectory(self.path / name) for name in self._read_metadata().batch_names)
        return [
            IndexBatch(directory, read_manifest(directory.path)) for directory in directories if directory.is_complete()
        ]


def _pack_embeddings(_: ImageRecord, table: BoxEmbeddings) -> BoxEmbeddings:
    """Store four float16 values as one int64, which Parquet reads several times faster."""
    return replace(table, embeddings=table.embeddings.view(np.int64))


def _unpack_embeddings(table: BoxEmbeddings) -> BoxEmbeddings:
    return replace(table, embeddings=table.embeddings.view(np.float16))

"""OWL's box and query embeddings. Comparing them needs neither of its encoders."""

from dataclasses import dataclass, replace
from typing import Self

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from objdisc.errors import InputError
from objdisc.models.baked_vocabulary import METADATA_FILE_NAME, TENSOR_FILE_NAME, VocabularyMetadata
from objdisc.models.open_vocabulary.base import select_detections
from objdisc.storage.files import write_bytes
from objdisc.storage.hashing import compute_cache_key
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import Array
from objdisc.structures.detections import DetectionBatch
from objdisc.structures.table import ImageBoxes, column


@dataclass(frozen=True, kw_only=True)
class BoxEmbeddings(ImageBoxes):
    """OWL's boxes. The logit of a query is `(embeddings @ query + logit_shifts) * logit_scales`."""

    embeddings: Array = column("embeddings")  # [N, D] float16 unit vectors
    logit_shifts: Array = column("shifts")  # [N]
    logit_scales: Array = column("scales")  # [N]


@dataclass(frozen=True, kw_only=True)
class QueryEmbeddings:
    """A vocabulary as a linear classifier. It applies only to box embeddings from the model that encoded it."""

    class_names: list[str]
    embeddings: Tensor  # [Q, D]: one per synonym, and one per class that has examples
    class_ids: Tensor  # [Q] indices into `class_names`
    model_name: str
    model_digest: str

    @classmethod
    def load(cls, directory: StoragePath) -> Self:
        """Read the files that `save` wrote, or raise `InputError`."""
        metadata_path = directory / METADATA_FILE_NAME
        if not metadata_path.is_file():
            raise InputError(f"{directory} is neither a file of class names nor a directory that `objdisc bake` wrote")
        metadata = VocabularyMetadata.read(directory)
        try:
            tensors = safetensors.torch.load((directory / TENSOR_FILE_NAME).read_bytes())
            embeddings = tensors["rows"]
            class_ids = tensors["classes"]
        except (KeyError, SafetensorError) as error:
            raise InputError(f"{directory / TENSOR_FILE_NAME} is damaged: {error}") from error
        class_count = int(class_ids.max()) + 1
        if len(metadata.class_names) != class_count:
            raise InputError(
                f"{metadata_path} must have {class_count} names to match {TENSOR_FILE_NAME}, "
                f"got {len(metadata.class_names)}"
            )
        return cls(
            class_names=metadata.class_names,
            embeddings=embeddings,
            class_ids=class_ids,
            model_name=metadata.model_name,
            model_digest=metadata.model_digest,
        )

    def save(self, directory: StoragePath) -> None:
        """Write the tensors, and then the metadata."""
        write_bytes(directory / TENSOR_FILE_NAME, safetensors.torch.save(self.to_tensors()))
        metadata = VocabularyMetadata(
            model_name=self.model_name, model_digest=self.model_digest, class_names=self.class_names
        )
        metadata.write(directory)

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors by stored key."""
        return {"rows": self.embeddings, "classes": self.class_ids}

    def compute_key(self) -> str:
        """Return a cache key that covers everything but the class names."""
        return compute_cache_key(self.embeddings.numpy().tobytes(), self.class_ids.tolist())

    def merge(self, other: QueryEmbeddings) -> Self:
        """Append the queries of `other`. Classes whose names differ only in case become one class."""
        existing_names = {name.casefold() for name in self.class_names}
        class_names = self.class_names + [name for name in other.class_names if name.casefold() not in existing_names]
        class_id_by_name = {name.casefold(): class_id for class_id, name in enumerate(class_names)}
        new_class_ids = torch.tensor([class_id_by_name[name.casefold()] for name in other.class_names])
        return replace(
            self,
            class_names=class_names,
            embeddings=torch.cat([self.embeddings, other.embeddings]),
            class_ids=torch.cat([self.class_ids, new_class_ids[other.class_ids]]),
        )

    def detect(self, box_embeddings: BoxEmbeddings) -> DetectionBatch:
        """Classify the boxes of one image by their most similar query, and apply `select_detections`."""
        similarities, query_indices = self._compute_similarities(box_embeddings).max(dim=1)
        scores = _convert_to_scores(similarities[:, None], box_embeddings)[:, 0]
        return select_detections(torch.from_numpy(box_embeddings.boxes), scores, self.class_ids[query_indices])

    def compute_class_scores(self, box_embeddings: BoxEmbeddings) -> Tensor:
        """Return [N, classes] scores. A class's score is the maximum over its queries."""
        query_scores = _convert_to_scores(self._compute_similarities(box_embeddings), box_embeddings)  # [N, Q]
        class_scores = query_scores.new_zeros(len(query_scores), len(self.class_names))
        return class_scores.scatter_reduce(1, self.class_ids.expand_as(query_scores), query_scores, "amax")

    def _compute_similarities(self, box_embeddings: BoxEmbeddings) -> Tensor:
        return torch.from_numpy(box_embeddings.embeddings).float() @ self.embeddings.T


def compute_logits(similarities: Tensor, logit_shifts: Tensor, logit_scales: Tensor) -> Tensor:
    """Convert the [N, Q] cosine similarities of boxes to queries into logits."""
    return (similarities + logit_shifts[:, None]) * logit_scales[:, None]


def _convert_to_scores(similarities: Tensor, box_embeddings: BoxEmbeddings) -> Tensor:
    shifts = torch.from_numpy(box_embeddings.logit_shifts)
    scales = torch.from_numpy(box_embeddings.logit_scales)
    return compute_logits(similarities, shifts, scales).sigmoid()

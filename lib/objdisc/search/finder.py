"""The Python interface for open-vocabulary detection. It never starts Ray."""

import os
from typing import Any, Self

import torch

from objdisc.backends.devices import select_device
from objdisc.config import OWL_VIT
from objdisc.data.images import DecodedImage, ImageInput, load_image
from objdisc.data.sources import list_images
from objdisc.errors import InputError
from objdisc.inference.detections import Detections
from objdisc.models.baked_vocabulary import get_public_model_name
from objdisc.models.open_vocabulary.base import OpenVocabularyModel, Queries
from objdisc.models.open_vocabulary.build import build_open_vocabulary_model
from objdisc.models.open_vocabulary.checkpoint import CONFIG_FILE_NAME, PretrainedCheckpoint
from objdisc.models.open_vocabulary.owl import OwlModel
from objdisc.models.open_vocabulary.prompts import Prompt
from objdisc.models.open_vocabulary.queries import BoxEmbeddings, QueryEmbeddings
from objdisc.search.batch import JobRunner
from objdisc.search.index import EmbeddingIndex
from objdisc.storage.files import write_bytes
from objdisc.storage.output_directories import create_output_directory
from objdisc.storage.paths import is_remote, parse_path
from objdisc.structures.arrays import Array
from objdisc.structures.detections import DetectionBatch

type PathLike = str | os.PathLike[str]

_LICENSE_TEXT = """\
# The weights in this directory

They are the image encoder of `{model_name}`, and query embeddings from its text encoder or from example images.
Its terms apply: Google's OWL-ViT and OWLv2 are Apache-2.0 (https://www.apache.org/licenses/LICENSE-2.0).
"""


class Finder:
    """An open-vocabulary detector: a text-image model with an encoded vocabulary."""

    def __init__(self, *prompts: Prompt, model: str = OWL_VIT, device: str | torch.device | None = None) -> None:
        """Encode `prompts`.

        Args:
            prompts: texts, with `|` between the synonyms of a class, and `Example`s.
            model: the hub name or the directory of OWL-ViT, OWLv2 or Grounding DINO.
            device: cpu, cuda or cuda:N. The default is the GPU if there is one.
        """
        self.device = select_device(device)
        self.model = build_open_vocabulary_model(PretrainedCheckpoint.from_name(model), self.device)
        self._queries: Queries | None = self.model.encode_prompts(prompts) if prompts else None

    @classmethod
    def load(cls, path: PathLike, device: str | torch.device | None = None) -> Self:
        """Load a directory that `save` or `objdisc bake` wrote."""
        selected_device = select_device(device)
        directory = parse_path(path).resolve()
        queries = QueryEmbeddings.load(directory)
        original_checkpoint = PretrainedCheckpoint.from_name(queries.model_name)
        has_image_encoder = (directory / CONFIG_FILE_NAME).is_file()
        if has_image_encoder and is_remote(directory):
            raise InputError(f"transformers loads only local directories; copy {directory} to a disk")
        checkpoint = PretrainedCheckpoint(str(directory)) if has_image_encoder else original_checkpoint
        model = OwlModel(checkpoint, selected_device, original_checkpoint, queries.model_digest)
        if not has_image_encoder:
            model.verify_original_checkpoint()
        return cls._from_parts(model, selected_device, queries)

    @property
    def names(self) -> list[str]:
        """The class names, by class id."""
        return self.queries.class_names

    @property
    def queries(self) -> Queries:
        """The encoded vocabulary. Raises `InputError` if it is empty."""
        if self._queries is None:
            raise InputError("the vocabulary is empty; give at least one prompt")
        return self._queries

    @property
    def owl_model(self) -> OwlModel:
        """`model`, for operations on box embeddings. Raises `InputError` if it has none."""
        if not isinstance(self.model, OwlModel):
            raise self._make_unsupported_model_error()
        return self.model

    @property
    def query_embeddings(self) -> QueryEmbeddings:
        """`queries`, for operations on box embeddings. Raises `InputError` if the model has none."""
        if not isinstance(self.queries, QueryEmbeddings):
            raise self._make_unsupported_model_error()
        return self.queries

    def __call__(self, image: ImageInput, threshold: float | None = None) -> Detections:
        """Detect objects in a path, a Pillow image or a uint8 RGB array. The default `threshold` is the model's."""
        decoded = load_image(image)
        (detections,) = self.model.detect([decoded.image], self.queries)
        return self.filter_detections(detections, threshold, decoded)

    def adding(self, *prompts: Prompt, everyday: bool = False) -> Self:
        """Return a finder with additional classes, which shares this one's model.

        Args:
            everyday: whether to add the default vocabulary after `prompts`.
        """
        queries = self.model.encode_prompts(prompts, self._queries, everyday) if prompts or everyday else self._queries
        return self._from_parts(self.model, self.device, queries)

    def asking(self, *prompts: Prompt) -> Self:
        """Return a finder with only these classes, which shares this one's model."""
        return self._from_parts(self.model, self.device, None).adding(*prompts)

    def embed(self, images: PathLike, index: PathLike) -> dict[str, BoxEmbeddings]:
        """Return the box embeddings of a directory's images, by image id, for `search`.

        They are stored in the directory `index`, so that a later call embeds only new or changed images.
        """
        records = list_images(parse_path(images))
        embedding_index = EmbeddingIndex(parse_path(index).resolve(), self.owl_model)
        tables = dict(embedding_index.add_images(records, JobRunner(device=self.device)).read_embeddings())
        return {records[image_index].id: tables[image_index] for image_index in sorted(tables)}

    def search(self, embedded: dict[str, BoxEmbeddings], threshold: float | None = None) -> dict[str, Detections]:
        """Return the detections of each image in the result of `embed`, without running the image encoder."""
        return {
            image_id: self.filter_detections(self.query_embeddings.detect(box_embeddings), threshold)
            for image_id, box_embeddings in embedded.items()
        }

    def save(self, path: PathLike, with_model: bool = True) -> None:
        """Write the encoded vocabulary and, if `with_model`, the image encoder to a new or empty directory.

        The directory appears complete or not at all.
        """
        queries = self.query_embeddings
        with create_output_directory(parse_path(path)) as directory:
            if with_model:
                self.owl_model.image_encoder.save(directory)
                license_text = _LICENSE_TEXT.format(model_name=get_public_model_name(queries.model_name))
                write_bytes(directory / "LICENCES.md", license_text.encode())
            queries.save(directory)

    def filter_detections(
        self, detections: DetectionBatch, threshold: float | None, image: DecodedImage | None = None
    ) -> Detections:
        """Return the confident detections of one image, with class names."""
        confident = detections[self.compute_threshold_mask(detections, threshold)]
        return Detections.from_batch(confident, self.names.__getitem__, image)

    def compute_threshold_mask(self, detections: DetectionBatch, threshold: float | None) -> Array:
        """Return the [N] mask of the detections that reach `threshold`, or else the model's default."""
        return detections.scores >= (self.model.default_threshold if threshold is None else threshold)

    @classmethod
    def _from_parts(cls, model: OpenVocabularyModel[Any], device: torch.device, queries: Queries | None) -> Self:
        finder = cls.__new__(cls)
        finder.model = model
        finder.device = device
        finder._queries = queries
        return finder

    def _make_unsupported_model_error(self) -> InputError:
        return InputError(f"{self.model.name} encodes text and image jointly; this operation needs OWL-ViT or OWLv2")

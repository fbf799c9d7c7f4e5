"""OWL-ViT and OWLv2. They encode prompts and images separately, so a vocabulary is encoded only once."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import pooch
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from objdisc.backends.eager import build_backend
from objdisc.data.images import load_image
from objdisc.errors import InputError
from objdisc.models.baked_vocabulary import is_baked_vocabulary
from objdisc.models.open_vocabulary.checkpoint import PretrainedCheckpoint
from objdisc.models.open_vocabulary.owl_encoders import OwlImageEncoder, OwlTextEncoder
from objdisc.models.open_vocabulary.prompts import ClassPrompts, Example, Prompt, load_default_vocabulary, parse_prompts
from objdisc.models.open_vocabulary.queries import QueryEmbeddings
from objdisc.storage.hashing import compute_cache_key
from objdisc.structures.boxes import compute_areas, compute_iou
from objdisc.structures.detections import DetectionBatch

CACHE_DIRECTORY = pooch.os_cache("objdisc")
PROMPT_TEMPLATES = ("a photo of a {}", "{}")
SPECIAL_TOKEN_COUNT = 2

# The query of a class's examples is a weighted sum of their mean embedding and the text embeddings nearest to it.
EXAMPLE_TEXT_WEIGHT = 0.55
EXAMPLE_IMAGE_WEIGHT = 0.3
EXAMPLE_SOFTMAX_SCALE = 30
# A predicted box matches an example's box if their IoU reaches this value, or this fraction of the highest IoU.
MIN_EXAMPLE_IOU = 0.5
MIN_EXAMPLE_IOU_RATIO = 0.8


class OwlModel:
    """An `OpenVocabularyModel` that takes texts and examples. Each encoder is loaded on first use."""

    default_threshold = 0.15

    def __init__(
        self,
        checkpoint: PretrainedCheckpoint,
        device: torch.device,
        original_checkpoint: PretrainedCheckpoint | None = None,
        original_digest: str = "",
    ) -> None:
        """Create the model of `checkpoint` on `device`, without loading any weights.

        Args:
            original_checkpoint: the source of the text encoder, if `checkpoint` is baked and therefore has none.
            original_digest: the digest that the original checkpoint had when a stored vocabulary was encoded.
        """
        self.checkpoint = checkpoint
        self._device = device
        self._original_checkpoint = original_checkpoint or checkpoint
        self._original_digest = original_digest

    @property
    def name(self) -> str:
        return self._original_checkpoint.name

    @property
    def digest(self) -> str:
        return self._original_digest or self.checkpoint.digest

    @cached_property
    def image_encoder(self) -> OwlImageEncoder:
        return OwlImageEncoder(self.checkpoint, build_backend(self._device))

    def verify_original_checkpoint(self) -> None:
        """Raise `InputError` if the original checkpoint's weights have changed since the vocabulary was encoded."""
        self._original_checkpoint.verify_digest(self.digest)

    def encode_prompts(
        self,
        prompts: Sequence[Prompt],
        previous: QueryEmbeddings | None = None,
        include_default_vocabulary: bool = False,
    ) -> QueryEmbeddings:
        """Encode only `prompts`, and merge them between `previous` and the default vocabulary."""
        parts = [previous] if previous else []
        if prompts:
            parts.append(self._encode_classes(parse_prompts(prompts)))
        if include_default_vocabulary:
            parts.append(self._default_queries)
        return functools.reduce(QueryEmbeddings.merge, parts)

    def detect(self, images: Sequence[Image.Image], queries: QueryEmbeddings) -> list[DetectionBatch]:
        """Return the detections of each image. This does not load the text encoder."""
        return [queries.detect(box_embeddings) for box_embeddings in self.image_encoder.encode_images(images)]

    @cached_property
    def _text_encoder(self) -> OwlTextEncoder:
        self.verify_original_checkpoint()
        return OwlTextEncoder(self._original_checkpoint, self._device)

    @cached_property
    def _default_queries(self) -> QueryEmbeddings:
        """The default vocabulary, which is cached on disk."""
        texts = load_default_vocabulary()
        directory = CACHE_DIRECTORY / f"everyday-{compute_cache_key(self.name, self.digest, PROMPT_TEMPLATES, texts)}"
        if is_baked_vocabulary(directory):
            return QueryEmbeddings.load(directory)
        queries = self._encode_classes(parse_prompts(texts))
        with suppress(OSError):  # a container's home directory is often read-only
            queries.save(directory)
        return queries

    def _encode_classes(self, classes: Sequence[ClassPrompts]) -> QueryEmbeddings:
        texts = [text for prompts in classes for text in prompts.texts]
        class_ids = [class_id for class_id, prompts in enumerate(classes) for _ in prompts.texts]
        embeddings = list(self._encode_texts(texts)) if texts else []
        for class_id, prompts in enumerate(classes):
            if prompts.examples:
                embeddings.append(self._encode_examples(prompts.examples))
                class_ids.append(class_id)
        return QueryEmbeddings(
            class_names=[prompts.name for prompts in classes],
            embeddings=torch.stack(embeddings),
            class_ids=torch.tensor(class_ids),
            model_name=self.name,
            model_digest=self.digest,
        )

    def _encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Return each text's normalized mean embedding over the templates that fit the model's token limit."""
        encoder = self._text_encoder
        for text, text_ids in zip(texts, encoder.tokenize_texts(texts), strict=True):
            if len(text_ids) > encoder.max_token_count:
                raise InputError(
                    f"the prompt {text[:60]!r} has {len(text_ids) - SPECIAL_TOKEN_COUNT} tokens, and OWL takes at most "
                    f"{encoder.max_token_count - SPECIAL_TOKEN_COUNT}; shorten it, or use Grounding DINO"
                )
        token_ids = encoder.tokenize_texts([template.format(text) for text in texts for template in PROMPT_TEMPLATES])
        valid_indices = [index for index, text_ids in enumerate(token_ids) if len(text_ids) <= encoder.max_token_count]
        embeddings = encoder.encode_tokens([token_ids[index] for index in valid_indices])
        text_indices = torch.tensor(valid_indices) // len(PROMPT_TEMPLATES)
        sums = embeddings.new_zeros(len(texts), embeddings.shape[1]).index_add_(0, text_indices, embeddings)
        return F.normalize(sums)

    def _encode_examples(self, examples: Sequence[Example]) -> Tensor:
        """Return one query for the examples of a class.

        OWL was trained to compare boxes with texts. Box embeddings are more similar to each other than to any text, so
        a box embedding as a query would score high on every box. Mixing in the nearest texts of the default vocabulary
        prevents that, and puts the scores on the scale of a text query's, in every image.
        """
        box_embeddings = torch.stack([self._embed_example(example) for example in examples])
        image_embedding = F.normalize(box_embeddings.mean(dim=0), dim=0)
        text_embeddings = self._default_queries.embeddings
        text_weights = (EXAMPLE_SOFTMAX_SCALE * text_embeddings @ image_embedding).softmax(dim=0)
        text_embedding = F.normalize(text_weights @ text_embeddings, dim=0)
        return EXAMPLE_TEXT_WEIGHT * text_embedding + EXAMPLE_IMAGE_WEIGHT * image_embedding

    def _embed_example(self, example: Example) -> Tensor:
        """Return the embedding of one box.

        Several predicted boxes overlap an object, but only the one with the highest class score describes it.
        """
        try:
            image = load_image(example.image).image
        except OSError as error:
            raise InputError(f"cannot read the example {example.image}: {error.strerror or error}") from error
        (box_embeddings,) = self.image_encoder.encode_images([image])
        scores = self._default_queries.compute_class_scores(box_embeddings).amax(dim=1).numpy()
        if example.box:
            clipped_box = np.array([example.box]).clip(0, image.size * 2)
            if not compute_areas(clipped_box):
                raise InputError(
                    f"the box {list(example.box)} has no area within {example.image}, "
                    f"which is {image.width}x{image.height}"
                )
            ious = compute_iou(clipped_box, box_embeddings.boxes)[0]
            scores = np.where(ious >= min(MIN_EXAMPLE_IOU, MIN_EXAMPLE_IOU_RATIO * ious.max()), scores, -1)
        else:
            scores = scores * compute_areas(box_embeddings.boxes) ** 0.5
        return torch.from_numpy(box_embeddings.embeddings[scores.argmax()]).float()

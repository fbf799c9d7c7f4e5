"""Grounding DINO. It encodes the text jointly with each image, so its queries are tokens, not embeddings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers
from PIL import Image
from torchvision.ops import box_convert

from objdisc.errors import InputError
from objdisc.models.open_vocabulary.base import select_detections
from objdisc.models.open_vocabulary.checkpoint import PretrainedCheckpoint
from objdisc.models.open_vocabulary.prompts import ClassPrompts, Prompt, load_default_vocabulary, parse_prompts
from objdisc.storage.hashing import KeyRecord, compute_cache_key
from objdisc.structures.detections import DetectionBatch

SPECIAL_TOKEN_COUNT = 3  # of a chunk with one phrase: [CLS], the period and [SEP]
MAX_ASPECT_RATIO = 4


@dataclass(frozen=True)
class PromptChunk:
    """The text of one forward pass: phrases that each end with a period."""

    token_ids: list[int]
    phrase_spans: list[tuple[int, int]]  # start and end in `token_ids`, without the period
    class_ids: list[int]  # one per phrase

    def to_key_record(self) -> KeyRecord:
        """Return the values that identify this chunk in a cache key."""
        return KeyRecord("Caption", tokens=self.token_ids, spans=self.phrase_spans, classes=self.class_ids)


@dataclass(frozen=True, kw_only=True)
class TokenizedQueries:
    """A vocabulary as Grounding DINO reads it."""

    class_names: list[str]
    prompts: list[Prompt]  # kept, so that a longer vocabulary can be chunked again
    chunks: list[PromptChunk]

    def compute_key(self) -> str:
        """Return a cache key that covers everything but the class names."""
        return compute_cache_key(self.chunks)


class GroundingDinoModel:
    """An `OpenVocabularyModel` that takes long phrases, but no examples."""

    default_threshold = 0.3

    def __init__(self, checkpoint: PretrainedCheckpoint, device: torch.device) -> None:
        self.checkpoint = checkpoint
        self._device = device

    @property
    def name(self) -> str:
        return self.checkpoint.name

    @property
    def digest(self) -> str:
        return self.checkpoint.digest

    def encode_prompts(
        self,
        prompts: Sequence[Prompt],
        previous: TokenizedQueries | None = None,
        include_default_vocabulary: bool = False,
    ) -> TokenizedQueries:
        """Tokenize the prompts of `previous`, then `prompts`, then the default vocabulary."""
        all_prompts = [*previous.prompts, *prompts] if previous else list(prompts)
        if include_default_vocabulary:
            all_prompts += load_default_vocabulary()
        classes = parse_prompts(all_prompts)
        if any(class_prompts.examples for class_prompts in classes):
            raise InputError(f"{self.name} takes only text prompts; examples need OWL-ViT or OWLv2")
        class_names = [class_prompts.name for class_prompts in classes]
        return TokenizedQueries(class_names=class_names, prompts=all_prompts, chunks=self._build_chunks(classes))

    def detect(self, images: Sequence[Image.Image], queries: TokenizedQueries) -> list[DetectionBatch]:
        """Return the detections of each image. It takes one forward pass per image and chunk."""
        return [self._detect_in_image(image, queries.chunks) for image in images]

    @cached_property
    def _processor(self) -> Any:
        return self.checkpoint.load(transformers.AutoImageProcessor)

    @cached_property
    def _network(self) -> Any:
        return self.checkpoint.load(transformers.GroundingDinoForObjectDetection).to(self._device)

    def _build_chunks(self, classes: Sequence[ClassPrompts]) -> list[PromptChunk]:
        """Split the phrases into chunks within the token limit, beyond which the model would silently truncate."""
        tokenizer = self.checkpoint.load(transformers.AutoTokenizer)
        max_chunk_length = self.checkpoint.load(transformers.AutoConfig).max_text_len
        max_phrase_length = max_chunk_length - SPECIAL_TOKEN_COUNT
        period_id = tokenizer.convert_tokens_to_ids(".")
        chunks: list[PromptChunk] = []
        for class_id, class_prompts in enumerate(classes):
            for text in class_prompts.texts:
                phrase = re.sub("[.?]", " ", text.lower())  # the model treats both characters as separators
                phrase_ids = tokenizer.encode(phrase, add_special_tokens=False, split_special_tokens=True)
                if not 0 < len(phrase_ids) <= max_phrase_length:
                    raise InputError(
                        f"the prompt {text[:60]!r} has {len(phrase_ids)} tokens, "
                        f"and {self.name} takes 1 to {max_phrase_length}"
                    )
                if not chunks or len(chunks[-1].token_ids) + len(phrase_ids) + 1 > max_chunk_length:
                    chunks.append(PromptChunk([tokenizer.cls_token_id, tokenizer.sep_token_id], [], []))
                chunk = chunks[-1]
                start = len(chunk.token_ids) - 1  # before [SEP]
                chunk.token_ids[start:start] = [*phrase_ids, period_id]
                chunk.phrase_spans.append((start, start + len(phrase_ids)))
                chunk.class_ids.append(class_id)
        return chunks

    @torch.inference_mode()
    def _detect_in_image(self, image: Image.Image, chunks: Sequence[PromptChunk]) -> DetectionBatch:
        """Score a phrase by the mean over its tokens. The labels of transformers would merge adjacent phrases."""
        inputs = self._processor(_limit_aspect_ratio(image), return_tensors="pt").to(self._device)
        boxes = []
        scores = []
        class_ids = []
        for chunk in chunks:
            output = self._network(**inputs, input_ids=torch.tensor([chunk.token_ids], device=self._device))
            token_scores = output.logits[0].sigmoid().cpu()  # [boxes, tokens]
            phrase_scores = torch.stack([token_scores[:, start:end].mean(dim=1) for start, end in chunk.phrase_spans])
            box_scores, phrase_indices = phrase_scores.max(dim=0)
            normalized_boxes = box_convert(output.pred_boxes[0].cpu(), "cxcywh", "xyxy").clamp(0, 1)
            boxes.append(normalized_boxes * normalized_boxes.new_tensor(image.size * 2))
            scores.append(box_scores)
            class_ids.append(torch.tensor(chunk.class_ids)[phrase_indices])
        return select_detections(torch.cat(boxes), torch.cat(scores), torch.cat(class_ids))


def _limit_aspect_ratio(image: Image.Image) -> Image.Image:
    """Stretch a narrow image. The processor keeps the aspect ratio, and the model needs one position per query."""
    min_length = max(image.size) // MAX_ASPECT_RATIO
    if min(image.size) >= min_length:
        return image
    return image.resize((max(image.width, min_length), max(image.height, min_length)))

"""Text and image prompts. Importing this module imports neither torch nor transformers."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from objdisc.data.annotations import make_annotation
from objdisc.errors import InputError
from objdisc.storage.files import read_text
from objdisc.storage.paths import StoragePath
from objdisc.structures.boxes import Box

MAX_VOCABULARY_BYTES = 10**6


@dataclass(frozen=True)
class Example:
    """An image prompt: one object of the class `name`."""

    name: str
    image: str | os.PathLike[str]
    box: Box | None = None  # in pixels of the upright image; None selects the image's main object


type Prompt = str | Example  # a string is one class, with `|` between its synonyms


@dataclass(frozen=True)
class ClassPrompts:
    """All prompts of one class."""

    name: str
    texts: tuple[str, ...] = ()
    examples: tuple[Example, ...] = ()


def parse_prompts(prompts: Iterable[Prompt]) -> list[ClassPrompts]:
    """Validate `prompts` and group them by class name, ignoring case. A text's class name is its first synonym."""
    classes: dict[str, ClassPrompts] = {}
    for prompt in prompts:
        if isinstance(prompt, Example):
            name = make_annotation(_normalize_whitespace(prompt.name), prompt.box or (0, 0, 1, 1), prompt.image).name
            existing = classes.get(name.casefold(), ClassPrompts(name))
            classes[name.casefold()] = replace(existing, examples=(*existing.examples, prompt))
            continue
        texts = tuple(filter(None, map(_normalize_whitespace, prompt.split("|"))))
        if not texts or re.search(r"[\x00-\x1f\ud800-\udfff]", "".join(texts)):
            raise InputError(f"the prompt {prompt!r} is empty or contains a control character")
        name = texts[0]
        existing = classes.get(name.casefold(), ClassPrompts(name))
        if existing.texts:
            raise InputError(f"the vocabulary has {name!r} twice; write synonyms as `sofa | couch`")
        classes[name.casefold()] = replace(existing, texts=texts)
    return list(classes.values())


def read_text_prompts(path: StoragePath) -> list[str]:
    """Read a vocabulary file, which has one text prompt per line."""
    if path.stat().st_size > MAX_VOCABULARY_BYTES:
        raise InputError(f"the vocabulary {path} exceeds the limit of {MAX_VOCABULARY_BYTES // 10**6} MB")
    lines = [line for line in read_text(path).splitlines() if line.strip()]
    if not lines:
        raise InputError(f"the vocabulary {path} is empty; it needs one class name per line")
    return lines


def load_default_vocabulary() -> list[str]:
    """Return the packaged text prompts that `--everyday` selects."""
    return read_text_prompts(Path(__file__).with_name("everyday.txt"))


def _normalize_whitespace(text: str) -> str:
    return " ".join(text.split())

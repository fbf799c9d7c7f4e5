"""Find the object classes that nobody labelled, and train a detector for each."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from objdisc.errors import InputError

if TYPE_CHECKING:
    from objdisc.api.runs import Run, run
    from objdisc.inference.detections import Detections
    from objdisc.inference.detector import Detector
    from objdisc.models.open_vocabulary.prompts import Example
    from objdisc.search.finder import Finder

__all__ = ["Detections", "Detector", "Example", "Finder", "InputError", "Run", "run"]
__version__ = "0.8.1"

_LAZY_EXPORTS = {
    "Detections": "objdisc.inference.detections",
    "Detector": "objdisc.inference.detector",
    "Example": "objdisc.models.open_vocabulary.prompts",
    "Finder": "objdisc.search.finder",
    "Run": "objdisc.api.runs",
    "run": "objdisc.api.runs",
}

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `import objdisc` does not import torch."""
    if name in _LAZY_EXPORTS:
        return getattr(importlib.import_module(_LAZY_EXPORTS[name]), name)
    raise AttributeError(f"module 'objdisc' has no attribute {name!r}")

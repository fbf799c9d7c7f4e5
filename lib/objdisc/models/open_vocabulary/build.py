"""Choosing the model class for a checkpoint."""

from typing import Any

import torch

from objdisc.models.open_vocabulary.base import OpenVocabularyModel
from objdisc.models.open_vocabulary.checkpoint import GROUNDING_DINO_TYPE, PretrainedCheckpoint
from objdisc.models.open_vocabulary.grounding_dino import GroundingDinoModel
from objdisc.models.open_vocabulary.owl import OwlModel


def build_open_vocabulary_model(checkpoint: PretrainedCheckpoint, device: torch.device) -> OpenVocabularyModel[Any]:
    """Return the model that `checkpoint` contains, without loading its weights."""
    if checkpoint.model_type == GROUNDING_DINO_TYPE:
        return GroundingDinoModel(checkpoint, device)
    return OwlModel(checkpoint, device)

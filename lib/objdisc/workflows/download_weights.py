"""Filling the model cache in advance, for a machine that will run without a network."""

from objdisc.config import DINO, DINOV2, OWL_VIT, BackboneSettings
from objdisc.models.hub import fetch_model_directory
from objdisc.models.weights import resolve_weights_path


def download_weights() -> None:
    """Download the backbones of all presets and the default open-vocabulary model, unless they are cached."""
    for name in (DINO, DINOV2):
        resolve_weights_path(BackboneSettings(name=name))
    fetch_model_directory(OWL_VIT)

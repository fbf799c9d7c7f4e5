"""Detector directories that are made without a run."""

import json
import shutil

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch

from objdisc.config import resolve_settings
from objdisc.inference.detector import Detector
from objdisc.inference.metadata import DetectorMetadata
from objdisc.models.proposal_generators.frozen_rcnn.network import FrozenBackboneRCNN
from objdisc.models.spec import ExtractorSpec
from objdisc.models.weights import find_packaged_checkpoint
from support.backbones import TINY_BACKBONE_NAME
from support.builders import BOX_FEATURE_DIM

TINY_EMBEDDING_DIM = 192
KNOWN_CLASS_COUNT = 20


def make_random_weights(embedding_dim, cluster_count):
    """Return the stored tensors of a projection and of heads. They are random, so that each affects the detections."""
    normal = np.random.default_rng(0).normal
    projection = {
        "mean": normal(size=embedding_dim) / 50,
        "matrix": normal(size=(embedding_dim, 16)),
        "mean_log_sides": [4, 4],
        "side_weights": [0.1, 0.1],
    }
    heads = {
        "known_classes": np.arange(cluster_count),
        "centroids": normal(size=(cluster_count, 18)),
        "weights": 3 * normal(size=(cluster_count, 18)),
        "known_weights": np.ones(cluster_count),
        "biases": normal(size=cluster_count),
        "regressors": normal(size=(cluster_count, BOX_FEATURE_DIM + 1, 4)) / 50,
    }
    return projection, heads


def write_detector(directory, setting_values, projection, heads, **metadata):
    """Write a detector with the backbones and the embedder that `setting_values` select, and return `directory`.

    The generator is the packaged one, or a random one on the tiny backbone. `metadata` overrides `detector.json`.
    """
    settings = resolve_settings({"preset": "self_supervised"}, setting_values)
    spec = ExtractorSpec.from_settings(settings)
    directory.mkdir(exist_ok=True)
    if settings.backbone.name == TINY_BACKBONE_NAME:
        torch.manual_seed(0)
        network = FrozenBackboneRCNN([TINY_EMBEDDING_DIM] * 3, KNOWN_CLASS_COUNT)
        safetensors.torch.save_file(network.to_tensors(), directory / "base.safetensors")
    else:
        shutil.copyfile(find_packaged_checkpoint(spec.backbone), directory / "base.safetensors")
    for stem, tensors in {"projection": projection, "heads": heads}.items():
        arrays = {key: np.array(value, int if key == "known_classes" else np.float32) for key, value in tensors.items()}
        safetensors.numpy.save_file(arrays, directory / f"{stem}.safetensors")

    embedder_backbone = spec.separate_embedder_backbone
    cluster_count = len(heads["biases"])
    defaults = {
        "format": 4,
        **_write_backbone(spec.backbone, directory / "trunk.safetensors"),
        "proposals": {"type": "frozen_rcnn"},
        "embedder": {
            "type": spec.embedder_type,
            "backbone": embedder_backbone and _write_backbone(embedder_backbone, directory / "embedder.safetensors"),
        },
        "crop_size": settings.extract.crop_size,
        "class_aware": False,
        "regions_per_image": settings.detect.regions_per_image,
        "min_score": settings.detect.min_score,
        "nearest_centroid": False,
        "known_classes": [f"class-{index}" for index in range(KNOWN_CLASS_COUNT)],
        "cluster_names": [None] * cluster_count,
        "full_clusters": [],
        "thresholds": dict.fromkeys(range(cluster_count), 0.5),
    }
    (directory / "detector.json").write_text(json.dumps(defaults | metadata))
    return directory


def update_metadata(directory, **changes):
    """Replace keys of a detector's `detector.json`."""
    path = directory / "detector.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def load_float32_detector(directory, **changes):
    """Load a detector on the CPU without bf16. `changes` override fields of its `DetectorMetadata`."""
    metadata = DetectorMetadata.read(directory).model_copy(update=changes)
    return Detector(directory, metadata, torch.device("cpu"), allow_bf16=False)


def _write_backbone(spec, weights_path):
    """Copy a backbone's weights to `weights_path` unless they come from the hub, and return its metadata."""
    if spec.settings.weights:
        shutil.copyfile(spec.settings.weights, weights_path)
    return {
        "trunk": spec.settings.name,
        "trunk_file": weights_path.name if spec.settings.weights else None,
        "trunk_sha256": spec.sha256,
        "grid": spec.settings.max_grid_size,
    }

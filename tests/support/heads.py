"""Inputs and initial weights for cluster heads."""

import torch
from torch.nn import functional as F

from objdisc.models.cluster_heads import ClusterHeads, HeadInputs
from objdisc.structures.regions import UNKNOWN_CLASS
from support.builders import BOX_FEATURE_DIM, make_regions


def make_head_inputs(embeddings, **fields):
    """Return the inputs of `make_regions(embeddings, **fields)`, whose vectors are the normalized embeddings."""
    return HeadInputs.from_regions(make_regions(embeddings, **fields), F.normalize(torch.tensor(embeddings).float()))


def make_untrained_heads(centroids, known_classes=None):
    """Return the initial heads of [K, D] `centroids`. By default, no cluster has a known class."""
    known_classes = torch.tensor(known_classes or [UNKNOWN_CLASS] * len(centroids))
    return ClusterHeads.from_centroids(centroids, known_classes, BOX_FEATURE_DIM)

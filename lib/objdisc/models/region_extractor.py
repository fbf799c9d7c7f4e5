"""A proposal generator and an embedder, combined."""

import functools
from dataclasses import dataclass, replace

import torch

from objdisc.backends.base import InferenceBackend
from objdisc.backends.eager import build_backend
from objdisc.models.backbone import load_frozen_backbone
from objdisc.models.embedders.base import RegionEmbedder
from objdisc.models.embedders.build import build_embedder
from objdisc.models.image_batch import ImageBatch, InputSpec
from objdisc.models.known_classifier import KnownClassifier
from objdisc.models.proposal_generators.base import ProposalGenerator
from objdisc.models.proposal_generators.build import BackboneProvider, build_proposal_generator, read_weights
from objdisc.models.spec import ExtractorSpec
from objdisc.storage.paths import StoragePath
from objdisc.structures.regions import Regions


@dataclass(frozen=True)
class RegionExtractor:
    """Finds and embeds the regions of images."""

    generator: ProposalGenerator
    embedder: RegionEmbedder
    known_classifier: KnownClassifier | None = None  # replaces the generator's known classes

    @property
    def input_spec(self) -> InputSpec:
        return self.generator.input_spec.merge(self.embedder.input_spec)

    def predict(self, batch: ImageBatch) -> Regions:
        """Return the regions in image order, and then by descending score."""
        proposals = self.generator.generate_proposals(batch)
        regions = Regions.from_table(proposals, embeddings=self.embedder.embed_regions(batch, proposals))
        if self.known_classifier:
            return replace(regions, known=self.known_classifier.classify_regions(regions))
        return regions


def create_backbone_provider(backend: InferenceBackend) -> BackboneProvider:
    """Return a function that loads each frozen backbone once, so that components share it."""
    return functools.cache(lambda spec: load_frozen_backbone(spec, backend))


def build_region_extractor(
    spec: ExtractorSpec, generator_weights_path: StoragePath, get_backbone: BackboneProvider
) -> RegionExtractor:
    """Build the generator and the embedder that `spec` selects."""
    weights = read_weights(generator_weights_path)
    generator = build_proposal_generator(spec, weights, get_backbone)
    return RegionExtractor(generator, build_embedder(spec, get_backbone), KnownClassifier.from_tensors(weights))


def load_region_extractor(
    spec: ExtractorSpec, generator_weights_path: StoragePath, device: torch.device
) -> RegionExtractor:
    """Build an extractor on the default back end of `device`."""
    return build_region_extractor(spec, generator_weights_path, create_backbone_provider(build_backend(device)))

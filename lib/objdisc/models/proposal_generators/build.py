"""Building a proposal generator from its spec, and storing its weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import safetensors.torch
from torch import Tensor

from objdisc.backends.base import InferenceBackend
from objdisc.errors import InputError
from objdisc.models.backbone import Backbone, load_fine_tuned_backbone
from objdisc.models.open_vocabulary.checkpoint import PretrainedCheckpoint
from objdisc.models.proposal_generators.base import ProposalGenerator, TrainableProposalGenerator
from objdisc.models.proposal_generators.frozen_rcnn.generator import FrozenRCNNGenerator
from objdisc.models.proposal_generators.frozen_rcnn.network import FrozenBackboneRCNN
from objdisc.models.spec import ExtractorSpec
from objdisc.models.weights import BackboneSpec
from objdisc.storage.paths import StoragePath

# The stored key prefixes in a file that has both a backbone and a generator.
_BACKBONE_PREFIX = "trunk.network."
_GENERATOR_PREFIX = "base."

type BackboneProvider = Callable[[BackboneSpec], Backbone]


@dataclass(frozen=True)
class RandomWeights:
    """Requests an untrained generator, initialized from torch's global random state."""

    class_count: int


def build_proposal_generator(
    spec: ExtractorSpec, weights: Mapping[str, Tensor] | RandomWeights, get_backbone: BackboneProvider
) -> ProposalGenerator:
    """Build the generator that `proposals.type` selects."""
    match spec.proposals.type:
        case "frozen_rcnn":
            backbone = get_backbone(spec.backbone)
            if isinstance(weights, RandomWeights):
                network = FrozenBackboneRCNN(backbone.out_channels, weights.class_count)
            else:
                network = FrozenBackboneRCNN.from_tensors(weights, backbone.out_channels)
            return FrozenRCNNGenerator(backbone, network, spec.extract, spec.nms_iou_threshold)
        case "open_vocabulary":
            # transformers is slow to import, and an eligible run must not load it.
            from objdisc.models.open_vocabulary.owl_encoders import OwlImageEncoder
            from objdisc.models.proposal_generators.open_vocabulary import OpenVocabularyGenerator

            if isinstance(weights, RandomWeights):
                raise InputError(f"proposals.type {spec.proposals.type!r} cannot be trained")
            backend = get_backbone(spec.embedder_backbone).backend
            encoder = OwlImageEncoder(PretrainedCheckpoint(spec.proposals.model), backend)
            return OpenVocabularyGenerator(encoder, weights, spec.extract)


def build_trainable_generator(
    spec: ExtractorSpec, weights: Mapping[str, Tensor] | RandomWeights, backbone: Backbone
) -> TrainableProposalGenerator:
    """Build the generator on `backbone`, or raise `InputError` if its type cannot be trained."""
    generator = build_proposal_generator(spec, weights, lambda _: backbone)
    if not isinstance(generator, TrainableProposalGenerator):
        raise InputError(f"proposals.type {spec.proposals.type!r} cannot be trained")
    return generator


def read_weights(path: StoragePath) -> dict[str, Tensor]:
    """Read a safetensors file onto the CPU."""
    return safetensors.torch.load(path.read_bytes())


def get_fine_tuned_weights(generator: TrainableProposalGenerator) -> dict[str, Tensor]:
    """Return the weights of a generator and of its fine-tuned backbone, by stored key."""
    parts = {_BACKBONE_PREFIX: generator.backbone.network.state_dict(), _GENERATOR_PREFIX: generator.to_tensors()}
    return {prefix + key: tensor for prefix, tensors in parts.items() for key, tensor in tensors.items()}


def load_fine_tuned_generator(spec: ExtractorSpec, path: StoragePath, backend: InferenceBackend) -> ProposalGenerator:
    """Load a generator with its own backbone from a file of `get_fine_tuned_weights`."""
    tensors = read_weights(path)

    def select_tensors(prefix: str) -> dict[str, Tensor]:
        return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}

    backbone = load_fine_tuned_backbone(spec.backbone.settings, select_tensors(_BACKBONE_PREFIX), backend)
    return build_proposal_generator(spec, select_tensors(_GENERATOR_PREFIX), lambda _: backbone)

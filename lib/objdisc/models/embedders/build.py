"""Building an embedder from its spec."""

from objdisc.models.embedders.base import RegionEmbedder
from objdisc.models.embedders.crop import CropEmbedder
from objdisc.models.embedders.joint import JointEmbedder
from objdisc.models.embedders.roi_pooling import RoIPoolingEmbedder
from objdisc.models.proposal_generators.build import BackboneProvider
from objdisc.models.spec import ExtractorSpec


def build_embedder(spec: ExtractorSpec, get_backbone: BackboneProvider) -> RegionEmbedder:
    """Build the embedder that `embedder.type` selects."""
    match spec.embedder_type:
        case "roi_pooling":
            return RoIPoolingEmbedder(get_backbone(spec.embedder_backbone))
        case "crop":
            return CropEmbedder(get_backbone(spec.embedder_backbone), spec.extract.crop_size)
        case "joint":
            return JointEmbedder(get_backbone(spec.embedder_backbone), spec.extract.crop_size)

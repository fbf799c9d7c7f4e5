"""The interface of a region embedder."""

from typing import Protocol

from objdisc.models.image_batch import ImageBatch, InputSpec
from objdisc.models.proposal_generators.base import Proposals
from objdisc.structures.arrays import Array


class RegionEmbedder(Protocol):
    """Computes the vectors by which regions are clustered and classified."""

    @property
    def input_spec(self) -> InputSpec: ...

    def embed_regions(self, batch: ImageBatch, proposals: Proposals) -> Array:
        """Return the float16 [R, E] embeddings of `proposals`, which may be empty and may come from any generator."""

"""The `open_vocabulary` proposal generator: OWL's boxes, each scored by its best name in a vocabulary."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_iou

from objdisc.backends.cuda_graphs import TensorDict
from objdisc.config import ExtractSettings
from objdisc.models.image_batch import ImageBatch
from objdisc.models.open_vocabulary.base import make_input_spec
from objdisc.models.open_vocabulary.owl_encoders import OwlImageEncoder, TileBoxes
from objdisc.models.open_vocabulary.queries import compute_logits
from objdisc.models.proposal_generators.base import Proposals
from objdisc.models.tracing import TracedImage, TracedProposals
from objdisc.ops.boxes import count_truncated_sides, make_size_tensor
from objdisc.ops.nms import SUPPRESSED_SCORE, argsort_descending, compute_nms_mask
from objdisc.ops.tiling import compute_panorama_tiles, compute_quadrant_tiles
from objdisc.structures.regions import NamePredictions

MAX_CANDIDATE_COUNT = 300
MIN_BOX_SIDE = 2  # in pixels
NMS_IOU_THRESHOLD = 0.5
VOTE_IOU_THRESHOLD = 0.7
OVERLAP_PENALTY = 2.0
SCORE_EXPONENT = 0.5  # OWL's probabilities are low, and differ too much between names to compare objects
NAMES_PER_REGION = 10

# An image gets a second pass, in quadrants, if it has pixels that the first pass lost, and objects that need them.
MIN_QUADRANT_IMAGE_RATIO = 1.5  # of its long side to the model's input side
MIN_CONFIDENT_SCORE = 0.3
MAX_SMALL_OBJECT_FRACTION = 1 / 16  # of the image's side
MIN_SMALL_OBJECT_SHARE = 0.5


class OpenVocabularyGenerator:
    """Selects each image's best distinct boxes, with their names and their embeddings in the model's text space."""

    def __init__(self, encoder: OwlImageEncoder, weights: Mapping[str, Tensor], settings: ExtractSettings) -> None:
        """Create the generator from the tensors of `QueryEmbeddings.to_tensors`."""
        self._encoder = encoder
        self._settings = settings
        self._queries = weights["rows"].to(encoder.device)
        self._name_ids = weights["classes"].to(encoder.device)
        self.input_spec = make_input_spec(encoder.device)

    @torch.no_grad()
    def generate_proposals(self, batch: ImageBatch) -> Proposals:
        images = [item.image.image for item in batch.items]
        image_sizes = [make_size_tensor(image.height, image.width) for image in images]
        first_tiles = [compute_panorama_tiles(image_size) for image_size in image_sizes]
        tables = []
        for index, candidates in enumerate(self._encoder.encode_tiles(images, first_tiles, is_exact=True)):
            image = images[index]
            image_size = image_sizes[index]
            outputs = self._select_boxes(candidates)
            if len(first_tiles[index]) == 1 and self._needs_quadrants(outputs, image_size.to(self._encoder.device)):
                (quadrant_boxes,) = self._encoder.encode_tiles(
                    [image], [compute_quadrant_tiles(image_size)], is_exact=True
                )
                outputs = self._select_boxes(candidates.concatenate(quadrant_boxes))
            outputs["truncated_side_counts"] = count_truncated_sides(outputs["boxes"], image.height, image.width)
            tables.append(_to_proposals(outputs, batch.items[index].index))
        proposals = Proposals.concatenate(tables)
        return proposals[proposals.scores >= self._settings.min_score]

    def list_modules(self) -> list[nn.Module]:
        return [self._encoder.network]

    def trace_proposals(self, image: TracedImage) -> TracedProposals:
        first_tiles = compute_panorama_tiles(image.size)
        candidates = self._encoder.trace_tiles(image, first_tiles)
        needs_quadrants = self._needs_quadrants(self._select_boxes(candidates), image.size)
        needs_quadrants = needs_quadrants & (first_tiles.shape[0] == 1)
        # A trace has no branches, so an image that needs no second pass gets one of a single patch per tile.
        input_side = torch.where(needs_quadrants, self._encoder.input_side, self._encoder.patch_size)
        quadrant_boxes = self._encoder.trace_tiles(image, compute_quadrant_tiles(image.size), input_side)
        quadrant_boxes = quadrant_boxes._replace(valid_mask=quadrant_boxes.valid_mask & needs_quadrants)
        outputs = self._select_boxes(candidates.concatenate(quadrant_boxes))
        return TracedProposals(
            valid_mask=outputs["scores"] >= self._settings.min_score,
            boxes=outputs["boxes"],
            scores=outputs["scores"],
            semantic_features=outputs["semantic_features"],
        )

    def _select_boxes(self, candidates: TileBoxes) -> TensorDict:
        """Return `extract.regions_per_image` rows by descending score. Those with a negative score are padding."""
        similarities = candidates.embeddings @ self._queries.T
        logits = compute_logits(similarities, candidates.logit_shifts, candidates.logit_scales)  # [N, Q]
        has_area = (candidates.boxes[:, 2:] - candidates.boxes[:, :2] > MIN_BOX_SIDE).all(dim=1)
        all_probabilities = logits.amax(dim=1).sigmoid() * (candidates.valid_mask & has_area)
        order = argsort_descending(all_probabilities)[:MAX_CANDIDATE_COUNT]
        boxes, scores = merge_boxes(candidates.boxes[order], all_probabilities[order])
        top_indices = argsort_descending(scores)[: self._settings.regions_per_image]
        indices = order[top_indices]
        name_logits, query_indices = logits[indices].topk(min(NAMES_PER_REGION, len(self._queries)))
        name_embeddings = (name_logits.softmax(dim=1)[..., None] * self._queries[query_indices]).sum(dim=1)
        return {
            "boxes": boxes[top_indices],
            "scores": scores[top_indices],
            "name_ids": self._name_ids[query_indices],
            "name_scores": name_logits.sigmoid(),
            "semantic_features": candidates.embeddings[indices] + F.normalize(name_embeddings),
        }

    def _needs_quadrants(self, outputs: TensorDict, image_size: Tensor) -> Tensor:
        """Return whether the image is large, and its confident boxes are mostly small or there are none."""
        is_confident = outputs["scores"] >= MIN_CONFIDENT_SCORE
        relative_sides = (outputs["boxes"][:, 2:] - outputs["boxes"][:, :2]) / image_size
        is_small = relative_sides.prod(dim=1) < MAX_SMALL_OBJECT_FRACTION**2
        is_large_image = image_size.max() >= MIN_QUADRANT_IMAGE_RATIO * self._encoder.input_side
        return is_large_image & ((is_small & is_confident).sum() >= MIN_SMALL_OBJECT_SHARE * is_confident.sum())


def merge_boxes(boxes: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Apply NMS, box voting and a Soft-NMS-style decay to [N, 4] boxes that are sorted by descending probability.

    Returns:
        The [N, 4] boxes after voting, and their [N] scores. A suppressed box, or one of probability 0, scores below 0.
    """
    is_valid = probabilities > 0
    boxes = torch.where(is_valid[:, None], boxes, boxes.new_tensor([0, 0, 1, 1]))  # an empty box has no IoU
    ious = box_iou(boxes, boxes)
    keep_mask = compute_nms_mask(ious > NMS_IOU_THRESHOLD, is_valid)
    vote_weights = (ious > VOTE_IOU_THRESHOLD) * probabilities.clamp(min=1e-12)
    voted_boxes = vote_weights @ boxes / vote_weights.sum(dim=1, keepdim=True)
    voted_boxes = voted_boxes.minimum(boxes.amax(dim=0))  # rounding could move a side out of the image
    max_overlaps = (box_iou(voted_boxes, voted_boxes) * keep_mask).tril(-1).amax(dim=1)
    scores = (probabilities * (-OVERLAP_PENALTY * max_overlaps).exp()) ** SCORE_EXPONENT
    return voted_boxes, torch.where(keep_mask & (max_overlaps <= VOTE_IOU_THRESHOLD), scores, SUPPRESSED_SCORE)


def _to_proposals(outputs: TensorDict, image_index: int) -> Proposals:
    arrays = {name: tensor.cpu().numpy() for name, tensor in outputs.items()}
    return Proposals(
        image_indices=np.full(len(arrays["scores"]), image_index),
        boxes=arrays["boxes"],
        scores=arrays["scores"],
        truncated_side_counts=arrays["truncated_side_counts"],
        names=NamePredictions(ids=arrays["name_ids"].astype(np.int32), scores=arrays["name_scores"].astype(np.float16)),
        semantic_features=arrays["semantic_features"],
    )

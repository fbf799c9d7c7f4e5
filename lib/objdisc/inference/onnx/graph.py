"""A detector's forward pass in tensor operations only, where `Detector` also uses Pillow and numpy."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from objdisc.errors import InputError
from objdisc.inference.detector import Detector, find_uniform_boxes
from objdisc.models.cluster_heads import HeadInputs, compute_regressor_inputs
from objdisc.models.tracing import TraceableEmbedder, TraceableGenerator, TracedImage
from objdisc.ops.nms import argsort_descending
from objdisc.ops.resize import box_kernel, crop_and_resize
from objdisc.structures.regions import UNKNOWN_CLASS


class DetectorGraph(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        generator = detector.extractor.shared.generator
        embedder = detector.extractor.shared.embedder
        if not isinstance(generator, TraceableGenerator) or not isinstance(embedder, TraceableEmbedder):
            raise InputError(f"{type(generator).__name__} with {type(embedder).__name__} cannot be traced")
        self._generator = generator
        self._embedder = embedder
        self._known_classifier = detector.extractor.shared.known_classifier
        self._classifier = detector.classifier
        self.components = nn.ModuleList(dict.fromkeys([*generator.list_modules(), *embedder.list_modules()]))

    def forward(self, pixels: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the boxes, scores and cluster ids of a uint8 [height, width, 3] image, by descending score."""
        image = TracedImage(pixels)
        proposals = self._generator.trace_proposals(image)
        embeddings = self._embedder.trace_embeddings(image, proposals)
        box_features = proposals.box_features
        known_classes = proposals.known_classes
        known_scores = proposals.known_scores
        if self._known_classifier:
            known_classes, known_scores, _ = self._known_classifier.classify(embeddings, proposals.scores)
        if known_classes is None or known_scores is None:
            known_classes = torch.full_like(proposals.scores, UNKNOWN_CLASS).long()
            known_scores = torch.zeros_like(proposals.scores)
        inputs = HeadInputs(
            vectors=self._classifier.projection.project(
                embeddings, proposals.boxes, torch, lambda vectors: F.normalize(vectors.float())
            ),
            scores=proposals.scores,
            known_classes=known_classes,
            known_scores=known_scores,
            regressor_inputs=None if box_features is None else compute_regressor_inputs(box_features[:, None]),
        )
        outputs = self._classifier.apply_heads(inputs, proposals.boxes)
        boxes = outputs.boxes.clamp(min=0).minimum(image.size.repeat(2))

        report_mask = self._classifier.compute_report_mask(outputs.cluster_ids, outputs.scores, threshold)
        order = argsort_descending(outputs.scores)
        indices = order[(proposals.valid_mask & report_mask)[order]]
        is_uniform = find_uniform_boxes(
            boxes[indices], image.size, lambda areas, size: crop_and_resize(pixels, areas, size, size, box_kernel)
        )
        indices = indices[~is_uniform]
        return boxes[indices], outputs.scores[indices], outputs.cluster_ids[indices]

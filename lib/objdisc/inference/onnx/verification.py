"""Checking an ONNX model against the torch detector that it was exported from."""

from collections.abc import Sequence

import numpy as np
import onnxruntime
import torch
from PIL import Image

from objdisc.errors import InputError, format_cause
from objdisc.inference.detections import Detections
from objdisc.inference.detector import Detector
from objdisc.inference.metadata import DetectorMetadata
from objdisc.inference.onnx.export import export_onnx
from objdisc.storage.paths import StoragePath
from objdisc.structures.arrays import Array
from objdisc.structures.boxes import compute_iou

MIN_MATCH_IOU = 0.98
MAX_SCORE_DIFFERENCE = 0.01
# Rounding can flip a near tie in NMS, and so change a few of an image's boxes. A fault in the graph changes most.
MAX_MISMATCH_FRACTION = 0.1
_EXTRA_IMAGE_SIZES = ((333, 777), (901, 400))


def export_and_verify(directory: StoragePath, metadata: DetectorMetadata, images: Sequence[Image.Image]) -> bytes:
    """Return the serialized ONNX model of the detector in `directory`.

    Raises:
        InputError: if the export fails, or disagrees with torch on `images` and on resized copies of the first.
    """
    detector = Detector(directory, metadata, torch.device("cpu"), allow_bf16=False)
    resized_images = [images[0].resize(size) for size in _EXTRA_IMAGE_SIZES]
    cases = [(images[0], None), *((image, 0.0) for image in (*images, *resized_images))]
    try:
        content = export_onnx(detector)
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        onnx_outputs = [_run_session(session, *case) for case in cases]
    except Exception as error:  # onnxruntime's errors have no narrower base class
        raise InputError(
            f"cannot export ONNX with the backbone {metadata.backbone_name}: {format_cause(error)}"
        ) from error
    counts = [_count_matches(detector(*case), *outputs) for case, outputs in zip(cases, onnx_outputs, strict=True)]
    match_count, total_count = np.sum(counts, axis=0)
    if not total_count:
        raise InputError("cannot check the ONNX file: the detector finds none of these clusters in their own images")
    if not match_count or total_count - match_count > max(1, MAX_MISMATCH_FRACTION * total_count):
        raise InputError(
            f"the ONNX file was not written: only {match_count} of {total_count} detections agree with torch's"
        )
    return content


def _run_session(session: onnxruntime.InferenceSession, image: Image.Image, threshold: float | None) -> list[Array]:
    optional_inputs = {} if threshold is None else {"threshold": np.array(threshold, np.float32)}
    return list(session.run(None, {"image": np.asarray(image), **optional_inputs}))


def _count_matches(expected: Detections, boxes: Array, scores: Array, cluster_ids: Array) -> tuple[int, int]:
    """Return the number of detections that both sides have, and the length of the longer side."""
    is_match = compute_iou(expected.boxes, boxes) >= MIN_MATCH_IOU
    is_match &= expected.clusters[:, None] == cluster_ids
    is_match &= abs(expected.scores[:, None] - scores) <= MAX_SCORE_DIFFERENCE
    return int(min(is_match.any(axis=0).sum(), is_match.any(axis=1).sum())), max(is_match.shape)

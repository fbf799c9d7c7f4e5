import io
import pickle

import numpy as np
import pytest
import supervision
from PIL import Image

from objdisc import Detections
from objdisc.data.images import DecodedImage
from objdisc.structures.detections import DetectionBatch

BATCH = DetectionBatch(
    image_indices=np.array([0]),
    boxes=np.float32([[1280, 400, 2000, 1200]]),
    class_ids=np.array([7]),
    scores=np.float32([0.75]),
)
NAMES = {7: "cat"}


@pytest.mark.parametrize("count", [0, 1])
def test_conversion_to_supervision_keeps_every_column(count):
    detections = Detections.from_batch(BATCH[:count], NAMES.get)

    converted = detections.to_supervision()

    assert isinstance(converted, supervision.Detections)
    np.testing.assert_array_equal(converted.xyxy, BATCH.boxes[:count])
    assert converted.confidence.tolist() == [0.75] * count
    assert converted.class_id.tolist() == [7] * count
    assert converted["class_name"].tolist() == ["cat"] * count
    assert not np.shares_memory(converted.xyxy, detections.boxes)


def test_notebook_preview_has_the_boxes_at_its_own_scale():
    source = Image.new("RGB", (1280, 640), "white")  # decoded at half of its size
    detections = Detections.from_batch(BATCH, NAMES.get, DecodedImage(source, (2560, 1280)))
    source.paste("black", (0, 0, *source.size))  # as a video reader reuses its buffer

    preview = Image.open(io.BytesIO(pickle.loads(pickle.dumps(detections))._repr_png_()))

    rows, columns = np.nonzero((np.asarray(preview) < 200).any(axis=-1))
    assert preview.size == (640, 320)
    np.testing.assert_allclose([columns.min(), columns.max(), rows.max()], [320, 500, 300], atol=2)
    assert "jpeg" not in repr(detections)


def test_detections_without_an_image_have_no_preview():
    assert Detections.from_batch(BATCH, NAMES.get)._repr_png_() is None

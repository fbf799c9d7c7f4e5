import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from objdisc import Example, Finder, InputError
from objdisc.models.open_vocabulary.checkpoint import PretrainedCheckpoint


def test_phrase_score_is_mean_of_its_token_scores(tiny_grounding_dino, annotated_images):
    checkpoint = PretrainedCheckpoint(tiny_grounding_dino)
    image = annotated_images[0].record.read()
    processor = checkpoint.load(transformers.GroundingDinoProcessor)
    with torch.no_grad():
        inputs = processor(image, "cats. the racket on the left.", return_tensors="pt")
        output = checkpoint.load(transformers.AutoModelForZeroShotObjectDetection)(**inputs)
    token_scores = output.logits[0].sigmoid()
    phrase_scores = torch.stack([token_scores[:, 1:3].mean(dim=1), token_scores[:, 4:9].mean(dim=1)])
    expected_scores, expected_class_ids = phrase_scores.max(dim=0)

    detections = Finder("Cats", "the racket. on the left?", model=checkpoint.name, device="cpu")(image, threshold=0)

    indices = [int((expected_scores - score).abs().argmin()) for score in detections.scores]
    assert len(set(indices)) == len(detections) > 1
    np.testing.assert_allclose(detections.scores, expected_scores[indices], atol=1e-5)
    assert detections.clusters.tolist() == expected_class_ids[indices].tolist()
    x, y, width, height = output.pred_boxes[0, indices].T
    corners = torch.stack([x - width / 2, y - height / 2, x + width / 2, y + height / 2], dim=1).clamp(0, 1)
    np.testing.assert_allclose(detections.boxes, corners.numpy() * (image.size * 2), atol=0.01)


def test_long_vocabulary_is_chunked_without_truncation(tiny_grounding_dino):
    phrases = [f"{first} {second}" for first in ("a", "the", "left") for second in ("cat", "dogs", "racket")]

    finder = Finder(*phrases[:4], model=tiny_grounding_dino, device="cpu").adding(*phrases[4:])

    assert finder.names == phrases
    assert [class_id for chunk in finder.queries.chunks for class_id in chunk.class_ids] == list(range(9))
    assert max(len(chunk.token_ids) for chunk in finder.queries.chunks) <= 16
    assert finder(Image.new("RGB", (900, 2)), threshold=0).boxes[:, 3].max() <= 2


def test_query_key_matches_release_0_6(tiny_grounding_dino):
    assert Finder("cat | dogs", "the racket", model=tiny_grounding_dino).queries.compute_key() == "453e22f0a6bbfa69"


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda finder, path: finder.asking("cat " * 14), "takes 1 to 13"),
        (lambda finder, path: finder.adding(Example("cat", "cat.jpg")), "examples need OWL"),
        (lambda finder, path: finder.save(path), "needs OWL"),
    ],
)
def test_unsupported_operation_is_rejected(tiny_grounding_dino, tmp_path, operation, message):
    finder = Finder("cat", model=tiny_grounding_dino, device="cpu")

    with pytest.raises(InputError, match=message):
        operation(finder, tmp_path)

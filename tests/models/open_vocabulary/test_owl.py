import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from objdisc import Example, Finder, InputError
from objdisc.config import OWL_VIT
from objdisc.models.open_vocabulary.checkpoint import PretrainedCheckpoint
from objdisc.models.open_vocabulary.owl_encoders import MAX_BOX_COUNT
from objdisc.models.open_vocabulary.prompts import load_default_vocabulary
from objdisc.structures.boxes import compute_iou

SHAPE_PROMPTS = ["red circle", "blue square", "green gear"]


@pytest.fixture(scope="module")
def owl_vit():
    """A finder without prompts, whose real weights all tests share."""
    return Finder(device="cpu")


def compute_accuracy(finder, image, expected_names):
    """Return the fraction of objects whose best matching detection has the name that `expected_names` maps to."""
    detections = finder(image.record.path, threshold=0.05)
    annotations = [annotation for annotation in image.annotations if annotation.name in expected_names]
    match_mask = compute_iou(np.array([annotation.box for annotation in annotations]), detections.boxes) > 0.5
    return np.mean(
        [
            is_match.any() and detections.names[is_match.argmax()] == expected_names[annotation.name]
            for is_match, annotation in zip(match_mask, annotations, strict=True)
        ]
    )


@pytest.mark.parametrize("model_type", [pytest.param("owlvit", marks=pytest.mark.slow), "owlv2"])
def test_separate_encoders_match_transformers(model_type, tiny_owlv2, annotated_images, monkeypatch):
    monkeypatch.setattr("objdisc.backends.eager.prefers_bf16", lambda device: False)
    monkeypatch.setattr("objdisc.models.open_vocabulary.owl.PROMPT_TEMPLATES", ["{}"])
    is_owlv2 = model_type == "owlv2"
    checkpoint = PretrainedCheckpoint(tiny_owlv2 if is_owlv2 else OWL_VIT)
    image = annotated_images[0].record.read()
    processor = checkpoint.load(transformers.Owlv2Processor if is_owlv2 else transformers.OwlViTProcessor)
    with torch.no_grad():
        inputs = processor(text=[SHAPE_PROMPTS], images=image, return_tensors="pt")
        output = checkpoint.load(transformers.AutoModelForZeroShotObjectDetection)(**inputs)
    (expected,) = processor.post_process_grounded_object_detection(output, -1, [image.size[::-1]])
    indices = output.objectness_logits[0].topk(MAX_BOX_COUNT).indices if is_owlv2 else slice(None)

    finder = Finder(*SHAPE_PROMPTS, model=checkpoint.name, device="cpu")
    (box_embeddings,) = finder.owl_model.image_encoder.encode_images([image])
    class_scores = finder.query_embeddings.compute_class_scores(box_embeddings)
    detections = finder(image, threshold=0)

    expected_boxes = expected["boxes"][indices].numpy().clip(0, image.size * 2)
    np.testing.assert_allclose(box_embeddings.boxes, expected_boxes, atol=0.05)
    np.testing.assert_allclose(class_scores, output.logits[0, indices].sigmoid(), atol=2e-3)
    assert detections.scores[0] == pytest.approx(expected["scores"][indices].max().item(), abs=2e-3)
    assert (detections.boxes[:, 2:] > detections.boxes[:, :2]).all()
    assert (detections.boxes[:, 2:] <= image.size).all()


def test_text_prompts_detect_their_objects(owl_vit, annotated_images):
    finder = owl_vit.asking(*SHAPE_PROMPTS)

    assert compute_accuracy(finder, annotated_images[0], {"ball": "red circle", "tile": "blue square"}) == 1


@pytest.mark.slow
def test_examples_detect_their_class_in_another_image(owl_vit, annotated_images, monkeypatch):
    reduced_vocabulary = load_default_vocabulary()[::6]  # encoding all of it takes 40 s
    monkeypatch.setattr("objdisc.models.open_vocabulary.owl.load_default_vocabulary", lambda: reduced_vocabulary)
    examples = {
        annotation.name: Example(annotation.name, image.record.path, annotation.box)
        for image in annotated_images[1:]
        for annotation in image.annotations
    }

    finder = owl_vit.asking(*examples.values())

    assert compute_accuracy(finder, annotated_images[0], {name: name for name in examples}) == 1
    assert not finder(Image.new("RGB", (320, 240), "skyblue"))


@pytest.mark.slow
def test_object_in_a_panorama_is_found_once(owl_vit, shared_directory):
    detections = owl_vit.asking("smiley face")(shared_directory / "input-cases/find-on-panorama/wide.png")

    assert (compute_iou(detections.boxes, np.array([[950, 40, 1200, 290]])) > 0.8).sum() == 1


def test_adding_appends_one_query_per_synonym(owl_vit):
    original = owl_vit.asking("sofa | couch")

    extended = original.adding("lamp")

    assert original.names == ["sofa"]
    assert extended.names == ["sofa", "lamp"]
    assert extended.query_embeddings.class_ids.tolist() == [0, 0, 1]
    expected_embeddings = owl_vit.asking("sofa | couch", "lamp").query_embeddings.embeddings
    torch.testing.assert_close(extended.query_embeddings.embeddings, expected_embeddings)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("very " * 14 + "long", "has 15 tokens, and OWL takes at most 14"),
        (Example("cat", "missing.jpg"), "cannot read the example"),
    ],
)
def test_invalid_prompt_is_rejected(owl_vit, prompt, message):
    with pytest.raises(InputError, match=message):
        owl_vit.asking(prompt)

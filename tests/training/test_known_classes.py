from collections import Counter

import numpy as np
import pytest

from objdisc.data.annotations import AnnotatedImage, Annotation
from objdisc.data.formats.image_sizes import SizedImage
from objdisc.data.images import ImageRecord
from objdisc.models.known_classifier import KnownClassifier
from objdisc.structures.regions import UNKNOWN_CLASS, Regions
from objdisc.training.known_classes import fit_known_classifier, match_known_classes, select_training_indices


def make_image(*names):
    annotations = (Annotation(name, (50.0 * index, 0, 50.0 * index + 40, 40)) for index, name in enumerate(names))
    return AnnotatedImage(ImageRecord("0", "/0.jpg", 1, 1), tuple(annotations))


def make_regions(center_indices, seed):
    noise = np.random.default_rng(seed).normal(size=(len(center_indices), 32)) / 10
    return Regions(
        image_indices=np.zeros(len(noise), np.int64),
        boxes=np.zeros((len(noise), 4), np.float32),
        scores=np.full(len(noise), 0.5, np.float32),
        embeddings=(np.eye(32)[center_indices] + noise).astype(np.float16),
    )


def test_selection_is_small_and_covers_rare_classes():
    images = [make_image("person")] * 100 + [make_image("person", "dog")] * 20 + [make_image("okapi")] * 2

    indices = select_training_indices(images, images_per_class=5, seed=0)

    counts = Counter(annotation.name for index in indices for annotation in images[index].annotations)
    assert counts == {"person": 5, "dog": 5, "okapi": 2}


def test_region_takes_the_class_of_the_box_that_it_fits():
    regions = make_regions([0, 0, 0], seed=0)
    regions.boxes[:] = [[52, 0, 90, 40], [0, 0, 40, 38], [0, 0, 40, 15]]

    classes = match_known_classes(regions, [SizedImage(make_image("dog", "cat"), (100, 50))], ["cat", "dog"])

    assert classes.tolist() == [0, 1, UNKNOWN_CLASS]


@pytest.mark.parametrize("example_count", [1, 3])
def test_new_regions_are_typical_of_a_class_with_few_examples(example_count):
    center_indices = np.arange(4 * example_count) % 4
    classes = np.where(center_indices == 0, 0, UNKNOWN_CLASS)
    classifier = fit_known_classifier(make_regions(center_indices, seed=0), classes, class_count=1)

    assert (classifier.classify_regions(make_regions([0] * 20, seed=1)).prototype_z_scores > -2).all()


def test_classifier_accepts_only_the_known_classes():
    center_indices = np.arange(120) % 4
    classes = np.array([0, 2, UNKNOWN_CLASS, UNKNOWN_CLASS])[center_indices]  # class 1 has no example
    fitted = fit_known_classifier(make_regions(center_indices, seed=0), classes, class_count=3)

    known = KnownClassifier.from_tensors(fitted.to_tensors()).classify_regions(make_regions([0, 1, 2, 9], seed=1))

    assert known.classes[:2].tolist() == [0, 2]
    assert (known.probabilities[:2] > 0.9).all()
    assert known.probabilities[2] < 0.1
    assert known.prototype_z_scores[3] < -2  # an object that the labeled images do not show

"""Learning the labeled classes from the embeddings of a generator's regions."""

import random
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional as F

from objdisc.data.annotations import AnnotatedImage
from objdisc.data.formats.image_sizes import SizedImage
from objdisc.models.known_classifier import KnownClassifier, compute_classifier_inputs
from objdisc.structures.arrays import Array, group_indices
from objdisc.structures.boxes import compute_iou
from objdisc.structures.regions import UNKNOWN_CLASS, Regions

MIN_MATCH_IOU = 0.5
L2_PENALTY = 0.005
MAX_ITERATIONS = 150
MIN_SIMILARITY_STD = 0.1  # a few labeled images understate how much a class varies


def select_training_indices(images: Sequence[AnnotatedImage], images_per_class: int, seed: int) -> list[int]:
    """Return the ascending indices of a small subset that has `images_per_class` images of each class, if possible."""
    class_sets = [{annotation.name for annotation in image.annotations} for image in images]
    class_frequencies = Counter(name for names in class_sets for name in names)
    indices = random.Random(seed).sample(range(len(images)), len(images))
    # Rare classes come first, because their images often supply the frequent ones too.
    indices.sort(key=lambda index: min(map(class_frequencies.__getitem__, class_sets[index]), default=0))
    selected_counts = Counter[str]()
    selected_indices = []
    for index in indices:
        if any(selected_counts[name] < images_per_class for name in class_sets[index]):
            selected_counts.update(class_sets[index])
            selected_indices.append(index)
    return sorted(selected_indices)


def match_known_classes(regions: Regions, images: Sequence[SizedImage], class_names: Sequence[str]) -> Array:
    """Return the [R] class of the labeled box that each region fits best, or `UNKNOWN_CLASS` if it fits none."""
    index_by_name = {name: index for index, name in enumerate(class_names)}
    classes = np.full(len(regions), UNKNOWN_CLASS)
    for image_index, rows in group_indices(regions.image_indices):
        labels = images[image_index].to_exported_image(image_index, "", index_by_name)
        if labels.class_ids:
            ious = compute_iou(regions.boxes[rows], labels.boxes)
            best_classes = np.array(labels.class_ids)[ious.argmax(axis=1)]
            classes[rows] = np.where(ious.max(axis=1) >= MIN_MATCH_IOU, best_classes, UNKNOWN_CLASS)
    return classes


def fit_known_classifier(regions: Regions, classes: Array, class_count: int) -> KnownClassifier:
    """Fit a multinomial logistic regression, in which the regions of `UNKNOWN_CLASS` are the background."""
    embeddings = torch.tensor(regions.embeddings)
    mean = F.normalize(embeddings.float()).mean(dim=0)
    inputs = compute_classifier_inputs(embeddings, torch.tensor(regions.scores), mean)
    targets = torch.tensor(np.where(classes == UNKNOWN_CLASS, class_count, classes))
    weights = torch.zeros(class_count + 1, inputs.shape[1], requires_grad=True)
    biases = torch.zeros(class_count + 1, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weights, biases], max_iter=MAX_ITERATIONS, history_size=20, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(F.linear(inputs, weights, biases), targets, reduction="sum")
        loss = loss + L2_PENALTY * weights.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)

    vectors = inputs[:, :-1]
    membership = F.one_hot(targets, class_count + 1).float()  # [R, C + 1]
    vector_sums = membership.T @ vectors
    # An example is compared with the others of its class. With itself included, new regions would all look atypical.
    similarities = F.cosine_similarity(vectors, vector_sums[targets] - vectors)
    example_counts = membership.sum(dim=0).clamp(min=1)
    similarity_means = similarities @ membership / example_counts
    similarity_variances = (similarities - similarity_means[targets]).square() @ membership / example_counts
    return KnownClassifier(
        weights=weights.detach(),
        biases=biases.detach(),
        mean=mean,
        prototypes=F.normalize(vector_sums[:-1]),
        similarity_means=similarity_means[:-1],
        similarity_stds=similarity_variances[:-1].sqrt().clamp(min=MIN_SIMILARITY_STD),
    )

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from objdisc.structures.regions import UNASSIGNED, UNKNOWN_CLASS, RegressionPairs
from objdisc.training import cluster_heads
from objdisc.training.cluster_heads import fit_box_regressor, fit_logistic_classifiers, fit_margin_classifiers
from support.builders import BOX_FEATURE_DIM, REGRESSION_PAIRS_PER_REGION, make_blobs, make_known_predictions
from support.heads import make_head_inputs, make_untrained_heads


def fit_heads(fit_classifiers, inputs, cluster_ids, groups=None, known_classes=None, sample_weights=None):
    """Return the heads of all clusters, with each of `groups` fitted separately. The default is one group."""
    cluster_ids = torch.tensor(cluster_ids)
    all_ids = torch.arange(cluster_ids.max() + 1)
    centroids = F.normalize((all_ids[:, None] == cluster_ids).float() @ inputs.vectors)
    initial_heads = make_untrained_heads(centroids, known_classes)
    weights = torch.ones(len(cluster_ids), 1) if sample_weights is None else torch.tensor(sample_weights)[:, None]
    heads = initial_heads[all_ids]
    for head_indices in map(torch.tensor, groups or [all_ids.tolist()]):
        heads[head_indices] = fit_classifiers(initial_heads, head_indices, inputs, cluster_ids, weights)
    return heads


def test_margin_classifiers_do_not_depend_on_the_grouping(monkeypatch):
    embeddings, labels = make_blobs(class_count=4, size_per_class=30, noise=1)
    inputs = make_head_inputs(embeddings)
    expected = fit_heads(fit_margin_classifiers, inputs, labels)
    monkeypatch.setattr(cluster_heads, "HEAD_BATCH_SIZE", 3)

    actual = fit_heads(fit_margin_classifiers, inputs, labels, groups=[[0], [1, 2], [3]])

    torch.testing.assert_close(actual.to_tensors(), expected.to_tensors(), atol=1e-3, rtol=1e-3)


def test_margin_classifiers_are_more_accurate_than_centroids():
    embeddings, labels = make_blobs(class_count=6, size_per_class=40)
    embeddings[labels == 5] += 1.5 * embeddings[labels == 0]  # a compact cluster next to one mode of a broad one
    inputs = make_head_inputs(embeddings)
    cluster_ids = (labels == 5).astype(int)

    heads = fit_heads(fit_margin_classifiers, inputs, cluster_ids)

    classifier_accuracy = (heads.classify_by_logits(inputs)[0].numpy() == cluster_ids).mean()
    centroid_accuracy = (heads.classify_by_centroids(inputs)[0].numpy() == cluster_ids).mean()
    assert classifier_accuracy > centroid_accuracy


def test_margin_classifier_of_a_single_cluster_accepts_its_members():
    embeddings, labels = make_blobs(class_count=1, size_per_class=10)
    inputs = make_head_inputs(embeddings)

    assert fit_heads(fit_margin_classifiers, inputs, labels).compute_logits(inputs).min() > 0


def test_class_that_spans_two_clusters_keeps_its_score():
    embeddings, cluster_ids = make_blobs(class_count=2, size_per_class=60)
    cluster_ids[:30] = 2  # half of class 0
    inputs = make_head_inputs(embeddings)

    heads = fit_heads(fit_margin_classifiers, inputs, cluster_ids)

    assert heads.compute_logits(inputs)[:30, 0].sigmoid().min() > 0.9


def test_logistic_classifiers_reject_the_background_and_other_clusters():
    embeddings, labels = make_blobs(class_count=3, size_per_class=40)
    embeddings[labels == 2] += 2 * embeddings[labels == 0]  # the background resembles cluster 0
    inputs = make_head_inputs(embeddings)
    cluster_ids = np.where(labels == 2, UNASSIGNED, labels)

    heads = fit_heads(fit_logistic_classifiers, inputs, cluster_ids)

    assert (make_untrained_heads(heads.centroids).compute_logits(inputs)[labels == 2, 0] > 0).all()
    np.testing.assert_array_equal(heads.compute_logits(inputs) > 0, cluster_ids[:, None] == [0, 1])


def test_logistic_classifier_is_calibrated_to_the_sample_weights():
    inputs = make_head_inputs([[1.0, 0], [1.0, 0]])

    heads = fit_heads(fit_logistic_classifiers, inputs, [0, UNASSIGNED], sample_weights=[30.0, 10.0])

    logits = heads.compute_logits(inputs) / cluster_heads.LOGISTIC_OUTPUT_SCALE
    assert logits.sigmoid().flatten().tolist() == pytest.approx([0.75, 0.75], abs=0.01)


def test_logistic_classifier_learns_the_weight_of_its_known_class():
    known = make_known_predictions(40, classes=np.repeat([7, 3], 20), scores=np.full(40, 0.9, np.float32))
    inputs = make_head_inputs(np.ones((40, 2)), known=known)

    heads = fit_heads(fit_logistic_classifiers, inputs, np.repeat([0, 1], 20), known_classes=[7, UNKNOWN_CLASS])

    assert (heads.compute_logits(inputs)[:, 0] > 0).tolist() == [True] * 20 + [False] * 20
    assert heads.known_weights[1] == 0


def test_box_regressor_learns_a_constant_offset():
    region_count = 3000
    pairs = RegressionPairs(
        box_features=np.zeros((region_count, REGRESSION_PAIRS_PER_REGION * BOX_FEATURE_DIM), np.float16),
        box_deltas=np.tile(np.float32([1, 0, 0, 0]), (region_count, REGRESSION_PAIRS_PER_REGION)),
    )
    inputs = make_head_inputs(np.ones((region_count, 2)), regression_pairs=pairs)
    heads = make_untrained_heads(torch.eye(2))

    heads.regressors[0] = fit_box_regressor(inputs.regressor_inputs, inputs.box_deltas)

    boxes = heads.refine_boxes(make_head_inputs(np.ones((2, 2))), torch.arange(2), torch.tensor([[0.0, 0, 10, 10]] * 2))
    torch.testing.assert_close(boxes, torch.tensor([[1.0, 0, 11, 10], [0, 0, 10, 10]]), atol=0.05, rtol=0)

import numpy as np
import pytest
import torch

from objdisc.models.cluster_heads import ClusterHeads
from objdisc.structures.regions import UNKNOWN_CLASS
from support.builders import make_known_predictions
from support.heads import make_head_inputs, make_untrained_heads


def test_known_class_head_wins_a_region_that_the_generator_gives_its_class():
    known = make_known_predictions(2, classes=np.array([7, 3]), scores=np.float32([0.8, 0.8]))
    inputs = make_head_inputs([[1, 1.2], [1, 1.2]], known=known)

    head_indices, _ = make_untrained_heads(torch.eye(2), [7, UNKNOWN_CLASS]).classify_by_logits(inputs)

    assert head_indices.tolist() == [0, 1]


def test_centroid_score_is_the_region_score_times_the_clamped_similarity():
    inputs = make_head_inputs([[3, 4], [-3, -4]], scores=np.float32([0.5, 0.5]))

    head_indices, scores = make_untrained_heads(torch.eye(2)).classify_by_centroids(inputs)

    assert head_indices.tolist() == [1, 0]
    assert scores.tolist() == pytest.approx([0.4, 0])


def test_heads_accept_regions_without_the_optional_columns():
    inputs = make_head_inputs([[1, 1.2]], known=None, regression_pairs=None)
    heads = make_untrained_heads(torch.eye(2), [UNKNOWN_CLASS, 7])
    heads.regressors.fill_(1)
    boxes = torch.tensor([[0.0, 0, 10, 10]])

    torch.testing.assert_close(heads.compute_logits(inputs), inputs.vectors @ heads.weights.T + heads.biases)
    assert torch.equal(heads.refine_boxes(inputs, torch.tensor([0]), boxes), boxes)


def test_heads_round_trip_through_their_stored_keys():
    heads = make_untrained_heads(torch.eye(2))

    tensors = heads.to_tensors()

    assert tensors.keys() == {"known_classes", "centroids", "weights", "known_weights", "biases", "regressors"}
    torch.testing.assert_close(vars(ClusterHeads.from_tensors(tensors, torch.device("cpu"))), vars(heads))

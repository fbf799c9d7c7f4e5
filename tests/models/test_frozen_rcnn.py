from importlib.resources import files

import pytest
import safetensors.torch
import torch
from torchvision.ops import box_iou

from objdisc.models.proposal_generators.base import TrainingSample
from objdisc.models.proposal_generators.frozen_rcnn.network import FrozenBackboneRCNN
from objdisc.models.proposal_generators.frozen_rcnn.postprocessing import (
    REGRESSION_PAIRS_PER_REGION,
    sample_regression_pairs,
    select_class_agnostic,
    select_class_aware,
)
from objdisc.models.proposal_generators.frozen_rcnn.roi_head import BOX_FEATURE_DIM
from objdisc.ops.boxes import decode_boxes

CHANNELS = [16, 16, 16]
PRETRAINED_CHANNELS = [384, 384, 384]
TRAINING_STEPS = 120
# Classes 0 and 1 are known.
NOVEL_CLASS = 2
BACKGROUND = 3
CLASS_FEATURES = torch.randn(4, 48, generator=torch.Generator().manual_seed(0))


def make_sample(classes):
    """Return a 12 x 16 grid of features with one object in each half."""
    features = CLASS_FEATURES[BACKGROUND] + 0.3 * torch.randn(12, 16, 48)
    boxes = []
    for half, class_index in enumerate(classes):
        x, y, width, height = (torch.randint(3, (4,)) + torch.tensor([8 * half, 2, 3, 3])).tolist()
        features[y : y + height, x : x + width] += CLASS_FEATURES[class_index] - CLASS_FEATURES[BACKGROUND]
        boxes.append([x, y, x + width, y + height])
    return TrainingSample(features, torch.tensor(boxes).float(), torch.tensor(classes))


def read_pretrained_tensors(name):
    return safetensors.torch.load((files("objdisc.models") / "pretrained" / f"{name}.safetensors").read_bytes())


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(1)


@pytest.fixture(scope="module")
def trained_network():
    torch.manual_seed(0)
    network = FrozenBackboneRCNN(CHANNELS, class_count=2)
    optimizer = torch.optim.AdamW(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.5e-3, total_steps=TRAINING_STEPS, pct_start=0.1)
    for step in range(TRAINING_STEPS):
        optimizer.zero_grad()
        sum(network([make_sample([step % 2, 1 - step % 2])]).values()).backward()
        optimizer.step()
        scheduler.step()
    network.fit_prototypes(make_sample([0, 1]) for _ in range(10))
    return network.requires_grad_(False)


@pytest.mark.parametrize("name", ["general", "challenge"])
def test_pretrained_checkpoint_round_trips(name):
    expected = read_pretrained_tensors(name)

    actual = FrozenBackboneRCNN.from_tensors(expected, PRETRAINED_CHANNELS).to_tensors()

    assert actual.keys() == expected.keys()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_stored_keys_of_equal_shape_load_into_matching_attributes():
    tensors = read_pretrained_tensors("general")

    network = FrozenBackboneRCNN.from_tensors(tensors, PRETRAINED_CHANNELS)

    assert torch.equal(network.class_prototypes.similarity_means, tensors["prototypes.means"])
    assert torch.equal(network.class_prototypes.similarity_stds, tensors["prototypes.spreads"])


@pytest.mark.parametrize("key", ["rpn.head.cls_logits.bias", "projection_2.bias"])
def test_from_tensors_rejects_unmapped_key(key):
    tensors = read_pretrained_tensors("general") | {key: torch.zeros(1)}
    with pytest.raises(ValueError, match=f"unknown tensor key '{key}'"):
        FrozenBackboneRCNN.from_tensors(tensors, PRETRAINED_CHANNELS)


def test_to_tensors_rejects_unmapped_attribute():
    network = FrozenBackboneRCNN(CHANNELS, class_count=2)
    network.roi_head.mask_head = torch.nn.Linear(1, 1)
    with pytest.raises(ValueError, match=r"unknown tensor key 'roi_head\.mask_head\.weight'"):
        network.to_tensors()


def test_forward_averages_losses_over_samples():
    network = FrozenBackboneRCNN(CHANNELS, class_count=2)
    labeled = make_sample([0, 1])
    samples = [labeled, TrainingSample(labeled.features, labeled.boxes[:1], None)]
    torch.manual_seed(0)
    first, second = (network.compute_losses(sample.features, sample.boxes, sample.classes) for sample in samples)

    torch.manual_seed(0)
    losses = network(samples)

    assert list(losses) == ["roi", "rpn"]
    torch.testing.assert_close(losses, {name: (first[name] + second[name]) / 2 for name in first})


def test_trained_network_detects_known_and_novel_objects(trained_network):
    sample = make_sample([1, NOVEL_CLASS])
    proposals = trained_network.refine_proposals(sample.features)

    selected = select_class_agnostic(proposals, count=2, nms_iou_threshold=0.35)

    ious, matches = box_iou(sample.boxes, proposals.boxes[selected.indices]).max(dim=1)
    assert ious.min() > 0.6
    assert selected.known_classes[matches[0]] == 1
    known_z_score, novel_z_score = proposals.prototype_z_scores[selected.indices[matches]].amax(dim=1)
    assert known_z_score > -3 > novel_z_score


def test_class_agnostic_selection_is_sorted_without_overlaps(trained_network):
    proposals = trained_network.refine_proposals(make_sample([0, 1]).features)

    selected = select_class_agnostic(proposals, count=10, nms_iou_threshold=0.35)

    boxes = proposals.boxes[selected.indices[selected.scores >= 0]]
    assert box_iou(boxes, boxes).triu(1).max() <= 0.35
    assert selected.scores.tolist() == sorted(selected.scores.tolist(), reverse=True)


def test_class_aware_selection_returns_each_known_class(trained_network):
    proposals = trained_network.refine_proposals(make_sample([0, 1]).features)
    assert set(select_class_aware(proposals, count=2).known_classes.tolist()) == {0, 1}


def test_regression_pairs_decode_to_selected_box(trained_network):
    proposals = trained_network.refine_proposals(make_sample([0, 1]).features)
    indices = select_class_agnostic(proposals, count=2, nms_iou_threshold=0.35).indices

    box_features, box_deltas = sample_regression_pairs(proposals, indices)

    # The source of each pair is the proposal that has its features.
    pair_features = box_features.reshape(2, REGRESSION_PAIRS_PER_REGION, 1, BOX_FEATURE_DIM)
    source_indices = (pair_features - proposals.box_features).abs().sum(dim=-1).argmin(dim=-1)
    assert source_indices[:, 0].tolist() == indices.tolist()
    assert (source_indices[:, -1] != indices).all()
    decoded_boxes = decode_boxes(proposals.boxes[source_indices], box_deltas.reshape(2, -1, 4))
    torch.testing.assert_close(decoded_boxes, proposals.boxes[indices, None].expand_as(decoded_boxes))


@pytest.mark.parametrize("grid_size", [(1, 1), (1, 40), (40, 2)])
def test_narrow_grid_gives_finite_boxes(trained_network, grid_size):
    assert trained_network.refine_proposals(torch.randn(*grid_size, 48)).boxes.isfinite().all()

"""Fitting cluster heads.

A head is fitted against the other heads' initial weights, never against their trained ones. Any group of clusters can
therefore be trained alone, and all heads share one score scale.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from objdisc.models.cluster_heads import INITIAL_BIAS, ClusterHeads, HeadInputs

MARGIN_STEP_COUNT = 30
MARGIN_LEARNING_RATE = 0.03
MARGIN_L2_PENALTY = 0.5
MARGIN_LOGIT_SCALE = 2.0
LOGISTIC_INITIAL_SCALE = 15.0
LOGISTIC_MAX_ITERATIONS = 60
LOGISTIC_L2_PENALTY = 0.1
LOGISTIC_OUTPUT_SCALE = 2  # a teacher's classes deserve more weight in a detection's score than discovered clusters
RIDGE_PENALTY = 3000.0
HEAD_BATCH_SIZE = 256


def fit_margin_classifiers(
    heads: ClusterHeads, head_indices: Tensor, inputs: HeadInputs, cluster_ids: Tensor, sample_weights: Tensor
) -> ClusterHeads:
    """Fit classifiers with a logistic loss on their margin over the best other head.

    Only clustered regions are examples, so an undiscovered object is never taught as background. Clusters are impure,
    so each classifier is regularized towards its initial weights.

    Args:
        heads: the initial heads of all clusters.
        head_indices: [K] the heads to fit.
        cluster_ids: [R] each example's cluster.
        sample_weights: [R, 1] or [R, K], the number of regions that each example represents.

    Returns:
        The K fitted heads.
    """
    initial = heads[head_indices]
    is_member = cluster_ids[:, None] == head_indices  # [R, K]
    top_logits, top_indices = _find_top_two_heads(heads, inputs)
    best_other_logits = torch.where(top_indices[:, :1] == head_indices, top_logits[:, 1:], top_logits[:, :1])
    initial_margins = initial.compute_logits(inputs) - best_other_logits
    loss_weights = inputs.scores[:, None] * sample_weights
    loss_weights = loss_weights / (loss_weights * is_member).sum(dim=0).clamp(min=1e-6)

    weight_deltas = torch.zeros_like(initial.weights, requires_grad=True)
    optimizer = torch.optim.Adam([weight_deltas], MARGIN_LEARNING_RATE)
    for _ in range(MARGIN_STEP_COUNT):
        logits = MARGIN_LOGIT_SCALE * (initial_margins + inputs.vectors @ weight_deltas.T)
        loss = F.binary_cross_entropy_with_logits(logits, is_member.float(), loss_weights, reduction="sum")
        optimizer.zero_grad()
        (loss + MARGIN_L2_PENALTY * weight_deltas.square().sum()).backward()
        optimizer.step()
    return replace(initial, weights=initial.weights + weight_deltas.detach())


def fit_logistic_classifiers(
    heads: ClusterHeads, head_indices: Tensor, inputs: HeadInputs, cluster_ids: Tensor, sample_weights: Tensor
) -> ClusterHeads:
    """Fit one-versus-rest logistic regressions, for a teacher's clusters, which are pure and have a background.

    The arguments are those of `fit_margin_classifiers`.
    """
    initial = heads[head_indices]
    targets = (cluster_ids[:, None] == head_indices).float()
    weight_deltas = torch.zeros_like(initial.weights, requires_grad=True)
    known_weights = torch.zeros_like(initial.known_weights, requires_grad=True)
    bias_deltas = torch.zeros_like(initial.biases, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight_deltas, known_weights, bias_deltas],
        max_iter=LOGISTIC_MAX_ITERATIONS,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def get_current_heads() -> ClusterHeads:
        weights = LOGISTIC_INITIAL_SCALE * initial.centroids + weight_deltas
        return replace(initial, weights=weights, known_weights=known_weights, biases=initial.biases + bias_deltas)

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = get_current_heads().compute_logits(inputs)
        loss: Tensor = F.binary_cross_entropy_with_logits(logits, targets, sample_weights, reduction="sum")
        loss = loss + LOGISTIC_L2_PENALTY * (weight_deltas.square().sum() + known_weights.square().sum())
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    fitted = get_current_heads()
    return replace(
        initial,
        weights=LOGISTIC_OUTPUT_SCALE * fitted.weights.detach(),
        known_weights=LOGISTIC_OUTPUT_SCALE * fitted.known_weights.detach(),
        biases=LOGISTIC_OUTPUT_SCALE * fitted.biases.detach(),
    )


def fit_box_regressor(regressor_inputs: Tensor, box_deltas: Tensor) -> Tensor:
    """Return the [F + 1, 4] ridge regression, as in R-CNN, from [R, P, F + 1] inputs to [R, P, 4] deltas."""
    inputs = regressor_inputs.flatten(0, 1)
    penalty = RIDGE_PENALTY * torch.eye(inputs.shape[1], device=inputs.device)
    solution: Tensor = torch.linalg.solve(inputs.T @ inputs + penalty, inputs.T @ box_deltas.flatten(0, 1))
    return solution


def _find_top_two_heads(heads: ClusterHeads, inputs: HeadInputs) -> tuple[Tensor, Tensor]:
    """Return each region's two highest logits and their heads, as [R, 2] each. Index -1 is a constant background."""
    top_logits = inputs.scores.new_tensor([INITIAL_BIAS, -torch.inf]).expand(len(inputs.scores), 2)
    top_indices = torch.full_like(top_logits, -1, dtype=torch.long)
    for indices in torch.arange(len(heads), device=top_logits.device).split(HEAD_BATCH_SIZE):
        top_logits, columns = torch.cat([top_logits, heads[indices].compute_logits(inputs)], dim=1).topk(2)
        top_indices = torch.where(columns < 2, top_indices.gather(1, columns.clamp(max=1)), columns - 2 + indices[0])
    return top_logits, top_indices

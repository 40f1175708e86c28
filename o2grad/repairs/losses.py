"""Repairs of the losses of `torch.nn` that have no second derivative."""

import torch
import torch.nn.functional as F
from torch import Tensor

from o2grad import internals
from o2grad.internals import Node, saved
from o2grad.repairs.repair import Repair, of_saved

# The log-probability of what cannot happen. It is finite, so that no derivative is NaN.
IMPOSSIBLE = -1e30
# reduction="mean", as a node saves it.
_MEAN = 1


def _reduced(node: Node, losses: Tensor) -> Tensor:
    if reduction := saved(node, "reduction"):
        losses = losses.mean() if reduction == _MEAN else losses.sum()
    return losses.reshape(internals.output_type(node, 0).shape)


def multi_margin(node: Node) -> Repair:
    """`multi_margin_loss` as a hinge for each class but the target."""
    target, weight = saved(node, "target").reshape(-1, 1).clone(), saved(node, "weight")

    def loss(x: Tensor) -> Tensor:
        x = x.reshape(len(target), -1)
        violations = (saved(node, "margin") - x.gather(1, target) + x).relu().scatter(1, target, 0)
        terms = violations if saved(node, "p") == 1 else violations.square()
        return _reduced(node, (terms if weight is None else terms * weight[target]).mean(1))

    return of_saved(node, loss, "self")


def multilabel_margin(node: Node) -> Repair:
    """`multilabel_margin_loss` as a hinge for each pair of a target and another class."""
    target = torch.atleast_2d(saved(node, "target"))
    listed = (target >= 0).cummin(1).values
    others = saved(node, "is_target").reshape(target.shape) == 0

    def loss(x: Tensor) -> Tensor:
        x = x.reshape(target.shape)
        violations = (1 - x.gather(1, target * listed)[:, :, None] + x[:, None]).relu()
        return _reduced(node, (violations * (listed[:, :, None] & others[:, None])).sum(1).mean(1))

    return of_saved(node, loss, "self")


def _log_sum_exp(terms: list[Tensor]) -> Tensor:
    stacked = torch.stack(terms, -1)
    largest = stacked.detach().amax(-1, keepdim=True)
    return (stacked - largest).exp().sum(-1).log() + largest[..., 0]


def ctc(node: Node) -> Repair:
    """`ctc_loss` as its forward recursion, over each target with blanks around its labels."""
    targets, blank = saved(node, "targets").long(), saved(node, "blank")
    device = internals.output_type(node, 0).device
    steps, lengths = (
        torch.as_tensor(saved(node, name), device=device).long().flatten()
        for name in ("input_lengths", "target_lengths")
    )
    used = torch.arange(int(lengths.max()), device=device) < lengths[:, None]
    labels = torch.full((len(lengths), 2 * used.shape[1] + 1), blank, device=device)
    targets = targets.to(device)
    labels[:, 1::2][used] = targets if targets.ndim == 1 else targets[:, : used.shape[1]][used]
    no_skip = labels == F.pad(labels, (2, 0), value=blank)[:, :-2]
    ends = 2 * lengths[:, None]

    def shifted(alpha: Tensor, count: int) -> Tensor:
        return F.pad(alpha, (count, 0), value=IMPOSSIBLE)[:, :-count]

    def loss(log_probs: Tensor) -> Tensor:
        emitted = log_probs.gather(2, labels.expand(len(log_probs), -1, -1)).clamp_min(IMPOSSIBLE)
        alpha = torch.full_like(emitted[0], IMPOSSIBLE)
        alpha[:, 0] = 0
        for step, emission in enumerate(emitted.unbind()[: int(steps.max())]):
            skipped = shifted(alpha, 2).masked_fill(no_skip, IMPOSSIBLE)
            advanced = _log_sum_exp([alpha, shifted(alpha, 1), skipped]) + emission
            alpha = torch.where(step < steps[:, None], advanced, alpha)
        return -_log_sum_exp([alpha.gather(1, ends), shifted(alpha, 1).gather(1, ends)])[:, 0]

    return of_saved(node, loss, "log_probs")

"""Repairs of the losses of `torch.nn` whose second derivative is missing, or loses its digits."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from o2grad import internals
from o2grad.internals import Node, saved
from o2grad.repairs.expansion import quadratic, undefined_at
from o2grad.repairs.repair import Repair, of_saved

# The log-probability of what cannot happen. It is finite, so that no derivative is NaN.
IMPOSSIBLE = -1e30
# Where `binary_cross_entropy` clamps its logarithms.
_LEAST_LOGARITHM = -100
# reduction="mean", as a node saves it.
_MEAN = 1


def _reduced(node: Node, losses: Tensor) -> Tensor:
    if reduction := saved(node, "reduction"):
        losses = losses.mean() if reduction == _MEAN else losses.sum()
    return losses.reshape(internals.output_type(node, 0).shape)


def regression(loss: Callable[..., Tensor], options: tuple[str, ...], node: Node) -> Repair | None:
    """An entrywise `loss` without its NaN entries, which a finite loss has discarded.

    `options` names the arguments of `loss` that the node has saved.
    """
    if saved(node, "reduction"):
        return None
    if not (unused := saved(node, "self").isnan() | saved(node, "target").isnan()).any():
        return None
    given = {name: saved(node, name) for name in options}

    def restated(*pair: Tensor) -> Tensor:
        return loss(*(each.masked_fill(unused, 0) for each in pair), reduction="none", **given)

    return of_saved(node, restated, "self", "target")


def binary_cross_entropy(node: Node) -> Repair:
    """PyTorch's formulas add 1e-12 to ``p (1 - p)``, and cancel where a prediction is confident."""
    p, target = _prediction_and_target(node)
    sides = torch.stack([p, 1 - p])
    # The loss clamps the logarithm of zero, so it is level there.
    rates = sides.reciprocal().masked_fill_(sides < torch.finfo(p.dtype).tiny, 0)
    shares = torch.stack([target, 1 - target])
    slope = shares[1] * rates[1] - shares[0] * rates[0]
    unit = torch.hypot(*shares.sqrt() * rates)

    def by_target() -> tuple[Tensor, Tensor]:
        logarithms = torch.stack([p.log(), (-p).log1p()]).clamp_min(_LEAST_LOGARITHM)
        return logarithms[1] - logarithms[0], -rates.sum(0)

    return _expanded_loss(node, [slope, torch.ones_like(p), unit], by_target)


def binary_cross_entropy_with_logits(node: Node) -> Repair:
    """PyTorch's formulas have ``1 - sigmoid(x)``, which is zero in float32 from ``x = 17`` on."""
    x, target = _prediction_and_target(node)
    gain = 1 if (given := saved(node, "pos_weight")) is None else given.to(x)
    yes, no = x.sigmoid(), (-x).sigmoid()
    slope = (1 - target) * yes - gain * target * no
    curvature = (1 - target + gain * target) * yes * no

    def by_target() -> tuple[Tensor, Tensor]:
        return F.logsigmoid(-x) - gain * F.logsigmoid(x), -yes - gain * no

    return _expanded_loss(node, [slope, curvature], by_target)


def _prediction_and_target(node: Node) -> tuple[Tensor, Tensor]:
    _, dtype, device = internals.output_type(node, 0)
    prediction, target = (
        saved(node, name).detach().to(device, dtype) for name in ("self", "target")
    )
    # A finite loss has discarded the entries that are NaN, so any value will do for them.
    unused = prediction.isnan() | target.isnan()
    return prediction.masked_fill(unused, 0.5), target.masked_fill(unused, 0.5)


def _expanded_loss(
    node: Node, derivatives: list[Tensor], by_target: Callable[[], tuple[Tensor, Tensor]]
) -> Repair:
    """A weighted, entrywise loss that is linear in its target.

    `derivatives` are the `quadratic`'s, by the prediction. `by_target` gives the slope by the
    target, and the mixed derivative.
    """
    weight, is_learned = saved(node, "weight"), node.next_functions[1][0] is not None

    def loss(change: Tensor, target_change: Tensor) -> Tensor:
        change, target_change = change.to(derivatives[0]), target_change.to(derivatives[0])
        losses = quadratic(change, *derivatives)
        if is_learned:
            slope, mixed = by_target()
            losses = losses + target_change * (slope + change * mixed)
            if (steep := slope.isinf()).any():
                losses = losses + undefined_at(steep, target_change)
        return _reduced(node, losses if weight is None else losses * weight.to(losses))

    zeros = [torch.zeros_like(saved(node, name)) for name in ("self", "target")]
    return Repair(loss, zeros, node.next_functions)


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

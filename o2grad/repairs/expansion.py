"""Repairs as Taylor expansions. A read needs no more than two derivatives of each node."""

from collections.abc import Callable

import torch
from torch import Tensor

from o2grad.graph import marks
from o2grad.internals import Node, saved
from o2grad.repairs.repair import Repair


def undefined_at(entries: Tensor, zeros: Tensor) -> Tensor:
    """A term with no slope and infinite curvature, so that a read raises if these entries move.

    `zeros` is a varying tensor whose value at those entries is zero.
    """
    return _marked_power(entries, zeros, 1.5, marks.CONE)


def jump_at(entries: Tensor, zeros: Tensor) -> Tensor:
    """Like `undefined_at`, but a read raises however slowly the entries move, if it uses them."""
    return _marked_power(entries, zeros, 0.5, marks.JUMP)


def _marked_power(entries: Tensor, zeros: Tensor, exponent: float, mark: str) -> Tensor:
    power = zeros.masked_fill(~entries, 1).pow(exponent)
    if power.grad_fn is not None:
        node: Node = power.grad_fn
        node.metadata[mark] = True
    return power.masked_fill(~entries, 0)


def quadratic(
    change: Tensor, slope: Tensor, curvature: Tensor, unit: Tensor | None = None
) -> Tensor:
    """The entrywise function of `change`, a varying zero, that has these two derivatives.

    With `unit`, the second is ``curvature · unit²``, which need not fit in the dtype.
    """
    scaled = change if unit is None else change * unit
    result = change * slope + scaled.square() * (curvature / 2)
    finite = slope.isfinite() & curvature.isfinite()
    return result if finite.all() else result + undefined_at(~finite, change)


def expanded(node: Node, function: Callable[[Tensor], Tensor]) -> Repair:
    """An entrywise `function` of the node's input. A sweep pays only for a square."""
    x = saved(node, "self").detach().clone().requires_grad_()
    with torch.enable_grad():
        (slope,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x)
    derivatives = [slope.detach(), curvature]
    return Repair(quadratic, [torch.zeros_like(x), *derivatives], node.next_functions)

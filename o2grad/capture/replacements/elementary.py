"""Smooth functions whose own second derivative overflows, and one that has none."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from o2grad.capture.replacements.replacement import Replacement, Replacer, of_saved
from o2grad.internals import Node, saved


def log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    """The choice of the larger is a constant, so this is smooth where the two are equal."""
    a, b = torch.broadcast_tensors(a, b)
    first = a.real >= b.real
    high, low = torch.where(first, a, b), torch.where(first, b, a)
    return high + (low - high).masked_fill(high.isinf(), -torch.inf).exp().log1p()


def _log_add_exp(unit: float, node: Node) -> Replacement:
    return of_saved(node, lambda a, b: log_add_exp(a * unit, b * unit) / unit, "self", "other")


def _log_cumsum_exp(node: Node) -> Replacement:
    axis = saved(node, "dim")

    def scan(x: Tensor) -> Tensor:
        sums, stride = torch.atleast_1d(x).movedim(axis, 0), 1
        while stride < len(sums):
            sums = torch.cat([sums[:stride], log_add_exp(sums[stride:], sums[:-stride])])
            stride *= 2
        return sums.movedim(0, axis).reshape(x.shape)

    return of_saved(node, scan, "self")


def _mish(node: Node) -> Replacement | None:
    if not (saved(node, "self") > 20).any():
        return None
    return of_saved(node, lambda x: x * F.softplus(x).tanh(), "self")


def hardsigmoid(node: Node) -> Replacement:
    return of_saved(node, lambda x: F.hardtanh(x, -3, 3) / 6 + 0.5, "self")


REPLACERS: dict[str, Replacer] = {
    "LogaddexpBackward0": partial(_log_add_exp, 1),
    "Logaddexp2Backward0": partial(_log_add_exp, math.log(2)),
    "LogcumsumexpBackward0": _log_cumsum_exp,
    "MishBackward0": _mish,
}

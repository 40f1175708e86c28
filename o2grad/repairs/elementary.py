"""Smooth functions whose own second derivative overflows, and one that has none."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from o2grad.internals import Node, output_type, saved
from o2grad.repairs.repair import Repair, RepairRule, of_saved


def log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    """The choice of the larger is a constant, so this is smooth where the two are equal."""
    a, b = torch.broadcast_tensors(a, b)
    first = a.real >= b.real
    high, low = torch.where(first, a, b), torch.where(first, b, a)
    return high + (low - high).masked_fill(high.isinf(), -torch.inf).exp().log1p()


def _log_add_exp(unit: float, node: Node) -> Repair:
    return of_saved(node, lambda a, b: log_add_exp(a * unit, b * unit) / unit, "self", "other")


def _log_cumsum_exp(node: Node) -> Repair:
    axis = saved(node, "dim")

    def scan(x: Tensor) -> Tensor:
        sums, stride = torch.atleast_1d(x).movedim(axis, 0), 1
        while stride < len(sums):
            sums = torch.cat([sums[:stride], log_add_exp(sums[stride:], sums[:-stride])])
            stride *= 2
        return sums.movedim(0, axis).reshape(x.shape)

    return of_saved(node, scan, "self")


def _mish(node: Node) -> Repair | None:
    if not (saved(node, "self") > 20).any():
        return None
    return of_saved(node, lambda x: x * F.softplus(x).tanh(), "self")


def hard_sigmoid(x: Tensor) -> Tensor:
    return F.hardtanh(x, -3, 3) / 6 + 0.5


def _hardsigmoid(node: Node) -> Repair | None:
    """A read has a rule for it, but PyTorch's slope is 1/6 rounded to float32."""
    wide = output_type(node, 0).dtype == torch.float64
    return of_saved(node, hard_sigmoid, "self") if wide else None


REPAIRS: dict[str, RepairRule] = {
    "LogaddexpBackward0": partial(_log_add_exp, 1),
    "Logaddexp2Backward0": partial(_log_add_exp, math.log(2)),
    "LogcumsumexpBackward0": _log_cumsum_exp,
    "HardsigmoidBackward0": _hardsigmoid,
    "MishBackward0": _mish,
}

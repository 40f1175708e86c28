"""Repairs of smooth functions whose second derivative overflows, and of `hardsigmoid`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from o2grad.internals import Node, output_type, saved
from o2grad.repairs.distances import along
from o2grad.repairs.repair import Repair, of_saved


def _stable_logaddexp(a: Tensor, b: Tensor) -> Tensor:
    """`logaddexp`, with the choice of the larger held constant to be smooth at ties."""
    a, b = torch.broadcast_tensors(a, b)
    first = a.real >= b.real
    high, low = torch.where(first, a, b), torch.where(first, b, a)
    return high + (low - high).masked_fill(high.isinf(), -torch.inf).exp().log1p()


def logaddexp(unit: float, node: Node) -> Repair:
    """`logaddexp` to the base whose natural logarithm is `unit`."""
    return of_saved(
        node, lambda a, b: _stable_logaddexp(a * unit, b * unit) / unit, "self", "other"
    )


def logcumsumexp(node: Node) -> Repair:
    """A prefix scan of `logaddexp`, in a logarithmic number of steps."""
    axis = saved(node, "dim")

    def scan(x: Tensor) -> Tensor:
        sums, stride = torch.atleast_1d(x).movedim(axis, 0), 1
        while stride < len(sums):
            sums = torch.cat([sums[:stride], _stable_logaddexp(sums[stride:], sums[:-stride])])
            stride *= 2
        return sums.movedim(0, axis).reshape(x.shape)

    return of_saved(node, scan, "self")


def logsumexp(node: Node) -> Repair | None:
    """The largest entry less its `log_softmax`, whose rule keeps the digits of a confident net."""
    if (value := saved(node, "self")).is_complex() or not value.numel():
        return None
    axes, shape = saved(node, "dim"), output_type(node, 0).shape

    def of_rows(rows: Tensor) -> Tensor:
        largest = torch.zeros_like(rows).scatter_(-1, rows.argmax(-1, keepdim=True), 1)
        return ((rows - rows.log_softmax(-1)) * largest).sum(-1)

    return of_saved(node, lambda x: along(axes, of_rows, x).reshape(shape), "self")


def mish(node: Node) -> Repair | None:
    """`mish`, if an input is large enough for PyTorch's formula to overflow."""
    if not (saved(node, "self") > 20).any():
        return None
    return of_saved(node, lambda x: x * F.softplus(x).tanh(), "self")


def glu(node: Node) -> Repair | None:
    """`glu` as a product, if an input is NaN, since the rules for its parts pass over those."""
    if not saved(node, "self").isnan().any():
        return None
    axis = saved(node, "dim")

    def gated(x: Tensor) -> Tensor:
        values, gates = x.chunk(2, axis)
        return values * gates.sigmoid()

    return of_saved(node, gated, "self")


def plain_hardsigmoid(x: Tensor) -> Tensor:
    return F.hardtanh(x, -3, 3) / 6 + 0.5


def hardsigmoid(node: Node) -> Repair:
    """`hardsigmoid` as a clamp, since PyTorch's own has no second derivative."""
    return of_saved(node, plain_hardsigmoid, "self")


def hardsigmoid_in_float64(node: Node) -> Repair | None:
    """`hardsigmoid` in float64, where its rule would take PyTorch's slope: 1/6 in float32."""
    return hardsigmoid(node) if output_type(node, 0).dtype == torch.float64 else None

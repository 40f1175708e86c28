"""Repairs of special functions, whose derivative formulas cancel near zero or in a tail."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from o2grad.internals import Node, saved
from o2grad.repairs.expansion import expanded
from o2grad.repairs.repair import Repair, of_saved

Function = Callable[[Tensor], Tensor]

# With these, each series and fraction below reaches the precision of float64.
NEAR_ZERO, TERMS = 0.25, 10
FAR_OUT, DEPTH = 3.0, 60


@dataclass(frozen=True)
class Patched:
    """A function that is computed as `patch` between two bounds, and by PyTorch elsewhere."""

    function: Function
    patch: Function
    low: float
    high: float

    def __call__(self, input: Tensor) -> Tensor:
        if not (x := input).is_floating_point():
            return self.function(x)
        inside = self._covers(x)
        # Each branch gets a harmless value where the other is taken, so that no gradient is NaN.
        patch = self.patch(x.masked_fill(~inside, self.low if self.low > 0 else self.high))
        return torch.where(inside, patch, self.function(x.masked_fill(inside, 1)))

    def in_read(self, node: Node) -> Repair | None:
        return expanded(node, self) if self._is_needed(node) else None

    def live(self, node: Node) -> Repair | None:
        return of_saved(node, self, "self") if self._is_needed(node) else None

    def _is_needed(self, node: Node) -> bool:
        x = saved(node, "self")
        return x.is_floating_point() and bool(self._covers(x).any())

    def _covers(self, x: Tensor) -> Tensor:
        return (self.low < x) & (x < self.high)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    result = torch.zeros_like(x)
    for coefficient in reversed(coefficients):
        result = result * x + coefficient
    return result


def _sinc(x: Tensor) -> Tensor:
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(TERMS)]
    return _polynomial((math.pi * x).square(), series)


def _i1(x: Tensor) -> Tensor:
    series = [1 / (math.factorial(k) * math.factorial(k + 1)) for k in range(TERMS)]
    return x / 2 * _polynomial((x / 2).square(), series)


def _hazard(x: Tensor) -> Tensor:
    """The normal density over the probability beyond `x`, as Laplace's continued fraction."""
    result = x
    for k in range(DEPTH, 0, -1):
        result = x + k / result
    return result


def _log_ndtr(x: Tensor) -> Tensor:
    return -(x.square() + math.log(2 * math.pi)) / 2 - _hazard(-x).log()


def _erfcx(x: Tensor) -> Tensor:
    return math.sqrt(2 / math.pi) / _hazard(math.sqrt(2) * x)


_AROUND_ZERO = (-NEAR_ZERO, NEAR_ZERO)
PATCHED = {
    "SincBackward0": Patched(torch.sinc, _sinc, *_AROUND_ZERO),
    "SpecialI1Backward0": Patched(torch.special.i1, _i1, *_AROUND_ZERO),
    "SpecialI1EBackward0": Patched(
        torch.special.i1e, lambda x: _i1(x) * (-x.abs()).exp(), *_AROUND_ZERO
    ),
    "SpecialLogNdtrBackward0": Patched(torch.special.log_ndtr, _log_ndtr, -math.inf, -FAR_OUT),
    "SpecialErfcxBackward0": Patched(torch.special.erfcx, _erfcx, FAR_OUT, math.inf),
}

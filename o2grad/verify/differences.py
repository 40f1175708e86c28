"""Judging a derivative by finite differences, without taking their own errors for a fault."""

from collections.abc import Callable, Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from o2grad.linalg.wide import wide_norm

K = TypeVar("K", bound=Hashable)

# An error counts if it is this many times the uncertainty of the differences themselves.
MARGIN = 10


class Precision(NamedTuple):
    """For one dtype: its machine epsilon, the steps to try, and the relative error allowed."""

    epsilon: float
    steps: tuple[float, ...]
    tolerance: float

    @staticmethod
    def of(dtype: torch.dtype) -> "Precision":
        epsilon = torch.finfo(dtype).eps
        if dtype == torch.float64:
            return Precision(epsilon, (1e-6, 1e-7, 1e-8, 1e-9), 1e-5)
        return Precision(epsilon, (1e-3, 1e-4), 1e-2)


class Verdicts(NamedTuple, Generic[K]):
    """The parts found right and wrong. Any other has a kink, or too much rounding, at each step."""

    right: set[K]
    wrong: dict[K, float]
    """Each with its relative error."""


def judge(
    function: Callable[[float], Tensor | None],
    value: Tensor,
    claimed: Tensor,
    parts: Mapping[K, slice],
    precision: Precision,
    unit: float,
) -> Verdicts[K]:
    """Whether each part of `claimed` is the derivative of `function` at zero, where it is `value`.

    A part is right if the central difference matches it at any step. It is wrong only if it
    matches at none, while both sides and two steps agree on something else: a kink or rounding
    would set those apart. Errors far below `unit` do not count.
    """
    verdicts: Verdicts[K] = Verdicts(set(), {})
    least = dict.fromkeys(parts, torch.inf)
    previous: tuple[Tensor, Tensor] | None = None
    for step in precision.steps:
        above, below = function(step), function(-step)
        if above is None or below is None:
            continue
        central, spread = (above - below) / (2 * step), (above + below - 2 * value) / step
        for key, span in parts.items():
            error = _norm(central[span] - claimed[span])
            size = max(_norm(central[span]), _norm(claimed[span]), unit)
            least[key] = min(least[key], error)
            if error <= precision.tolerance * size:
                verdicts.right.add(key)
            elif previous:
                doubts = (spread[span], previous[1][span], central[span] - previous[0][span])
                rounding = precision.epsilon * _norm(value[span]) / step
                if least[key] > MARGIN * max(rounding, *map(_norm, doubts)):
                    verdicts.wrong[key] = error / size
        if len(verdicts.right) == len(parts):
            break
        previous = central, spread
    for key in verdicts.right:
        verdicts.wrong.pop(key, None)
    return verdicts


def _norm(values: Tensor) -> float:
    return float(wide_norm(values))

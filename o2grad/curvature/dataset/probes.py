"""Trying a criterion on two batches, apart and joined, to see how it combines them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from o2grad import internals
from o2grad.errors import O2Error

Criterion = Callable[[Any, Any], Any]
Pair = tuple[Any, Any]
"""A batch's output and its target."""


def unsplittable(finding: str) -> O2Error:
    return O2Error(
        "hessian_over() needs a criterion that is a sum or a mean over the samples, which lie "
        f"along the first axis of the output and the target. {finding} Add a penalty on its own, "
        "as in h + model.hessian(penalty). For any other loss, take model.hessian(loss) of each "
        "batch, and add those with weights of your own."
    )


class Probe:
    """The criterion's value and gradient at a copy of a batch's output."""

    def __init__(self, criterion: Criterion, leaves: list[Any], structure: Any) -> None:
        self._criterion, self._leaves, self._structure = criterion, leaves, structure
        varying = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
        copies = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        loss = criterion(*internals.tree_unflatten(copies, structure))
        self._value = float(loss.item())
        self._gradients = torch.autograd.grad(loss, varying, materialize_grads=True)
        self._eps = max(torch.finfo(tensor.dtype).eps for tensor in (loss, *varying))

    @staticmethod
    def of(criterion: Criterion, pair: Pair, shrink: float) -> "Probe | None":
        """Shrinking the output keeps it a probability, and gives a perfect fit a gradient."""

        def copy(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return (leaf.detach() * shrink).requires_grad_() if leaf.requires_grad else leaf.clone()

        leaves, structure = internals.tree_flatten(pair)
        try:
            return Probe(criterion, [copy(leaf) for leaf in leaves], structure)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return None

    @property
    def is_telling(self) -> bool:
        return math.isfinite(self._value) and 0 < _dot(self._gradients, self._gradients) < math.inf

    def joined(self, other: "Probe") -> "Probe | None":
        """The two batches as one; `None` if their shapes or the criterion do not allow it."""
        if self._structure != other._structure:
            return None
        try:
            leaves = list(map(_join, self._leaves, other._leaves))
            return Probe(self._criterion, leaves, self._structure)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return None

    def halves(self, single: "Probe") -> bool:
        """Whether a batch counts half as much here, where it is doubled, as it does alone."""
        return self._share(single, first=True) < 0.75

    def weight(self, first: "Probe", second: "Probe", averages: bool) -> float:
        """Of the `second` batch relative to the `first`, which are joined here."""
        if not math.isfinite(self._value):
            return 1  # The loss itself is then refused.
        slack = 64 * self._eps
        share = self._share(first, first=True)
        rest = 1 - share if averages else 1
        if averages and not second.is_telling and abs(rest) <= slack:
            return 0
        other = self._share(second, first=False) if second.is_telling else rest
        terms = share * first._value, other * second._value
        additive = abs(self._value - sum(terms)) <= slack * sum(map(abs, terms))
        whole = share > 0 if averages else abs(share - 1) <= slack
        if not (additive and whole and abs(other - rest) <= slack):
            raise unsplittable("This one is neither.")
        return other / share if averages else 1

    def _share(self, part: "Probe", first: bool) -> float:
        """The factor on the gradient of `part`, which comes first or last here."""
        own = part._gradients
        pairs = zip(self._gradients, own, strict=True)
        here = [whole[: len(g)] if first else whole[len(whole) - len(g) :] for whole, g in pairs]
        share = _dot(here, own) / _dot(own, own)
        gaps = [found - share * gradient for found, gradient in zip(here, own, strict=True)]
        if not _dot(gaps, gaps) <= self._eps * _dot(here, here):
            raise unsplittable("In this one, samples affect each other's share.")
        return share


def _join(first: Any, second: Any) -> Any:
    if not isinstance(first, Tensor) or not (first.ndim or first.requires_grad):
        return first
    return torch.cat([first, second]).detach().requires_grad_(first.requires_grad)


def _dot(left: Any, right: Any) -> float:
    return sum(float((a.double() * b).sum()) for a, b in zip(left, right, strict=True))

"""Trying a criterion on two batches, apart and joined, to see how it combines them."""

import math
from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from o2grad import internals
from o2grad.capture.loss import check_loss
from o2grad.errors import O2Error
from o2grad.graph.walk import LEAF, forward_order, kind

Criterion = Callable[[Any, Any], Any]
Pair = tuple[Any, Any]
"""A batch's output and its target."""

FAILURES = (RuntimeError, ValueError, IndexError, AssertionError)
"""What a model or a criterion raises on a batch of a shape that it does not take."""


class Unsplittable(O2Error):
    """The losses of parts do not add up to that of the whole."""


def unsplittable(finding: str) -> Unsplittable:
    return Unsplittable(
        "hessian_over() needs a criterion that is a sum or a mean over the samples, which lie "
        f"along the first axis of the output and the target. {finding} Add a penalty on its own, "
        "as in h + model.hessian(penalty). For any other loss, take model.hessian(loss) of each "
        "batch, and add those with weights of your own."
    )


class CriterionProbe:
    """The criterion's value and gradient at a copy of a batch's output.

    `rows` says which of the `leaves` have a row per sample. The whole batch shares the others.
    """

    def __init__(
        self, criterion: Criterion, leaves: list[Any], rows: list[bool], tree: Any
    ) -> None:
        self._criterion, self._leaves, self._rows, self._tree = criterion, leaves, rows, tree
        varying = [leaf for leaf in compress(leaves, rows) if leaf.requires_grad]
        copies = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        check_loss(loss := criterion(*internals.tree_unflatten(copies, tree)))
        nodes = forward_order([loss.grad_fn])
        read = {id(node.variable) for node in nodes if kind(node) == LEAF}
        self._other_leaves = read - set(map(id, varying))
        self._value = float(loss.item())
        self._gradients = torch.autograd.grad(loss, varying, materialize_grads=True)
        self._eps = max(torch.finfo(tensor.dtype).eps for tensor in (loss, *varying))

    @staticmethod
    def of(criterion: Criterion, pair: Pair, shrink: float) -> "Probe | None":
        """Shrinking the output keeps it a probability, and gives a perfect fit a gradient."""
        leaves, tree = internals.tree_flatten(pair)
        sized = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim]
        # The lengths of the first output and of the last target, which may have been flattened.
        counts = {len(leaf) for leaf in sized[:1] + sized[-1:]}
        rows = [
            isinstance(leaf, Tensor) and leaf.ndim > 0 and len(leaf) in counts for leaf in leaves
        ]
        for index, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                rows[index] &= not isinstance(leaf, torch.nn.Parameter)
                copy = leaf.detach().clone()
                if rows[index] and leaf.requires_grad:
                    copy *= shrink
                leaves[index] = copy.requires_grad_(leaf.requires_grad)
        try:
            return CriterionProbe(criterion, leaves, rows, tree)
        except FAILURES:
            return None

    def reads(self, parameters: Iterable[Tensor]) -> bool:
        """Whether the loss depends on one of these, or on a shared output, past the samples."""
        return not self._other_leaves.isdisjoint(map(id, (*parameters, *self._leaves)))

    @property
    def is_telling(self) -> bool:
        return math.isfinite(self._value) and 0 < _dot(self._gradients, self._gradients) < math.inf

    def joined(self, other: "CriterionProbe", axis: int = 0) -> "Probe | None":
        """The two batches as one; `None` if their shapes or the criterion do not allow it."""
        if (self._tree, self._rows) != (other._tree, other._rows):
            return None
        try:
            leaves = [
                torch.cat([a, b], axis).detach().requires_grad_(a.requires_grad) if has_rows else a
                for a, b, has_rows in zip(self._leaves, other._leaves, self._rows, strict=True)
            ]
            return CriterionProbe(self._criterion, leaves, self._rows, self._tree)
        except FAILURES:
            return None

    def halves(self, single: "CriterionProbe") -> bool:
        """Whether a batch counts half as much here, where it is doubled, as it does alone."""
        return _dot(self._gradients, self._gradients) < _dot(single._gradients, single._gradients)

    def weight(self, first: "CriterionProbe", second: "CriterionProbe", averages: bool) -> float:
        """Of the `second` batch relative to the `first`, which are joined here."""
        if not math.isfinite(self._value):
            return 1  # The loss itself is then refused.
        # The floor lets a denominator have an epsilon added.
        slack = max(64 * self._eps, 1e-7)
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

    def _share(self, part: "CriterionProbe", first: bool) -> float:
        """The factor on the gradient of `part`, which comes first or last here."""
        own = part._gradients
        pairs = zip(self._gradients, own, strict=True)
        here = [whole[: len(g)] if first else whole[len(whole) - len(g) :] for whole, g in pairs]
        share = _dot(here, own) / _dot(own, own)
        gaps = [found - share * gradient for found, gradient in zip(here, own, strict=True)]
        if not _dot(gaps, gaps) <= self._eps * _dot(here, here):
            raise unsplittable("In this one, samples affect each other's share.")
        return share


def _dot(left: Any, right: Any) -> float:
    return sum(float((a.double() * b).sum()) for a, b in zip(left, right, strict=True))

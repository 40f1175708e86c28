"""Trying a criterion on two batches, apart and joined, to see how it combines them."""

import math
from collections.abc import Iterable
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from o2grad.capture.loss import check_loss
from o2grad.curvature.batch import Criterion, Pair
from o2grad.errors import O2Error
from o2grad.graph.walk import LEAF, forward_order, kind
from o2grad.state.containers import find, replace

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
    """The criterion's value, and its gradient by the output, at a detached copy of a `pair`.

    `per_sample` says, for each tensor in the pair, whether its first axis counts the samples. The
    whole batch shares the others.
    """

    def __init__(self, criterion: Criterion, pair: Pair, per_sample: list[bool]) -> None:
        self._criterion, self._pair, self._per_sample = criterion, pair, per_sample
        self._tensors = find(Tensor, pair)
        varying = [t for t in compress(self._tensors, per_sample) if t.requires_grad]
        # The criterion may overwrite its arguments.
        check_loss(loss := criterion(*replace(Tensor, Tensor.clone, pair)))
        nodes = forward_order([loss.grad_fn])
        read = {id(node.variable) for node in nodes if kind(node) == LEAF}
        self._other_leaves = read - set(map(id, varying))
        self._value = float(loss.item())
        self._gradients = torch.autograd.grad(loss, varying, materialize_grads=True)
        self._eps = max(torch.finfo(tensor.dtype).eps for tensor in (loss, *varying))

    @staticmethod
    def of(criterion: Criterion, pair: Pair, shrink: float) -> "CriterionProbe | None":
        """The probe at `shrink` times the output; `None` if the criterion fails there.

        Shrinking keeps a probability in range, and gives a perfect fit a gradient.
        """
        tensors = find(Tensor, pair)
        sized = [tensor for tensor in tensors if tensor.ndim]
        # The lengths of the first output and of the last target, which may have been flattened.
        counts = {len(tensor) for tensor in sized[:1] + sized[-1:]}
        per_sample = [
            t.ndim > 0 and len(t) in counts and not isinstance(t, torch.nn.Parameter)
            for t in tensors
        ]
        copies = []
        for tensor, has_samples in zip(tensors, per_sample, strict=True):
            copy = tensor.detach().clone()
            if has_samples and tensor.requires_grad:
                copy *= shrink
            copies.append(copy.requires_grad_(tensor.requires_grad))
        try:
            return CriterionProbe(criterion, _with_tensors(pair, copies), per_sample)
        except FAILURES:
            return None

    def reads(self, parameters: Iterable[Tensor]) -> bool:
        """Whether the loss uses one of `parameters`, or a shared output, besides the samples."""
        return not self._other_leaves.isdisjoint(map(id, (*parameters, *self._tensors)))

    @property
    def is_telling(self) -> bool:
        """Whether the loss is finite, and has a finite gradient that is not zero."""
        return math.isfinite(self._value) and 0 < _dot(self._gradients, self._gradients) < math.inf

    def joined(self, other: "CriterionProbe", axis: int = 0) -> "CriterionProbe | None":
        """The two batches as one; `None` if their shapes or the criterion do not allow it."""
        if self._per_sample != other._per_sample:
            return None
        try:
            tensors = [
                torch.cat([a, b], axis).detach().requires_grad_(a.requires_grad) if joins else a
                for a, b, joins in zip(self._tensors, other._tensors, self._per_sample, strict=True)
            ]
            pair = _with_tensors(self._pair, tensors)
            return CriterionProbe(self._criterion, pair, self._per_sample)
        except FAILURES:
            return None

    def halves(self, single: "CriterionProbe") -> bool:
        """Whether `single`, which this probe holds twice, counts half as much here as alone."""
        return _dot(self._gradients, self._gradients) < _dot(single._gradients, single._gradients)

    def weight(self, first: "CriterionProbe", second: "CriterionProbe", averages: bool) -> float:
        """The weight of `second` relative to `first`, the two batches that this probe joins.

        This loss must be their weighted mean if the criterion `averages`, and else their sum.
        """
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
        """The factor by which joining scales the gradient of `part`, the `first` or last batch."""
        own = part._gradients
        pairs = zip(self._gradients, own, strict=True)
        here = [whole[: len(g)] if first else whole[len(whole) - len(g) :] for whole, g in pairs]
        share = _dot(here, own) / _dot(own, own)
        gaps = [found - share * gradient for found, gradient in zip(here, own, strict=True)]
        if not _dot(gaps, gaps) <= self._eps * _dot(here, here):
            raise unsplittable("In this one, samples affect each other's share.")
        return share


def _with_tensors(pair: Pair, tensors: list[Tensor]) -> Pair:
    """`pair` with these in place of its tensors, in order."""
    remaining = iter(tensors)
    rebuilt: Pair = replace(Tensor, lambda _: next(remaining), pair)
    return rebuilt


def _dot(left: Any, right: Any) -> float:
    return sum(float((a.double() * b).sum()) for a, b in zip(left, right, strict=True))

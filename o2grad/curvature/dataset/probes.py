"""Trying a criterion on batches, apart and joined, to see how it combines them."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from o2grad.capture.loss import check_loss
from o2grad.curvature.batch import Criterion, Pair
from o2grad.errors import O2Error
from o2grad.graph.walk import LEAF, forward_order, kind
from o2grad.linalg.wide import widened
from o2grad.state.containers import is_data, replace

FAILURES = (RuntimeError, ValueError, IndexError, AssertionError)
"""What a model or a criterion raises on a batch of a shape that it does not take."""

_SCALAR = (
    "This one is not, with the scalar that the net returns. If that is a sum or a mean over the "
    "samples, return a value for each sample, and reduce those in the criterion."
)


class Unsplittable(O2Error):
    """The losses of parts do not add up to that of the whole. The `reason` is a clause."""

    def __init__(self, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = reason or message


def unsplittable(finding: str) -> Unsplittable:
    return Unsplittable(
        "hessian_over() needs a criterion that is a sum or a mean over the samples, which lie "
        f"along the first axis of the output and the target. {finding} Add a penalty on its own, "
        "as in h + model.hessian(penalty). For any other loss, take model.hessian(loss) of each "
        "batch, and add those with weights of your own.",
        "the criterion is not a sum or a mean over the samples",
    )


class CriterionProbe:
    """The criterion's value, and its gradient by the output, at a detached copy of a `pair`.

    `shapes` has, for each tensor in the pair, its shape with the samples on the first axis, or
    `None` if the whole batch shares it.
    """

    def __init__(self, criterion: Criterion, pair: Pair, shapes: list[torch.Size | None]) -> None:
        self._criterion, self._pair, self._shapes = criterion, pair, shapes
        self._tensors = tensors_of(pair)
        own = [(t, s) for t, s in zip(self._tensors, shapes, strict=True) if s and t.requires_grad]
        varying = [tensor for tensor, _ in own]
        # The criterion may overwrite its arguments.
        check_loss(loss := criterion(*map_tensors(Tensor.clone, pair)))
        nodes = forward_order([loss.grad_fn])
        read = {id(node.variable) for node in nodes if kind(node) == LEAF}
        self._other_leaves = read - set(map(id, varying))
        self._value = float(loss.item())
        gradients = torch.autograd.grad(loss, varying, materialize_grads=True)
        self._gradients = [g.reshape(shape) for g, (_, shape) in zip(gradients, own, strict=True)]
        self._eps = max(torch.finfo(tensor.dtype).eps for tensor in (loss, *varying))

    @staticmethod
    def of(
        criterion: Criterion, pair: Pair, shrink: float, like: "CriterionProbe | None" = None
    ) -> "CriterionProbe | None":
        """The probe at `shrink` times the output; `None` if the criterion fails there.

        Shrinking keeps a probability in range, and gives a perfect fit a gradient. The probe `like`
        of another batch shows where the samples lie, since a batch of one may have lost that axis.
        """
        tensors = tensors_of(pair)
        shapes = _sample_shapes(tensors)
        if like and len(like._shapes) == len(tensors):
            shapes = [
                theirs and (torch.Size([1, *t.shape]) if t.shape == theirs[1:] else own)
                for t, own, theirs in zip(tensors, shapes, like._shapes, strict=True)
            ]
        copies = []
        for tensor, shape in zip(tensors, shapes, strict=True):
            own = tensor.detach().clone()
            if shape and tensor.requires_grad and shrink != 1:
                own *= shrink
            copies.append(own.requires_grad_(tensor.requires_grad))
        try:
            return CriterionProbe(criterion, _with_tensors(pair, copies), shapes)
        except FAILURES:
            return None

    @property
    def form(self) -> tuple[Any, ...]:
        """What batches must have in common to be joined: their shapes beyond the samples."""
        return tuple(shape and shape[1:] for shape in self._shapes)

    @property
    def samples(self) -> int:
        return min(shape[0] for shape in self._shapes if shape)

    @property
    def nbytes(self) -> int:
        return sum(t.numel() * t.element_size() for t in (*self._tensors, *self._gradients))

    def refuse_scalar_output(self) -> None:
        """Raise if the net returns a scalar, which is then the likely cause of a failed check."""
        pairs = zip(self._tensors, self._shapes, strict=True)
        if any(t.requires_grad and not (t.ndim or shape) for t, shape in pairs):
            raise unsplittable(_SCALAR)

    def reads(self, parameters: Iterable[Tensor]) -> bool:
        """Whether the loss uses one of `parameters`, or a shared output, besides the samples."""
        return not self._other_leaves.isdisjoint(map(id, (*parameters, *self._tensors)))

    @property
    def is_telling(self) -> bool:
        """Whether the loss is finite, and has a finite gradient that is not zero."""
        return math.isfinite(self._value) and 0 < _dot(self._gradients, self._gradients) < math.inf

    def joined(self, *others: "CriterionProbe", axis: int = 0) -> "CriterionProbe | None":
        """The batches as one; `None` if their shapes or the criterion do not allow it."""
        if any(other.form != self.form for other in others):
            return None
        if axis and len({shape[0] for shape in self._shapes if shape}) > 1:
            return None  # One of them has been flattened, so it has another second axis.
        try:
            tensors, shapes = list(self._tensors), list(self._shapes)
            for index in (index for index, shape in enumerate(shapes) if shape):
                parts = [probe._by_sample(index) for probe in (self, *others)]
                whole = torch.cat(parts, axis).requires_grad_(tensors[index].requires_grad)
                tensors[index], shapes[index] = whole, whole.shape
            pair = _with_tensors(self._pair, tensors)
            return CriterionProbe(self._criterion, pair, shapes)
        except FAILURES:
            return None

    def _by_sample(self, index: int) -> Tensor:
        return self._tensors[index].detach().reshape(self._shapes[index] or ())

    def is_sum_of(self, parts: Sequence["CriterionProbe"], factors: Sequence[float]) -> bool:
        """Whether each of the `parts` that this probe joins has its gradient, times its factor."""
        starts = [0] * len(self._gradients)
        for part, factor in zip(parts, factors, strict=True):
            found, gaps = [], []
            for index, own in enumerate(part._gradients):
                found.append(self._gradients[index].narrow(0, starts[index], len(own)))
                gaps.append(found[-1] - factor * own if factor else found[-1])
                starts[index] += len(own)
            # What is not finite passes here, and is refused with the loss.
            if _dot(gaps, gaps) > max(self._eps, 1e-12) * _dot(found, found):
                return False
        return True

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
            self.refuse_scalar_output()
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


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `function` applied to its tensors, also within objects such as distributions."""

    def visit(found: Any) -> Any:
        if isinstance(found, Tensor):
            return function(found)
        twin, shape = copy.copy(found), list(found.batch_shape)

        def apply(old: Tensor) -> Tensor:
            new = function(old)
            # The distribution has noted the shape of its batch, which grows with its parameters.
            if old.shape[: len(shape)] == found.batch_shape:
                shape[:] = map(max, shape, new.shape)
            return new

        vars(twin).update(map_tensors(apply, vars(found)))
        Distribution.__init__(twin, torch.Size(shape), found.event_shape, validate_args=False)
        return twin

    return replace((Tensor, Distribution), visit, value, objects=_may_hold_tensors)


def _may_hold_tensors(value: Any) -> bool:
    return isinstance(value, Transform) or (is_data(value) and not isinstance(value, ModuleType))


def tensors_of(value: Any) -> list[Tensor]:
    """The tensors that `map_tensors` visits, in order."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found


def _with_tensors(pair: Pair, tensors: list[Tensor]) -> Pair:
    """`pair` with these in place of its tensors, in order."""
    remaining = iter(tensors)
    rebuilt: Pair = map_tensors(lambda _: next(remaining), pair)
    return rebuilt


def _sample_shapes(tensors: list[Tensor]) -> list[torch.Size | None]:
    """The shape of each tensor that has the samples on its first axis, and else `None`."""
    sized = [tensor for tensor in tensors if tensor.ndim]
    # The lengths of the first output and of the last target, which may have been flattened.
    counts = {len(tensor) for tensor in sized[:1] + sized[-1:]}
    shapes = [
        t.shape if t.ndim and len(t) in counts and not isinstance(t, torch.nn.Parameter) else None
        for t in tensors
    ]
    if counts == {1} and not tensors[0].ndim:  # The output of a single sample, after `squeeze`.
        shapes[0] = torch.Size([1])
    return shapes


def _dot(left: Any, right: Any) -> float:
    return sum(float((widened(a) * widened(b)).sum()) for a, b in zip(left, right, strict=True))

"""Linear operations that move, repeat or add up entries."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from o2grad import internals
from o2grad.graph.engine import backward_through
from o2grad.linalg import lanes
from o2grad.linalg.tiles import consecutive
from o2grad.operations.node_view import Instruction, NodeView, Rule, Unsuited
from o2grad.operations.operation import LinearMap, Operation, Seeded, Shape, align
from o2grad.operations.pointwise import weighted_sum


class Reshape(LinearMap):
    rearranges = keeps_channels = True
    pieces = 0

    def __init__(self, before: Shape, after: Shape) -> None:
        self.before, self.after = before, after

    def forward(self, tangent: Tensor) -> Tensor:
        return lanes.reshape(tangent, self.after)

    def transpose(self, cotangent: Tensor) -> Tensor:
        return lanes.reshape(cotangent, self.before)


class Permute(LinearMap):
    rearranges = True

    def __init__(self, order: list[int]) -> None:
        self._order = order
        self._inverse = sorted(range(len(order)), key=order.__getitem__)

    def forward(self, tangent: Tensor) -> Tensor:
        return tangent.permute(self._order)

    def transpose(self, cotangent: Tensor) -> Tensor:
        return cotangent.permute(self._inverse)


class Pieces(Operation):
    """Disjoint pieces of one axis: a slice, a selected index, or all the parts of a split."""

    rearranges = True

    def __init__(self, shape: Shape, axis: int, indices: Sequence[int | slice]) -> None:
        self._shape, self._axis = shape, axis
        self._indices = [(*[slice(None)] * axis, index) for index in indices]
        everything = range(shape[axis - 1])
        self._covered: set[int] = set()
        for index in indices:
            self._covered.update(
                everything[index] if isinstance(index, slice) else [everything[index]]
            )

    def absorb(self, other: "Pieces") -> bool:
        """Take over other pieces of the same value, if disjoint, so that one pull serves all."""
        if other._axis != self._axis or not self._covered.isdisjoint(other._covered):
            return False
        self._indices += other._indices
        self._covered |= other._covered
        return True

    def push(self, tangents: Seeded) -> Seeded:
        (tangent,) = tangents
        return [None if tangent is None else tangent[index] for index in self._indices]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        given = [(i, c) for i, c in zip(self._indices, cotangents, strict=True) if c is not None]
        if not given:
            return [None]
        result = lanes.empty(given[0][1], self._shape)
        if len(given) < len(cotangents) or len(self._covered) < self._shape[self._axis - 1]:
            result.zero_()
        for index, cotangent in given:
            result[index] = cotangent
        return [result]


class Join(Operation):
    """Concatenation or stacking: the transpose of `Pieces`."""

    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces

    def push(self, tangents: Seeded) -> Seeded:
        return self._pieces.pull(tangents, [None], [True])

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        return self._pieces.push(cotangents)


class Reduce(LinearMap):
    """A sum or a mean over some axes."""

    def __init__(self, before: Shape, after: Shape, axes: list[int], mean: bool) -> None:
        self._before, self._after, self._axes = before, after, axes
        self.keeps_channels, self.pieces = min(axes) > 2, math.prod(before[: min(axes) - 1])
        self._kept = [1 if axis in axes else size for axis, size in enumerate(before, 1)]
        self._factor = math.prod(after) / math.prod(before) if mean else 1

    def forward(self, tangent: Tensor) -> Tensor:
        return lanes.reshape(lanes.add_up(tangent, self._axes).mul_(self._factor), self._after)

    def transpose(self, cotangent: Tensor) -> Tensor:
        spread = lanes.reshape(cotangent * self._factor, self._kept).expand(-1, *self._before)
        if not lanes.holds(cotangent):
            return spread
        # Left as a view, it would give the next result some other layout. Kept channels go inside.
        order = sorted(range(spread.ndim), key=lambda axis: axis > 1 and axis not in self._axes)
        filled = lanes.empty(cotangent, spread.permute(order).shape[1:])
        return filled.movedim(list(range(spread.ndim)), order).copy_(spread)


class Functional(LinearMap):
    """A scalar that is linear in its input, such as a mean log-likelihood."""

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights

    def forward(self, tangent: Tensor) -> Tensor:
        return tangent.reshape(len(tangent), -1) @ self._weights.flatten()

    def transpose(self, cotangent: Tensor) -> Tensor:
        return align(cotangent, self._weights.ndim) * self._weights


def _likelihood(step: NodeView) -> list[Instruction]:
    if step.shape or len(step.inputs) > 1 or len(step.outputs) > 1:
        raise Unsuited
    one = torch.ones((), dtype=step.type.dtype, device=step.type.device)
    weights = backward_through(step.node, [one])[0]
    assert weights is not None
    return step.just(Functional(weights))


def _reshape(step: NodeView) -> list[Instruction]:
    return step.just(Reshape(step.shape_of(step.inputs[0]), step.shape))


def _expand(step: NodeView) -> list[Instruction]:
    repeats = math.prod(step.shape) > math.prod(step.shape_of(step.inputs[0]))
    return weighted_sum(step, [1]) if repeats else _reshape(step)


def _swap(step: NodeView) -> list[Instruction]:
    ndim = len(step.shape)
    if ndim < 2:
        return _reshape(step)
    order = list(range(ndim + 1))
    first, second = step.axis("dim0", ndim), step.axis("dim1", ndim)
    order[first], order[second] = second, first
    return step.just(Permute(order))


def _t(step: NodeView) -> list[Instruction]:
    return step.just(Permute([0, 2, 1])) if len(step.shape) == 2 else _reshape(step)


def _permute(step: NodeView) -> list[Instruction]:
    return step.just(Permute([0, *(dim % len(step.shape) + 1 for dim in step.option("dims"))]))


def _pieces(step: NodeView, indices: Sequence[int | slice]) -> list[Instruction]:
    shape = step.shape_of(step.inputs[0])
    return step.just(Pieces(shape, step.axis("dim", len(shape)), indices))


def _split(step: NodeView) -> list[Instruction]:
    dim = step.option("dim")
    return _pieces(
        step, consecutive([kind.shape[dim] for kind in internals.output_types(step.node)])
    )


def _cat(step: NodeView) -> list[Instruction]:
    # The node does not show the sizes of its constant pieces.
    if None in step.inputs:
        raise Unsuited
    axis = step.axis("dim", len(step.shape))
    sizes = [step.shape_of(slot)[axis - 1] for slot in step.inputs]
    return step.just(Join(Pieces(step.shape, axis, consecutive(sizes))))


def _stack(step: NodeView) -> list[Instruction]:
    axis = step.axis("dim", len(step.shape))
    return step.just(Join(Pieces(step.shape, axis, range(len(step.inputs)))))


def _reduce(mean: bool, partial: bool) -> Rule:
    def rule(step: NodeView) -> list[Instruction]:
        before = step.shape_of(step.inputs[0])
        if math.prod(before) == math.prod(step.shape):
            return _reshape(step)
        dims = (step.option("dim") if partial else None) or range(len(before))
        return step.just(Reduce(before, step.shape, [d % len(before) + 1 for d in dims], mean))

    return rule


_RESHAPES = """
    AliasBackward0 CloneBackward0 ReshapeAliasBackward0 SqueezeBackward0 SqueezeBackward1
    SqueezeBackward2 ToCopyBackward0 UnsafeViewBackward0 UnsqueezeBackward0 ViewBackward0
    AddBackward1 SubBackward1
"""

RULES: dict[str, Rule] = {
    **dict.fromkeys(_RESHAPES.split(), _reshape),
    "ExpandBackward0": _expand,
    "TBackward0": _t,
    "TransposeBackward0": _swap,
    "TransposeBackward1": _swap,
    "PermuteBackward0": _permute,
    "SelectBackward0": lambda step: _pieces(step, [step.option("index")]),
    "SliceBackward0": lambda step: _pieces(
        step, [slice(*map(step.option, ("start", "end", "step")))]
    ),
    "UnbindBackward0": lambda step: _pieces(step, range(len(step.outputs))),
    "SplitBackward0": _split,
    "SplitWithSizesBackward0": _split,
    "UnsafeSplitBackward0": _split,
    "CatBackward0": _cat,
    "StackBackward0": _stack,
    "NllLossBackward0": _likelihood,
    "SumBackward0": _reduce(mean=False, partial=False),
    "SumBackward1": _reduce(mean=False, partial=True),
    "MeanBackward0": _reduce(mean=True, partial=False),
    "MeanBackward1": _reduce(mean=True, partial=True),
}

"""Linear operations that move, repeat or add up entries."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from o2grad import internals
from o2grad.graph.engine import backward_through
from o2grad.linalg import seed_minor
from o2grad.linalg.seed_minor import is_seed_minor, seeds_first, seeds_last
from o2grad.linalg.tiles import consecutive
from o2grad.operations.node_view import Instruction, NodeView, Unsuited
from o2grad.operations.operation import LinearMap, Operation, Seeded, Shape, align
from o2grad.operations.pointwise import weighted_sum


class ChangeShape(LinearMap):
    """The same entries in the same order, from the shape `before` to `after`."""

    rearranges = keeps_channels = True
    independent_parts = 0

    def __init__(self, before: Shape, after: Shape) -> None:
        self.before, self.after = before, after

    def forward(self, tangent: Tensor) -> Tensor:
        return seed_minor.reshape(tangent, self.after)

    def transpose(self, cotangent: Tensor) -> Tensor:
        return seed_minor.reshape(cotangent, self.before)


class Permute(LinearMap):
    """A permutation of a seeded value's axes, whose `order` starts with the seeds' axis 0."""

    rearranges = True

    def __init__(self, order: list[int]) -> None:
        self._order = order
        self._inverse = sorted(range(len(order)), key=order.__getitem__)

    def input_axis(self, axis: int) -> int:
        """The input's axis that becomes this one of the output. Neither counts the seeds."""
        return self._order[axis + 1] - 1

    def forward(self, tangent: Tensor) -> Tensor:
        return tangent.permute(self._order)

    def transpose(self, cotangent: Tensor) -> Tensor:
        return cotangent.permute(self._inverse)


class Split(Operation):
    """Disjoint parts of one axis: a slice, a selected index, or all the parts of a split.

    It has one output for each of the `indices`. The seeds count as axis 0 for `axis`, but are no
    part of `shape`.
    """

    rearranges = True

    def __init__(self, shape: Shape, axis: int, indices: Sequence[int | slice]) -> None:
        self._shape, self.axis = shape, axis
        self.independent_parts = math.prod(shape[: axis - 1]) or 1
        self._keys = [(*[slice(None)] * axis, index) for index in indices]
        everything = range(shape[axis - 1])
        spans = [everything[i] if isinstance(i, slice) else [everything[i]] for i in indices]
        self.taken = frozenset().union(*spans)
        """The indices along the axis that some output holds."""
        in_order = [*itertools.chain(*spans)] == [*everything]
        self._are_consecutive = in_order and len(set(map(type, indices))) == 1
        """Whether the outputs, concatenated or else stacked, are the input."""

    @staticmethod
    def merged(splits: Sequence["Split"]) -> "Split":
        """One operation with the outputs of several, which take disjoint parts of the same axis."""
        indices = [key[-1] for split in splits for key in split._keys]
        return Split(splits[0]._shape, splits[0].axis, indices)

    def push(self, tangents: Seeded) -> Seeded:
        (tangent,) = tangents
        return [None if tangent is None else tangent[key] for key in self._keys]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        given = [(i, c) for i, c in zip(self._keys, cotangents, strict=True) if c is not None]
        if not given:
            return [None]
        first = given[0][1]
        if self._are_consecutive and len(given) == len(cotangents) and is_seed_minor(first):
            join = torch.cat if first.ndim > len(self._shape) else torch.stack
            return [seeds_first(join([seeds_last(part) for _, part in given], self.axis - 1))]
        result = seed_minor.empty(first, self._shape)
        if len(given) < len(cotangents) or len(self.taken) < self._shape[self.axis - 1]:
            result.zero_()
        for key, cotangent in given:
            result[key] = cotangent
        return [result]


class Join(Operation):
    """Concatenation or stacking: the transpose of `Split`."""

    def __init__(self, split: Split) -> None:
        self._split, self.axis = split, split.axis
        self.independent_parts = split.independent_parts

    def push(self, tangents: Seeded) -> Seeded:
        return self._split.pull(tangents, [None], [True])

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        return self._split.push(cotangents)


class Reduce(LinearMap):
    """A sum or a mean over some `axes`, for which the seeds count as axis 0."""

    def __init__(self, before: Shape, after: Shape, axes: list[int], mean: bool) -> None:
        self._before, self._after, self._axes = before, after, axes
        self.keeps_channels, self.independent_parts = (
            min(axes) > 2,
            math.prod(before[: min(axes) - 1]),
        )
        self._kept = [1 if axis in axes else size for axis, size in enumerate(before, 1)]
        self._factor = math.prod(after) / math.prod(before) if mean else 1

    def forward(self, tangent: Tensor) -> Tensor:
        return seed_minor.reshape(
            seed_minor.add_up(tangent, self._axes).mul_(self._factor), self._after
        )

    def transpose(self, cotangent: Tensor) -> Tensor:
        spread = seed_minor.reshape(cotangent * self._factor, self._kept).expand(-1, *self._before)
        if not is_seed_minor(cotangent):
            return spread
        # As a view, it would give the next result another memory order. Kept channels go inside.
        order = sorted(range(spread.ndim), key=lambda axis: axis > 1 and axis not in self._axes)
        filled = seed_minor.empty(cotangent, spread.permute(order).shape[1:])
        return filled.movedim(list(range(spread.ndim)), order).copy_(spread)


class Functional(LinearMap):
    """The inner product of the input with fixed `weights`, such as a mean log-likelihood."""

    def __init__(self, weights: Tensor) -> None:
        self._weights = weights

    def forward(self, tangent: Tensor) -> Tensor:
        return tangent.reshape(len(tangent), -1) @ self._weights.flatten()

    def transpose(self, cotangent: Tensor) -> Tensor:
        return align(cotangent, self._weights.ndim) * self._weights


def nll_loss_rule(node: NodeView) -> list[Instruction]:
    """A reduced `nll_loss`. It is linear, so its gradient holds its weights."""
    if node.shape or len(node.inputs) > 1 or len(node.outputs) > 1:
        raise Unsuited
    one = torch.ones((), dtype=node.type.dtype, device=node.type.device)
    weights = backward_through(node.grad_fn, [one])[0]
    assert weights is not None
    return node.just(Functional(weights))


def reshape_rule(node: NodeView) -> list[Instruction]:
    return node.just(ChangeShape(node.shape_of(node.inputs[0]), node.shape))


def expand_rule(node: NodeView) -> list[Instruction]:
    repeats = math.prod(node.shape) > math.prod(node.shape_of(node.inputs[0]))
    return weighted_sum(node, [1]) if repeats else reshape_rule(node)


def transpose_rule(node: NodeView) -> list[Instruction]:
    ndim = len(node.shape)
    if ndim < 2:
        return reshape_rule(node)
    order = list(range(ndim + 1))
    first, second = node.axis("dim0", ndim), node.axis("dim1", ndim)
    order[first], order[second] = second, first
    return node.just(Permute(order))


def t_rule(node: NodeView) -> list[Instruction]:
    return node.just(Permute([0, 2, 1])) if len(node.shape) == 2 else reshape_rule(node)


def permute_rule(node: NodeView) -> list[Instruction]:
    return node.just(Permute([0, *(dim % len(node.shape) + 1 for dim in node.option("dims"))]))


def _split(node: NodeView, indices: Sequence[int | slice]) -> list[Instruction]:
    shape = node.shape_of(node.inputs[0])
    return node.just(Split(shape, node.axis("dim", len(shape)), indices))


def select_rule(node: NodeView) -> list[Instruction]:
    return _split(node, [node.option("index")])


def slice_rule(node: NodeView) -> list[Instruction]:
    return _split(node, [slice(*map(node.option, ("start", "end", "step")))])


def unbind_rule(node: NodeView) -> list[Instruction]:
    return _split(node, range(len(node.outputs)))


def split_rule(node: NodeView) -> list[Instruction]:
    dim = node.option("dim")
    return _split(
        node, consecutive([kind.shape[dim] for kind in internals.output_types(node.grad_fn)])
    )


def cat_rule(node: NodeView) -> list[Instruction]:
    # The node does not show the sizes of its constant inputs.
    if None in node.inputs:
        raise Unsuited
    axis = node.axis("dim", len(node.shape))
    sizes = [node.shape_of(slot)[axis - 1] for slot in node.inputs]
    return node.just(Join(Split(node.shape, axis, consecutive(sizes))))


def stack_rule(node: NodeView) -> list[Instruction]:
    axis = node.axis("dim", len(node.shape))
    return node.just(Join(Split(node.shape, axis, range(len(node.inputs)))))


def reduce_rule(node: NodeView, *, mean: bool, has_dim: bool) -> list[Instruction]:
    """`sum` or `mean`, over the saved axes if the node `has_dim`, and else over all."""
    before = node.shape_of(node.inputs[0])
    if math.prod(before) == math.prod(node.shape):
        return reshape_rule(node)
    dims = (node.option("dim") if has_dim else None) or range(len(before))
    return node.just(Reduce(before, node.shape, [d % len(before) + 1 for d in dims], mean))


def module_hook_rule(node: NodeView) -> list[Instruction]:
    """The identity to which a module's backward hooks are attached."""
    return [
        Instruction(ChangeShape(node.shape_of(slot), node.shape_of(slot)), (source,), (slot,))
        for source, slot in zip(node.inputs, node.outputs, strict=True)
        if slot is not None and source is not None
    ]

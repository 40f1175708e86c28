"""Operations that treat each entry on its own."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache

import torch
from torch import Tensor

from o2grad import internals
from o2grad.graph import marks
from o2grad.graph.engine import backpropagate, backward_through
from o2grad.graph.walk import edge_of, kind
from o2grad.internals import Node
from o2grad.operations.channels import in_order_of
from o2grad.operations.node_view import Instruction, NodeView, Unsuited
from o2grad.operations.operation import (
    Operation,
    Seeded,
    Shape,
    align,
    require_zero_at,
    unbroadcast,
    undefined_entries,
)

# ``f'`` and ``f'' / f'`` from the result, for the functions of which a recurrent net has many.
_BY_RESULT: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    "TanhBackward0": lambda y: (1 - y * y, -2 * y),
    "SigmoidBackward0": lambda y: (y * (1 - y), 1 - 2 * y),
}


def _softplus(node: Node, x: Tensor) -> tuple[Tensor, Tensor]:
    beta = internals.saved(node, "beta")
    x = x * beta
    x.masked_fill_(x > internals.saved(node, "threshold"), torch.inf)
    return (slope := x.sigmoid()), x.neg_().sigmoid_().mul_(slope).mul_(beta)


def _log_sigmoid(_: Node, x: Tensor) -> tuple[Tensor, Tensor]:
    return (slope := x.neg().sigmoid_()), x.sigmoid().mul_(slope).neg_()


def _silu(_: Node, x: Tensor) -> tuple[Tensor, Tensor]:
    on, off = x.sigmoid(), x.neg().sigmoid_()
    return (x * off).add_(1).mul_(on), (off - on).mul_(x).add_(2).mul_(on).mul_(off)


def _gelu(node: Node, x: Tensor) -> tuple[Tensor, Tensor] | None:
    if internals.saved(node, "approximate") != "none":
        return None
    exponent = torch.addcmul(x.new_zeros(()), x, x, value=-1 / 2)
    density, scale = exponent.exp(), (2 * math.pi) ** -0.5
    slope = (x * -(2**-0.5)).erfc_().mul_(1 / 2).addcmul_(x, density, value=scale)
    return slope, density.addcmul_(density, exponent).mul_(2 * scale)


# ``f'`` and ``f''`` from the input, where PyTorch's ``1 - sigmoid(x)`` loses a tail, or its
# derivative takes many more passes.
_BY_INPUT: dict[str, Callable[[Node, Tensor], tuple[Tensor, Tensor] | None]] = {
    "GeluBackward0": _gelu,
    "SoftplusBackward0": _softplus,
    "LogSigmoidBackward0": _log_sigmoid,
    "SiluBackward0": _silu,
}
_FIXED_SLOPES = {
    *("DivBackward1", "MaskedFillBackward0", "MulBackward1", "NativeDropoutBackward0"),
    *("NegBackward0", "RsubBackward1", "WhereBackward0"),
}
# Where any other slope is not finite, neither is the curvature.
_STEEP_UNCURVED = ("DivBackward0", "DivBackward1", "PowBackward0")
_EXPONENTIALS = ("CoshBackward0", "ExpBackward0", "Expm1Backward0", "SinhBackward0")


class Factor:
    """A fixed tensor to multiply seeded values by.

    It keeps a copy in each memory order that it meets, since a product of mixed orders is slow.
    """

    def __init__(self, value: Tensor) -> None:
        self.value = value
        self._orders: dict[tuple[int, ...], Tensor] = {}

    def like(self, seeded: Tensor) -> Tensor:
        """The value, in the memory order of `seeded`."""
        strides = seeded.stride()[1:]
        if seeded.shape[1:] != self.value.shape or 0 in strides:
            return self.value
        if (order := _order(strides)) not in self._orders:
            self._orders[order] = _in_order(self.value, order)
        return self._orders[order]

    def add_product(self, total: Tensor | None, seeded: Tensor | None) -> Tensor | None:
        """``total + seeded * value``, written into `total`."""
        if seeded is None:
            return total
        if total is None:
            return seeded * self.like(seeded)
        return total.addcmul_(seeded, self.like(total))


@lru_cache(maxsize=256)
def _order(strides: tuple[int, ...]) -> tuple[int, ...]:
    """The axes, from the outermost in memory to the innermost."""
    return tuple(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))


def _in_order(value: Tensor, order: tuple[int, ...]) -> Tensor:
    if order == _order(value.stride()) and value.is_contiguous():
        return value
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return value.permute(order).contiguous().permute(inverse)


class Pointwise(Operation):
    """``y = f(x)`` entry by entry, where `x` is the node's input number `index`.

    `bind` takes ``f'`` and ``δ f''`` from the node's own backward. If `f` is `piecewise_linear`, it
    skips the second.
    """

    keeps_channels = True
    independent_parts = 0
    is_cone = is_jump = False
    """Whether it is a repair's stand-in for such a singularity. See `marks.CONE`, `marks.JUMP`."""

    def __init__(self, node: NodeView, index: int, piecewise_linear: bool) -> None:
        self._node, self._index, self._piecewise_linear = node.grad_fn, index, piecewise_linear
        # `abs` has no dead side: its slope is zero only on the kink.
        self.linear_unless_curved = piecewise_linear and kind(self._node) != "AbsBackward0"
        self.has_kink = piecewise_linear and kind(self._node) not in _FIXED_SLOPES
        """Whether the input decides which linear piece an entry is on."""

    def bind(self, deltas: Seeded, wanted: Sequence[bool]) -> Seeded:
        assert deltas[0] is not None
        delta = deltas[0][0]
        slope, curvature = self._derivatives(delta)
        self.undefined = None if curvature is None else undefined_entries(curvature)
        """The entries whose curvature is not finite, and was taken as zero."""
        if curvature is not None and self.undefined is not None:
            curvature = curvature.masked_fill(self.undefined, 0)
        if self.undefined is not None or kind(self._node) in _STEEP_UNCURVED:
            self.is_cone = marks.CONE in self._node.metadata
            self.is_jump = marks.JUMP in self._node.metadata
            self._pass_over_infinite_inputs()
            slope = self._without_steep_entries(slope, delta)
        self._slope = Factor(in_order_of(delta, slope))
        if curvature is not None:
            self._curvature = Factor(in_order_of(delta, curvature))
            self.curved, self.singular = True, self.undefined is not None
        del self._node
        return [(delta * self._slope.value)[None]]

    def _pass_over_infinite_inputs(self) -> None:
        """An infinite input stays so when it moves, and meets no curvature."""
        with suppress(AttributeError):  # The node has not saved its input.
            if self.undefined is not None and self._index == 0:
                self._define(internals.saved(self._node, "self").isinf())

    def _define(self, entries: Tensor) -> None:
        if self.undefined is not None:
            undefined = self.undefined & ~entries
            self.undefined = undefined if undefined.any() else None

    def _without_steep_entries(self, slope: Tensor, delta: Tensor) -> Tensor:
        """The slope with zeros where it is not finite. Those entries are no longer undefined."""
        if (entries := undefined_entries(slope)) is None:
            return slope
        # Outside the domain, or past an overflow, an unused entry stays unused when it moves.
        unused = (delta == 0) & (slope.isnan() | (kind(self._node) in _EXPONENTIALS))
        self.steep = [(entries & ~unused).to(slope.dtype)[None]]
        self._define(entries)
        return slope.masked_fill(entries, 0)

    def _derivatives(self, delta: Tensor) -> tuple[Tensor, Tensor | None]:
        """``f'``, and ``δ f''`` unless that is zero."""
        with suppress(AttributeError):  # The node's own backward needs no private name.
            if formulas := _BY_RESULT.get(kind(self._node)):
                result = internals.saved(self._node, "result").detach()
                first, ratio = formulas(in_order_of(delta, result))
                return first, ratio.mul_(first).mul_(delta)
            if closed_form := _BY_INPUT.get(kind(self._node)):
                x = internals.saved(self._node, "self").detach()
                if found := closed_form(self._node, in_order_of(delta, x)):
                    return found[0], found[1].mul_(delta)
        with torch.set_grad_enabled(not self._piecewise_linear):
            slope = backward_through(self._node, [delta.new_ones(delta.shape)])[self._index]
        assert slope is not None
        edges = self._node.next_functions
        starts = [(edge_of(slope), in_order_of(slope, delta))] if slope.requires_grad else []
        return slope.detach(), backpropagate(starts, edges).get(edges[self._index])

    def push(self, tangents: Seeded) -> Seeded:
        return [self._slope.add_product(None, tangents[0])]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        (result,), (tangent,) = self.push(cotangents), tangents
        if tangent is None or not self.curved:
            return [result]
        require_zero_at(tangent, self.undefined)
        return [self._curvature.add_product(result, tangent)]


class WeightedSum(Operation):
    """``Σ weight_i · x_i`` with scalar weights. Inputs of `shapes` broadcast to `shape`."""

    def __init__(self, weights: list[float], shapes: list[Shape | None], shape: Shape) -> None:
        self._weights, self._shapes, self._shape = weights, shapes, shape
        # Broadcasting is what can mix entries. Without it, the count is zero: any number.
        self.independent_parts = int(any(given not in (None, shape) for given in shapes))

    def bind(self, deltas: Seeded, wanted: Sequence[bool]) -> Seeded:
        self.broadcast_delta = deltas[0] if self.independent_parts else None
        return super().bind(deltas, wanted)

    def push(self, tangents: Seeded) -> Seeded:
        result = None
        for tangent, weight in zip(tangents, self._weights, strict=True):
            if tangent is not None:
                term = align(tangent, len(self._shape))
                if result is None:
                    result = _times(term, weight)
                else:
                    result = result.add(in_order_of(result, term), alpha=weight)
        if result is not None and result.shape[1:] != self._shape:
            result = result.expand(-1, *self._shape)
        return [result]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        (cotangent,) = cotangents
        return [
            _times(unbroadcast(cotangent, shape), weight)
            if want and cotangent is not None and shape is not None
            else None
            for want, weight, shape in zip(wanted, self._weights, self._shapes, strict=True)
        ]


class Multiply(Operation):
    """``x₀ · x₁``, where inputs of `shapes` broadcast to `shape`.

    For each input that varies, `partners` holds the other one's value.
    """

    def __init__(self, partners: list[Tensor | None], shapes: list[Shape], shape: Shape) -> None:
        self._partners = {i: Factor(p) for i, p in enumerate(partners) if p is not None}
        self._shapes, self._ndim = shapes, len(shape)
        self.curved = len(self._partners) == 2
        self.has_scalar = any(partner.value.numel() == 1 for partner in self._partners.values())
        self.independent_parts = int(any(shapes[index] != shape for index in self._partners))

    def bind(self, deltas: Seeded, wanted: Sequence[bool]) -> Seeded:
        if self.curved and deltas[0] is not None:
            self._delta = Factor(deltas[0][0])
        self.broadcast_delta = deltas[0] if self.independent_parts else None
        return super().bind(deltas, wanted)

    def push(self, tangents: Seeded) -> Seeded:
        return [self._sum([(tangents[i], partner) for i, partner in self._partners.items()])]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        results: list[Tensor | None] = [None] * len(wanted)
        for index, partner in self._partners.items():
            if wanted[index]:
                terms = [(cotangents[0], partner)]
                terms += [(tangents[1 - index], self._delta)] if self.curved else []
                if (result := self._sum(terms)) is not None:
                    results[index] = unbroadcast(result, self._shapes[index])
        return results

    def both_zero(self) -> Tensor:
        """The entries at which both factors are zero, if both vary."""
        return (self._partners[0].value == 0) & (self._partners[1].value == 0)

    def _sum(self, terms: list[tuple[Tensor | None, Factor]]) -> Tensor | None:
        result = None
        for seeded, factor in terms:
            if seeded is not None:
                pair = align(seeded, self._ndim), factor.like(seeded)
                result = torch.mul(*pair) if result is None else result.addcmul_(*pair)
        return result


def _times(tensor: Tensor, weight: float) -> Tensor:
    return tensor if weight == 1 else tensor * weight


def pointwise_rule(node: NodeView, *, piecewise_linear: bool = False) -> list[Instruction]:
    """An entrywise function in which a single input varies, and is not broadcast."""
    varying = [index for index, slot in enumerate(node.inputs) if slot is not None]
    slot = node.inputs[varying[0]]
    if len(varying) > 1 or len(node.outputs) > 1 or node.shape_of(slot) != node.shape:
        raise Unsuited
    return [Instruction(Pointwise(node, varying[0], piecewise_linear), (slot,), node.outputs)]


def subtract_rule(node: NodeView) -> list[Instruction]:
    return weighted_sum(node, [1, -node.option("alpha")])


def weighted_sum(node: NodeView, weights: list[float]) -> list[Instruction]:
    """The node as a `WeightedSum` of its inputs."""
    shapes = [None if slot is None else node.shape_of(slot) for slot in node.inputs]
    return node.just(WeightedSum(weights, shapes, node.shape))


def product(node: NodeView) -> list[Instruction]:
    """The node as a `Multiply` of its inputs."""
    names = zip(node.inputs, ("other", "self"), strict=True)
    # A product with an infinite factor stays infinite, so it has no slope by the other.
    partners = [
        None if slot is None else node.tensor(name).nan_to_num_(0, 0, 0) for slot, name in names
    ]
    shapes = [() if slot is None else node.shape_of(slot) for slot in node.inputs]
    return node.just(Multiply(partners, shapes, node.shape))

"""Functions of several tensors that treat each entry on its own.

The commonest is an activation's backward, ``δ f'(x)``, in a loss that differentiates the net.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from o2grad import internals
from o2grad.graph.engine import backpropagate, backward_through
from o2grad.graph.walk import edge_of, kind
from o2grad.operations.node_view import Instruction, NodeView, Unsuited
from o2grad.operations.operation import Operation, Seeded, require_zero_at
from o2grad.operations.pointwise import Factor

Derivatives = tuple[dict[int, Tensor], dict[tuple[int, int], Tensor]]
"""``∂f/∂x_i`` and ``δ ∂²f/∂x_i ∂x_j``, by the numbers of the inputs."""

# An activation's slope as a function of its result, and that function's derivative. The second
# derivative is -2 for both.
_BY_RESULT: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {
    "TanhBackwardBackward0": lambda y: (torch.addcmul(y.new_ones(()), y, y, value=-1), y * -2),
    "SigmoidBackwardBackward0": lambda y: (y * (1 - y), 1 - 2 * y),
}
_MASKS = ("HardtanhBackwardBackward0", "LeakyReluBackwardBackward0", "ThresholdBackwardBackward0")


def _of_backward(slope: Tensor, change: Tensor, incoming: Tensor, delta: Tensor) -> Derivatives:
    """The derivatives of ``incoming · slope(y)`` by both, given the slope's `change` with `y`."""
    mixed = delta * change
    curvatures = {(0, 1): mixed, (1, 0): mixed, (1, 1): (delta * incoming).mul_(-2)}
    return {0: slope, 1: incoming * change}, curvatures


class Entrywise(Operation):
    """``y = f(x₀, x₁, …)`` entry by entry, where all inputs that vary have the output's shape.

    `bind` takes each ``∂f/∂x_i`` and ``δ ∂²f/∂x_i ∂x_j`` from the node's own backward, or for the
    commonest activations from closed forms.
    """

    independent_parts = 0

    def __init__(self, node: NodeView) -> None:
        self._node = node.grad_fn
        self.linear_unless_curved = kind(self._node) in _MASKS
        self._varying = [index for index, slot in enumerate(node.inputs) if slot is not None]
        self._slopes: dict[int, Factor] = {}
        self._curvatures: dict[int, dict[int, Factor]] = {index: {} for index in self._varying}
        """By the numbers of two inputs. Those that are zero are left out."""
        self._undefined: list[tuple[int, Tensor]] = []
        """Inputs, each with entries at which a curvature by it is not finite."""

    def bind(self, deltas: Seeded, wanted: Sequence[bool]) -> Seeded:
        assert deltas[0] is not None
        slopes, curvatures = self._derivatives(deltas[0][0])
        self._slopes = {row: Factor(slopes[row]) for row in self._varying if row in slopes}
        for (row, column), curvature in curvatures.items():
            if row not in self._varying or column not in self._varying:
                continue
            # One fast pass tells that it is finite and not zero, unless its entries cancel.
            if not math.isfinite(total := curvature.sum().item()):
                self._undefined.append((column, undefined := ~curvature.isfinite()))
                curvature = curvature.masked_fill(undefined, 0)
            if total or curvature.any():
                self._curvatures[row][column] = Factor(curvature)
        self.curved, self.singular = any(self._curvatures.values()), bool(self._undefined)
        del self._node
        return super().bind(deltas, wanted)

    def _derivatives(self, delta: Tensor) -> Derivatives:
        if formula := _BY_RESULT.get(kind(self._node)):
            with suppress(AttributeError):  # The node's own backward needs no private name.
                incoming, y = (internals.saved(self._node, n) for n in ("grad_output", "output"))
                if incoming is not None and y is not None and incoming.shape == y.shape:
                    return _of_backward(*formula(y.detach()), incoming.detach(), delta)
        edges = self._node.next_functions
        curvatures: dict[tuple[int, int], Tensor] = {}
        with torch.enable_grad():
            found = backward_through(self._node, [delta.new_ones(delta.shape)])
        slopes = {row: slope for row in self._varying if (slope := found[row]) is not None}
        for row, slope in slopes.items():
            second = backpropagate([(edge_of(slope), delta)] if slope.requires_grad else [], edges)
            curvatures |= {(row, c): second[edges[c]] for c in self._varying if edges[c] in second}
        return {row: slope.detach() for row, slope in slopes.items()}, curvatures

    def push(self, tangents: Seeded) -> Seeded:
        result = None
        for index, slope in self._slopes.items():
            result = slope.add_product(result, tangents[index])
        return [result]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        for index, undefined in self._undefined:
            require_zero_at(tangents[index], undefined)
        results: list[Tensor | None] = [None] * len(wanted)
        for row, slope in self._slopes.items():
            if wanted[row]:
                result = slope.add_product(None, cotangents[0])
                for column, curvature in self._curvatures[row].items() if self.curved else ():
                    result = curvature.add_product(result, tangents[column])
                results[row] = result
        return results


def entrywise_rule(node: NodeView) -> list[Instruction]:
    """An entrywise function in which the inputs that vary are distinct, and are not broadcast."""
    slots = [slot for slot in node.inputs if slot is not None]
    if len(set(slots)) < len(slots) or any(node.shape_of(slot) != node.shape for slot in slots):
        raise Unsuited
    return node.just(Entrywise(node))

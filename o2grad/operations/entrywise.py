"""Functions of several tensors that treat each entry on its own.

The commonest is an activation's backward, ``δ f'(x)``, in a loss that differentiates the net.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from o2grad.graph.engine import backpropagate, backward_through
from o2grad.graph.walk import edge_of
from o2grad.operations.node_view import Instruction, NodeView, Unsuited
from o2grad.operations.operation import Operation, Seeded, require_zero_at, undefined_entries
from o2grad.operations.pointwise import Factor


class Entrywise(Operation):
    """``y = f(x₀, x₁, …)`` entry by entry, where all inputs that vary have the output's shape.

    `bind` takes each ``∂f/∂x_i`` and ``δ ∂²f/∂x_i ∂x_j`` from the node's own backward.
    """

    independent_parts = 0
    linear_unless_curved = False

    def __init__(self, node: NodeView) -> None:
        self._node = node.grad_fn
        self._varying = [index for index, slot in enumerate(node.inputs) if slot is not None]
        self._slopes: dict[int, Factor] = {}
        self._curvatures: dict[int, dict[int, Factor]] = {index: {} for index in self._varying}
        """By the numbers of two inputs. Those that are zero are left out."""
        self._undefined: list[tuple[int, Tensor]] = []
        """Inputs, each with entries at which a curvature by it is not finite."""

    def bind(self, deltas: Seeded, wanted: Sequence[bool]) -> Seeded:
        assert deltas[0] is not None
        delta, edges = deltas[0][0], self._node.next_functions
        with torch.enable_grad():
            slopes = backward_through(self._node, [delta.new_ones(delta.shape)])
        for row in self._varying:
            if (slope := slopes[row]) is None:
                continue
            self._slopes[row] = Factor(slope.detach())
            found = backpropagate([(edge_of(slope), delta)] if slope.requires_grad else [], edges)
            for column in self._varying:
                if (curvature := found.get(edges[column])) is not None and curvature.any():
                    if (undefined := undefined_entries(curvature)) is not None:
                        self._undefined.append((column, undefined))
                        curvature = curvature.masked_fill(undefined, 0)
                    self._curvatures[row][column] = Factor(curvature)
        self.curved, self.singular = any(self._curvatures.values()), bool(self._undefined)
        del self._node
        return super().bind(deltas, wanted)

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

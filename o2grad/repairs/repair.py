"""A repair: an autograd node restated in simpler operations, whose derivatives are right."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad import internals
from o2grad.graph.walk import Edge, edge_of, placeholder
from o2grad.internals import Node

Function = Callable[..., Tensor | Sequence[Tensor | None]]


class Repair(NamedTuple):
    """The node's outputs, from number `first` on, are ``function(*values)``.

    The values come from `edges`; those beyond the last edge are constants.
    """

    function: Function
    values: Sequence[Tensor | None]
    edges: Sequence[Edge | None]
    first: int = 0

    def redirections(self, node: Node) -> dict[Edge, Edge]:
        """Run `function`, and give the edges that lead from `node` into its graph and back out."""
        redirected: dict[Edge, Edge] = {}
        leaves = [None if value is None else value.detach().clone() for value in self.values]
        for leaf, edge in zip(leaves, self.edges, strict=False):
            if leaf is not None and edge is not None and edge[0] is not None:
                redirected[edge_of(leaf.requires_grad_())] = edge
        with torch.enable_grad():
            results = self.function(*leaves)
            outputs = [results] if isinstance(results, Tensor) else results
            for number, output in enumerate(outputs, self.first):
                if output is not None:
                    # The alias keeps the new graph alive even if it ends in a custom Function.
                    varying = output if output.requires_grad else output.detach().requires_grad_()
                    redirected[node, number] = edge_of(varying[...])
        return redirected


RepairMaker = Callable[[Node], Repair | None]
"""Makes the repair of a node, or gives `None` where PyTorch's own derivatives will do."""


def of_saved(node: Node, function: Function, *names: str) -> Repair:
    """A function of the node's saved tensors, which are named in the order of its edges."""
    values = [internals.saved(node, name) for name in names]
    return Repair(function, values, node.next_functions)


def blank(node: Node, shape: Sequence[int]) -> Tensor:
    """Stands for an input that the node did not save, because no derivative depends on it."""
    return placeholder((node, 0), shape)

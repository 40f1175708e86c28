"""Walking an autograd graph, and running parts of it without the engine."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from o2grad.internals import Node

Edge = tuple[Node, int]
"""One output of a forward operation: its node, and the output's number."""

LEAF = "AccumulateGrad"
_RESHAPES = {
    f"{name}Backward0" for name in ("View", "UnsafeView", "ReshapeAlias", "Clone", "Alias")
}


def kind(node: Node) -> str:
    return type(node).__name__


def edge_of(tensor: Tensor) -> Edge:
    node, number, *_ = get_gradient_edge(tensor)
    return node, number


def children(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def before_reshapes(edge: Edge) -> Edge:
    """Where the entries at `edge` come from, in the same order."""
    while kind(edge[0]) in _RESHAPES:
        edge = edge[0].next_functions[0]
    return edge


def forward_order(
    roots: Iterable[Node], inputs: Callable[[Node], Iterable[Node]] = children
) -> list[Node]:
    """Every node that the roots depend on, each after its inputs."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen:
                seen.add(node)
                stack.append((node, iter(inputs(node))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


class Root(NamedTuple):
    """A loss as a backward met it: ``weight * value`` is what was differentiated."""

    edge: GradientEdge
    value: Tensor
    weight: Tensor | None

    @staticmethod
    def of(loss: Tensor, weight: Tensor | None = None) -> "Root":
        factor = None if weight is None else weight.detach().clone()
        return Root(get_gradient_edge(loss), loss.detach().clone(), factor)


MODULE_HOOK = "BackwardHookFunctionBackward"


COMPILED = "CompiledFunctionBackward"

"""Walking an autograd graph."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from o2grad.internals import Node, output_type

Edge = tuple[Node, int]
"""One output of a forward operation: its node, and the output's number."""

# The kinds of node of a leaf, of a module's backward hooks, and of code from `torch.compile`.
LEAF = "AccumulateGrad"
MODULE_HOOK = "BackwardHookFunctionBackward"
COMPILED = "CompiledFunctionBackward"
_RESHAPES = {
    f"{name}Backward0" for name in ("View", "UnsafeView", "ReshapeAlias", "Clone", "Alias")
}


def kind(node: Node) -> str:
    """The name of the node's class, such as ``"AddmmBackward0"``."""
    return type(node).__name__


def edge_of(tensor: Tensor) -> Edge:
    """Where the gradient of a tensor that requires one goes: for a leaf, to its accumulator."""
    node, number, *_ = get_gradient_edge(tensor)
    return node, number


def output_edge(tensor: Tensor) -> Edge:
    """The output of a node that `tensor` is. For a leaf or a constant, the node is `None`."""
    return tensor.grad_fn, tensor.output_nr


def placeholder(edge: Edge, shape: Sequence[int] | None = None) -> Tensor:
    """Zeros of the edge's dtype and device that take no memory; by default, of its shape too."""
    own_shape, dtype, device = output_type(*edge)
    return torch.zeros((), dtype=dtype, device=device).expand(own_shape if shape is None else shape)


def children(node: Node) -> list[Node]:
    """The nodes that made the inputs of `node`."""
    return [child for child, _ in node.next_functions if child is not None]


def before_reshapes(edge: Edge) -> Edge:
    """`edge`, followed back through the views and copies that keep the order of the entries."""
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
    """A loss whose Hessian may be read. `weight` is the ``c`` of ``loss.backward(c)``, if any."""

    edge: GradientEdge
    value: Tensor
    weight: Tensor | None

    @staticmethod
    def of(loss: Tensor, weight: Tensor | None = None) -> "Root":
        factor = None if weight is None else weight.detach().clone()
        return Root(get_gradient_edge(loss), loss.data.clone(), factor)

"""Walking an autograd graph, and running parts of it without the engine."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from o2grad import internals
from o2grad.errors import O2Error
from o2grad.internals import Node

Edge = tuple[Node, int]
"""One output of a forward operation: its node, and the output's number."""

LEAF = "AccumulateGrad"
ONCE_DIFFERENTIABLE = (
    "Its backward is marked once_differentiable, so its curvature is unknown. Write the backward "
    "in differentiable PyTorch operations and remove that decorator."
)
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


def backward_through(node: Node, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """The gradients that `node` hands on, in the shapes and dtypes of its inputs."""
    if kind(node) == "Error":
        raise O2Error(ONCE_DIFFERENTIABLE)
    results = internals.run_node(node, gradients)
    for index, (child, number) in enumerate(node.next_functions):
        result = results[index]
        if child is None or result is None:
            results[index] = None
            continue
        shape, dtype, device = internals.output_types(child)[number]
        result = result.to_dense()
        if result.shape != shape:
            result = result.sum_to_size(shape)
        results[index] = result.to(device, dtype)
    return results


def propagate(seeds: Iterable[tuple[Tensor, Tensor]], ends: Collection[Edge]) -> dict[Edge, Tensor]:
    """Backpropagate from ``(tensor, gradient)`` pairs to leaves and to `ends`, and no further."""
    pending: dict[Edge, Tensor] = {}

    def deposit(edge: Edge, gradient: Tensor) -> None:
        pending[edge] = pending[edge] + gradient if edge in pending else gradient

    def inner(edges: Iterable[Edge]) -> list[Node]:
        return [e[0] for e in edges if e[0] is not None and e not in ends and kind(e[0]) != LEAF]

    for tensor, gradient in seeds:
        if tensor.requires_grad:
            deposit(edge_of(tensor), gradient)
    for node in reversed(forward_order(inner(pending), lambda node: inner(node.next_functions))):
        edges = [(node, number) for number in range(len(internals.output_types(node)))]
        gradients = [None if edge in ends else pending.pop(edge, None) for edge in edges]
        if any(gradient is not None for gradient in gradients):
            results = backward_through(node, gradients)
            for edge, result in zip(node.next_functions, results, strict=True):
                if result is not None:
                    deposit(edge, result)
    return pending


def tensors_in(value: Any, depth: int = 6, *, objects: bool = False) -> Iterator[Tensor]:
    """The tensors in nested lists, tuples, mappings and dataclasses, or in any `objects`."""
    if isinstance(value, Tensor):
        yield value
        return
    if isinstance(value, Mapping):
        value = list(value.values())
    elif objects and not (callable(value) or isinstance(value, list | tuple)):
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        value = [getattr(value, name, None) for name in names]
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if depth and isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item, depth - 1, objects=objects)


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

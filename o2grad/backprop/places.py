"""Saying where in the model a node of its graph lies."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from o2grad import internals
from o2grad.capture.calls import maker
from o2grad.graph.walk import Edge, kind
from o2grad.internals import Node

Inputs = Mapping[Node, Sequence[Edge | None]]


def operation(node: Node) -> str:
    """As the user wrote it, with the node's own name: ``embedding_bag (EmbeddingBagBackward0)``."""
    name = kind(node)
    stem = re.sub(r"(Backward)+\d*$", "", name)
    if internals.is_python(node):
        return f"the Function {stem}"
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", stem).lower()
    return name if stem == name else f"{words} ({name})"


def place(node: Node, graph: Inputs, parameter: Callable[[Node], str | None]) -> str:
    """The operation, the module that called it if that is known, and the nearest parameter."""
    text = operation(node)
    if layer := maker(node, graph):
        text += f" in the layer {layer!r}"
    if name := _nearest(node, lambda current: _children(graph.get(current, ())), parameter):
        layer = name.rpartition(".")[0]
        text += f", after the parameter {name!r}" + (f" of the layer {layer!r}" if layer else "")
    return text


def _children(edges: Iterable[Edge | None]) -> list[Node]:
    return [edge[0] for edge in edges if edge and edge[0] is not None]


def _nearest(
    node: Node, children: Callable[[Node], list[Node]], parameter: Callable[[Node], str | None]
) -> str | None:
    queue, seen = [node], {node}
    for current in queue:
        if name := parameter(current):
            return name
        fresh = [child for child in children(current) if child not in seen]
        seen.update(fresh)
        queue += fresh
    return None

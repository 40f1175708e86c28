"""Saying where in the model a node of its graph lies, for the message of an error."""

import re
from collections.abc import Callable, Mapping, Sequence

from o2grad import internals
from o2grad.capture.calls import calling_module
from o2grad.graph.walk import Edge, kind
from o2grad.internals import Node

Graph = Mapping[Node, Sequence[Edge | None]]
"""Each node with its input edges."""


def place(node: Node, graph: Graph, parameter_name: Callable[[Node], str | None]) -> str:
    """The operation, the module that called it if that is known, and the nearest parameter."""
    text = _operation(node)
    if layer := calling_module(node, graph):
        text += f" in the layer {layer!r}"
    if name := next(filter(None, map(parameter_name, _nearest_first(node, graph))), None):
        layer = name.rpartition(".")[0]
        text += f", after the parameter {name!r}" + (f" of the layer {layer!r}" if layer else "")
    return text


def _operation(node: Node) -> str:
    """As the user wrote it, with the node's own name: ``embedding_bag (EmbeddingBagBackward0)``."""
    name = kind(node)
    stem = re.sub(r"(Backward)+\d*$", "", name)
    if internals.is_python(node):
        return f"the Function {stem}"
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", stem).lower()
    return name if stem == name else f"{words} ({name})"


def _nearest_first(node: Node, graph: Graph) -> list[Node]:
    """`node` and all that it depends on, by their distance from it."""
    queue, seen = [node], {node, None}
    for current in queue:
        for child, _ in filter(None, graph.get(current, ())):
            if child not in seen:
                seen.add(child)
                queue.append(child)
    return queue

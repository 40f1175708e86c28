"""Marking the tensors that a criterion was given, where the network ends and the loss begins.

`Hessian.gauss_newton` splits the graph there.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from o2grad import internals
from o2grad.graph import marks
from o2grad.graph.walk import Edge, edge_of, output_edge
from o2grad.internals import Node
from o2grad.state.containers import find, is_data, tensors_in


class CriterionCall:
    """One call of a criterion. Make it before the call, which may overwrite the `arguments`."""

    def __init__(self, arguments: Any) -> None:
        # An argument may be an object that holds the predictions, such as a distribution.
        tensors = [t for t in find(Tensor, arguments, objects=is_data) if t.requires_grad]
        self._leaves = [edge_of(t) for t in tensors if t.is_leaf and torch.is_grad_enabled()]
        self._given = [
            (t, internals.version(t), _edge(t), _edge(internals.view_base(t)))
            for t in tensors
            if not t.is_leaf
        ]

    def mark(self, result: Any) -> None:
        """Tie the arguments to the result by a token, since a reference would keep them alive."""
        token = object()
        edges = []
        for tensor, version, edge, base in self._given:
            # An in-place operation on a view continues the graph from the view's base.
            overwritten = internals.version(tensor) != version
            edges += [e for e in (edge, base if overwritten else None) if e is not None]
        for node, number in edges:
            node.metadata.setdefault(marks.PREDICTIONS, []).append((token, number))
        for loss in tensors_in(result):
            if (end := _edge(loss)) is not None and end not in edges:
                end[0].metadata.setdefault(marks.CRITERIA, {})[token] = self._leaves


def predictions(nodes: Iterable[Node]) -> list[Edge]:
    """The edges that a criterion was given, for each of its calls whose result is in `nodes`."""
    noted = [(node, notes) for node in nodes if (notes := node.metadata)]
    calls = {token: leaves for _, n in noted for token, leaves in n.get(marks.CRITERIA, {}).items()}
    marked = [
        (node, number)
        for node, notes in noted
        for token, number in notes.get(marks.PREDICTIONS, ())
        if token in calls
    ]
    return [*marked, *itertools.chain(*calls.values())]


def _edge(tensor: Any) -> Edge | None:
    return None if tensor is None or tensor.grad_fn is None else output_edge(tensor)

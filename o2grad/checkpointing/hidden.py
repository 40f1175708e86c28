"""A segment's graph hidden behind one node, whose derivatives of every order are such nodes again.

A backward with `create_graph` then builds no graph inside a segment. The next backward builds it,
uses it and drops it, one segment at a time.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from o2grad import internals
from o2grad.errors import O2Error
from o2grad.graph.engine import Gradients, backpropagate
from o2grad.graph.saved import SECOND_BACKWARD
from o2grad.graph.walk import Edge, edge_of

HIDDEN_GRAPH = "o2grad.hidden_graph"
"""The key of a `Recomputed` node's `HiddenGraph` in its metadata, until the node is freed."""


class HiddenGraph(NamedTuple):
    """The graph from the `roots` down to the `ends`, or one of its derivatives."""

    roots: list[Edge | None]
    ends: list[Edge]
    anchors: list[Tensor]
    """For each end, a tensor that the gradient at that end is passed on to."""
    seed_counts: tuple[int, ...] = ()
    """For each time that the graph has been differentiated, how many gradients went in."""


class Recomputed(torch.autograd.Function):
    """The node that stands for a `HiddenGraph`.

    Its inputs are the graph's anchors, then its *seeds*: the gradients that went in each time that
    it was differentiated. Its `results` are already known.
    """

    @staticmethod
    def forward(ctx: Any, graph: HiddenGraph, results: Gradients, *inputs: Tensor | None) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[len(graph.anchors) :])
        ctx.metadata[HIDDEN_GRAPH] = graph
        return tuple(None if result is None else result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if HIDDEN_GRAPH not in ctx.metadata:
            raise RuntimeError(SECOND_BACKWARD)
        # In a list, so that `run_hidden` can drop the graph, which is then freed as it is used.
        seeds, graphs = ctx.saved_tensors, [ctx.metadata[HIDDEN_GRAPH]]
        if not internals.backward_keeps_graph():
            del ctx.metadata[HIDDEN_GRAPH]
        given = [gradient for gradient in gradients if gradient is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        differentiable = torch.is_grad_enabled()

        def run_hidden() -> list[Tensor | None]:
            roots, ends = expand(graphs[0], [leaf_like(seed) for seed in seeds])
            if not differentiable:
                graphs.clear()
            return _propagate(roots, gradients, ends)

        results = internals.in_own_backward(run_hidden, given[0].device)
        if differentiable:
            graph = graphs[0]._replace(seed_counts=(*graphs[0].seed_counts, len(gradients)))
            results = Recomputed.apply(graph, results, *graph.anchors, *seeds, *gradients)
        return None, None, *results


def leaf_like(seed: Tensor | None) -> Tensor | None:
    """A leaf with the seed's value, at which the gradient by that seed can be collected."""
    return None if seed is None else nn.Parameter(seed.detach())


def edge_to(tensor: Tensor | None) -> Edge | None:
    return edge_of(tensor) if tensor is not None and tensor.requires_grad else None


def expand(graph: HiddenGraph, seeds: Gradients) -> tuple[list[Edge | None], list[Edge | None]]:
    """Build the graph that a node stands for, by differentiating once for each group of `seeds`.

    It returns the edges of the node's results, and those of its inputs.
    """
    roots: list[Edge | None] = list(graph.roots)
    ends: list[Edge | None] = list(graph.ends)
    for count in graph.seed_counts:
        level, seeds = seeds[:count], seeds[count:]
        with torch.enable_grad():
            roots = [edge_to(result) for result in _propagate(roots, level, ends)]
        ends += map(edge_to, level)
    return roots, ends


def _propagate(
    roots: list[Edge | None], gradients: Gradients, ends: list[Edge | None]
) -> list[Tensor | None]:
    """The gradients at `ends`. `roots` is emptied, so that the graph is freed on the way."""
    pairs = zip(roots, gradients, strict=True)
    seeds = [(edge, value) for edge, value in pairs if edge is not None and value is not None]
    del pairs
    roots.clear()
    found = backpropagate(seeds, ends, dense=False)
    if not found.keys() <= set(ends):
        raise O2Error(
            "A derivative of the recomputed module depends on a tensor that its forward did "
            "not use. Differentiate the plain module instead."
        )
    return [None if edge is None else found.get(edge) for edge in ends]

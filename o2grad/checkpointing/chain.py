"""Putting a chain of pieces in place of a forward pass's graph, where nothing can tell."""

import bisect
import sys
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from o2grad import internals
from o2grad.checkpointing.hidden import HIDDEN_GRAPH, HiddenGraph, Recomputed
from o2grad.checkpointing.recorder import Recorder
from o2grad.graph.engine import latest_first
from o2grad.graph.walk import Edge
from o2grad.internals import Node
from o2grad.state.containers import find, replace


class NodeGroup(NamedTuple):
    """What the nodes of one piece have in common."""

    segment: int
    outputs: int
    """A bit for each output that they serve, so that one output's backward frees no other's."""


def chained(box: list[Any], recorder: Recorder) -> Any:
    """The output in `box`, with one node for each segment behind it; `None` if that would show.

    Any other tensor of the pass that is still in use keeps its history, which stays outside.
    """
    outputs = _unshared(box)
    # A chained output is a tensor of its own, so autograd would not know what it aliases.
    users = Counter(map(_memory, (*outputs.values(), *_others(recorder, outputs).values())))
    outputs = {edge: tensor for edge, tensor in outputs.items() if users[_memory(tensor)] == 1}
    others = _others(recorder, outputs)
    first, end = recorder.cuts[0], internals.sequence_number()

    def is_new(edge: Edge) -> bool:
        return edge[0] is not None and first <= internals.sequence_number(edge[0]) < end

    outside = set(latest_first([edge[0] for edge in others if is_new(edge)], is_new))

    def is_inside(edge: Edge) -> bool:
        return is_new(edge) and edge[0] not in outside

    outputs = {edge: tensor for edge, tensor in outputs.items() if is_inside(edge)}
    nodes = list(latest_first([node for node, _ in outputs], is_inside))[::-1]
    if not nodes or any(map(internals.is_python, nodes)):
        return None
    groups = _groups(nodes, recorder.cuts, outputs)
    roots: dict[NodeGroup, dict[Edge, None]] = {group: {} for group in groups.values()}
    ends: dict[NodeGroup, dict[Edge, None]] = {group: {} for group in roots}
    anchors: dict[Edge, Tensor] = {}
    for node, group in groups.items():
        for edge in node.next_functions:
            if edge[0] is None or groups.get(edge[0]) == group:
                continue
            ends[group][edge] = None
            if edge[0] in groups:
                roots[groups[edge[0]]][edge] = None
            elif hasattr(edge[0], "variable"):
                anchors[edge] = edge[0].variable
            elif edge not in others:
                return None
            elif edge not in anchors:
                anchors[edge] = Anchor.apply(others[edge])
    for edge in outputs:
        roots[groups[edge[0]]][edge] = None

    replaced = {}
    for group in sorted(roots, key=lambda group: (group.segment, -group.outputs.bit_count())):
        graph = HiddenGraph(
            [*roots[group]], [*ends[group]], [anchors[edge] for edge in ends[group]]
        )
        values = [outputs[edge] if edge in outputs else _placeholder(edge) for edge in roots[group]]
        results = Recomputed.apply(graph, values, *graph.anchors)
        for edge, value, result in zip(roots[group], values, results, strict=True):
            replaced[id(value)] = result
            anchors[edge] = Anchor.apply(result) if edge in outputs else result
    originals = {id(tensor) for tensor in outputs.values()}
    return replace(Tensor, lambda t: replaced[id(t)] if id(t) in originals else t, box[0])


def _edge(tensor: Tensor) -> Edge:
    return tensor.grad_fn, tensor.output_nr


def _unshared(box: list[Any]) -> dict[Edge, Tensor]:
    """The tensors in `box` that nothing else refers to, such as a hook or another of them."""
    control = [torch.empty(0, device="cpu")[:]]
    tensors = find(Tensor, [box, control])
    # Each appearance is one reference from its container and one from `tensors`.
    appearances = Counter(map(id, tensors))
    spare = [sys.getrefcount(tensor) - 2 * appearances[id(tensor)] for tensor in tensors]
    held = [_base_references(tensor) for tensor in tensors]
    bases = {id(internals.view_base(tensor)) for tensor in tensors}
    return {
        _edge(tensor): tensor
        for tensor, own, base in zip(tensors, spare, held, strict=True)
        if own <= spare[-1]
        and base <= held[-1]
        and not (id(tensor) in bases or tensor.retains_grad)
    }


def _base_references(tensor: Tensor) -> int:
    base = internals.view_base(tensor)
    return 0 if base is None else sys.getrefcount(base)


def _memory(tensor: Tensor) -> object:
    return tensor.untyped_storage() if internals.has_own_memory(tensor) else id(tensor)


def _others(recorder: Recorder, outputs: dict[Edge, Tensor]) -> dict[Edge, Tensor]:
    """The other tensors with a history that the pass met and that are still alive."""
    own = {id(t) for output in outputs.values() for t in (output, internals.view_base(output))}
    others = {}
    for key, tensor in list(recorder.tensors.items()):
        # A view that was overwritten in a way that autograd forbids has no history to ask for.
        with suppress(RuntimeError):
            if (key not in own or _is_older(tensor, recorder)) and tensor.grad_fn is not None:
                others[_edge(tensor)] = tensor
    return others


def _is_older(tensor: Tensor, recorder: Recorder) -> bool:
    return (
        tensor.grad_fn is not None and internals.sequence_number(tensor.grad_fn) < recorder.cuts[0]
    )


def _groups(
    nodes: list[Node], cuts: list[int], outputs: dict[Edge, Tensor]
) -> dict[Node, NodeGroup]:
    """Where each node goes. `nodes` has each after its inputs, and so has the result."""
    served = dict.fromkeys(nodes, 0) | {node: 1 << bit for bit, (node, _) in enumerate(outputs)}
    for node in reversed(nodes):
        for child, _ in node.next_functions:
            if child in served:
                served[child] |= served[node]
    groups: dict[Node, NodeGroup] = {}
    for node in nodes:
        earlier = [groups[child].segment for child, _ in node.next_functions if child in groups]
        segment = max([bisect.bisect(cuts, internals.sequence_number(node)), *earlier])
        groups[node] = NodeGroup(segment, served[node])
    return groups


def _placeholder(edge: Edge) -> Tensor:
    """A tensor of the edge's type that takes no memory."""
    shape, dtype, device = internals.output_type(*edge)
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


class Anchor(torch.autograd.Function):
    """A hollow tensor whose gradient goes to the input as it is now, whatever overwrites it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.metadata[HIDDEN_GRAPH] = HiddenGraph([_edge(tensor)], [], [])
        return _placeholder(_edge(tensor)).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient

"""Replacing the graph of a recorded forward pass by a chain with one node for each segment.

The chain is what saves memory at second order. Its outputs are new tensors, so it takes in only
the part of the graph whose tensors nothing else can still reach. The rest stays as it is.
"""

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
from o2grad.graph.walk import Edge, output_edge, placeholder
from o2grad.internals import Node
from o2grad.state.containers import find, replace


class NodeGroup(NamedTuple):
    """What the nodes that are hidden behind one node of the chain have in common."""

    segment: int
    outputs: int
    """A bit for each output that they serve, so that one output's backward frees no other's."""


def chained(output_list: list[Any], recorder: Recorder) -> Any:
    """The output of the recorded pass, with a chain in place of as much of its graph as possible.

    The output is popped from `output_list`, so that no variable of the caller holds it.
    """
    tensors = list({id(t): t for t in find(Tensor, output_list) if t.grad_fn is not None}.values())
    stand_ins = {id(tensor): tensor.detach() for tensor in tensors}
    # The output's containers are dropped here. One that a hook kept goes on holding its tensors.
    skeleton = replace(Tensor, lambda t: stand_ins.get(id(t), t), output_list.pop())
    replacements = _chain(_unshared(tensors), recorder)
    results = {id(stand_ins[id(t)]): replacements.get(output_edge(t), t) for t in tensors}
    return replace(Tensor, lambda t: results.get(id(t), t), skeleton)


def _unshared(tensors: list[Tensor]) -> dict[Edge, Tensor]:
    """Those of `tensors` that only this list holds, and whose base, if any, only they hold.

    A hook that kept an output may ask for the gradient by it, so that output must not be replaced.
    Only a reference count can tell: a weak reference would answer once the tensor was gone, when
    it is too late to return it.
    """

    def references(tensor: Tensor) -> tuple[int, int]:
        base = internals.view_base(tensor)
        return sys.getrefcount(tensor), 0 if base is None else sys.getrefcount(base)

    # An unshared view to compare with, since its counts differ between versions of Python.
    tensors.append(torch.empty(0, device="cpu")[:])
    *counts, (lone, lone_base) = map(references, tensors)
    tensors.pop()
    return {
        output_edge(tensor): tensor
        for tensor, (own, base) in zip(tensors, counts, strict=True)
        if own <= lone and base <= lone_base and not tensor.retains_grad
    }


def _chain(outputs: dict[Edge, Tensor], recorder: Recorder) -> dict[Edge, Tensor]:
    """A tensor at the end of a chain for each of the `outputs` that can have one."""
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
    if any(map(internals.is_python, nodes)):
        return {}
    return _link(_groups(nodes, recorder.cuts, outputs), outputs, others)


def _link(
    groups: dict[Node, NodeGroup], outputs: dict[Edge, Tensor], others: dict[Edge, Tensor]
) -> dict[Edge, Tensor]:
    """Make a `Recomputed` node for each group, and return the new tensors for the `outputs`.

    There are none if a group reads from an edge outside the chain whose tensor is gone, since a
    node can be attached only to a tensor.
    """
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
                return {}
            elif edge not in anchors:
                anchors[edge] = Anchor.apply(others[edge])
    for edge in outputs:
        roots[groups[edge[0]]][edge] = None

    replacements = {}
    for group in sorted(roots, key=lambda group: (group.segment, -group.outputs.bit_count())):
        inputs = [anchors[edge] for edge in ends[group]]
        graph = HiddenGraph([*roots[group]], [*ends[group]], inputs)
        values = [outputs[edge] if edge in outputs else placeholder(edge) for edge in roots[group]]
        for edge, result in zip(
            roots[group], Recomputed.apply(graph, values, *inputs), strict=True
        ):
            if edge in outputs:
                replacements[edge] = result
            anchors[edge] = Anchor.apply(result) if edge in outputs else result
    return replacements


def _memory(tensor: Tensor) -> object:
    return tensor.untyped_storage() if internals.has_own_memory(tensor) else id(tensor)


def _others(recorder: Recorder, outputs: dict[Edge, Tensor]) -> dict[Edge, Tensor]:
    """The other tensors with a history that the pass met and that are still alive."""
    own = {id(t) for output in outputs.values() for t in (output, internals.view_base(output))}
    others = {}
    for key, tensor in list(recorder.tensors.items()):
        # A view that was overwritten in a way that autograd forbids has no history to ask for.
        with suppress(RuntimeError):
            if (key not in own or _predates(tensor, recorder)) and tensor.grad_fn is not None:
                others[output_edge(tensor)] = tensor
    return others


def _predates(tensor: Tensor, recorder: Recorder) -> bool:
    """Whether the tensor was computed before the recorded pass began."""
    node = tensor.grad_fn
    return node is not None and internals.sequence_number(node) < recorder.cuts[0]


def _groups(
    nodes: list[Node], cuts: list[int], outputs: dict[Edge, Tensor]
) -> dict[Node, NodeGroup]:
    """The group of each node. `nodes` lists each after its inputs, and so does the result."""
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


class Anchor(torch.autograd.Function):
    """A placeholder whose gradient goes to the input's present node.

    A later in-place operation gives the input another node, and leaves the placeholder's alone.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.metadata[HIDDEN_GRAPH] = HiddenGraph([output_edge(tensor)], [], [])
        return placeholder(output_edge(tensor)).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient

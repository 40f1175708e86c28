"""Cutting losses loose from a graph whose backward has run.

A loss that the user keeps or adds up would otherwise keep the graph's nodes. They hold no
activations by then, but they lie scattered over the heap, and glibc could not reuse the memory
between them. A tensor is cut only if it is *spent*: all of its graph has had its backward.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from o2grad import internals
from o2grad.capture.seal import Seal
from o2grad.graph import marks
from o2grad.graph.saved import SECOND_BACKWARD, GraphFreedError
from o2grad.graph.walk import Edge, children
from o2grad.internals import Node
from o2grad.state.containers import alive

# Subtracting this gives a tensor a node and keeps its value. No gradient ever reaches it.
with torch.inference_mode(False):
    _ZERO = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)


class LossHistory:
    """The mark on the node of a watched loss, or of a result of arithmetic on one."""

    __slots__ = ("__weakref__", "awaited", "loss", "original", "seal", "spent", "users")

    def __init__(self, loss: Tensor) -> None:
        self.loss = weakref.ref(loss)
        self.users: list[weakref.ref[LossHistory]] = []
        """The results that are made of this loss, of other such losses, and of constants alone."""
        self.awaited = 0
        """How many of the losses that this one is made of are not yet spent."""
        self.spent = False
        self.seal: weakref.ref[Seal] | None = None
        """That of the backward which spent it."""
        self.original: weakref.ref[_Original] | None = None
        """On the node that a cut has left: where the loss came from, while a seal holds that."""


class _Original:
    """An edge that takes weak references."""

    def __init__(self, edge: GradientEdge) -> None:
        self.edge = edge


def track_loss(loss: Tensor) -> None:
    """Note a watched loss. It is spent by a backward through it."""
    if marks.HISTORY not in (found := marks.on(loss.grad_fn)):
        found[marks.HISTORY] = LossHistory(loss)


def track_result(result: Tensor) -> None:
    """Note a result of arithmetic on watched losses. It is also spent once all of those are."""
    node: Node = result.grad_fn
    if marks.HISTORY in node.metadata:
        return
    history = node.metadata[marks.HISTORY] = LossHistory(result)
    if not (sources := _losses_beneath(node)):
        return
    for source in sources:
        if not source.spent:
            history.awaited += 1
            source.users.append(weakref.ref(history))
    if not history.awaited:
        seals = alive(source.seal for source in sources if source.seal)
        _spend([history], seals[-1] if seals else None)


def cut_loose(nodes: Iterable[Node], seal: Seal) -> None:
    """After a backward through these losses' nodes, leave their graph to `seal` alone."""
    _spend([node.metadata[marks.HISTORY] for node in nodes], seal)


def behind(edge: Edge) -> Edge | None:
    """The edge that a cut loss came from, or `None` if `edge` is not that of a cut loss."""
    history = None if edge[0] is None else edge[0].metadata.get(marks.HISTORY)
    if history is None or history.original is None:
        return None
    if (original := history.original()) is None:
        raise GraphFreedError
    return original.edge[:2]


def _losses_beneath(top: Node) -> list[LossHistory]:
    """The nearest losses that `top` is made of; none if it also has a graph that bypasses them."""
    sources, queue, seen = [], [top], {top}
    for node in queue:
        if not (inputs := children(node)):
            return []
        for child in inputs:
            if child not in seen:
                seen.add(child)
                if history := child.metadata.get(marks.HISTORY):
                    sources.append(history)
                else:
                    queue.append(child)
    return sources


def _spend(histories: list[LossHistory], seal: Seal | None) -> None:
    """Cut these losses, and the results that have waited only for them."""
    for history in histories:
        if history.spent:
            continue
        history.spent, history.seal = True, None if seal is None else weakref.ref(seal)
        if (loss := history.loss()) is not None and _can_be_cut(loss, history):
            _cut(loss, history, seal)
        for user in alive(history.users):
            user.awaited -= 1
            if not user.awaited:
                histories.append(user)


def _can_be_cut(loss: Tensor, history: LossHistory) -> bool:
    if loss.grad_fn is None or internals.view_base(loss) is not None or loss.retains_grad:
        return False
    # After an operation in place, the tensor has another node.
    return marks.on(loss.grad_fn).get(marks.HISTORY) is history


def _cut(loss: Tensor, history: LossHistory, seal: Seal | None) -> None:
    """Give `loss` a graph of one node, which refuses a backward as a freed graph does."""
    original = _Original(get_gradient_edge(loss))
    if seal is not None:
        seal.attachments.append(original)
    version = internals.version(loss)
    with torch.enable_grad():
        loss.detach_().sub_(_ZERO)
    # The value is the same, and other graphs may have saved it.
    internals.set_version(loss, version)
    node: Node = loss.grad_fn
    cut = node.metadata[marks.HISTORY] = LossHistory(loss)
    cut.spent, cut.seal, cut.original = True, history.seal, weakref.ref(original)
    node.register_prehook(_refuse)


def _refuse(_: Any) -> None:
    raise RuntimeError(SECOND_BACKWARD)

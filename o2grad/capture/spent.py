"""Cutting losses loose from a graph whose backward has run.

A kept loss would otherwise keep the graph's nodes. They hold no activations by then, but they lie
scattered over the heap, and glibc could not reuse the memory between them.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from o2grad import internals
from o2grad.capture.seal import Seal
from o2grad.errors import O2Error
from o2grad.graph import marks
from o2grad.graph.saved import GONE, SECOND_BACKWARD
from o2grad.graph.walk import Edge, children, forward_order
from o2grad.internals import Node


class _Tracked(threading.local):
    def __init__(self) -> None:
        self.losses: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


_tracked = _Tracked()


def track(loss: Tensor) -> None:
    """Note a watched loss, or a result of arithmetic on one."""
    _tracked.losses[id(loss)] = loss


def cut_loose(watched_nodes: list[Node], seal: Seal) -> None:
    """After a backward through these nodes, leave it to `seal` to keep their graph alive."""
    for node in watched_nodes:
        node.metadata.setdefault(marks.SPENT, None)
    for key, loss in list(_tracked.losses.items()):
        if loss.grad_fn is None or internals.view_base(loss) is not None or loss.retains_grad:
            del _tracked.losses[key]
        elif _is_spent(loss.grad_fn):
            del _tracked.losses[key]
            _cut(loss, seal)


def behind(edge: Edge) -> Edge | None:
    """The edge that a cut loss came from; `None` if this is no cut."""
    if edge[0] is None or (cut := edge[0].metadata.get(marks.SPENT)) is None:
        return None
    if (original := cut()) is None:
        raise O2Error(GONE)
    return original.edge[:2]


class _Original:
    def __init__(self, edge: GradientEdge) -> None:
        self.edge = edge


def _is_spent(root: Node) -> bool:
    """Whether every watched loss that went into this one has had its backward."""

    def is_loss(node: Node) -> bool:
        return marks.WATCHERS in node.metadata or marks.SPENT in node.metadata

    nodes = forward_order([root], lambda node: () if is_loss(node) else children(node))
    spent = [marks.SPENT in node.metadata for node in nodes if is_loss(node)]
    return bool(spent) and all(spent)


def _cut(loss: Tensor, seal: Seal) -> None:
    original = _Original(get_gradient_edge(loss))
    seal.attachments.append(original)
    version = internals.version(loss)
    with torch.enable_grad():
        loss.detach_().sub_(loss.new_zeros((), requires_grad=True))
    # The value is the same, and other graphs may have saved it.
    internals.set_version(loss, version)
    node: Node = loss.grad_fn
    node.metadata[marks.SPENT] = weakref.ref(original)
    node.register_prehook(_refuse)


def _refuse(_: Any) -> None:
    raise RuntimeError(SECOND_BACKWARD)

"""Cutting losses loose from a graph whose backward has run.

A loss that the user keeps or adds up would otherwise keep the graph's nodes. They hold no
activations by then, but they lie scattered over the heap, and glibc could not reuse the memory
between them. A tensor is cut only if it is *spent*: all of its graph has had its backward.
"""

import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from o2grad import internals
from o2grad.capture.seal import Seal
from o2grad.graph import hooks, marks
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
        """The seal of the backward that spent this loss."""
        self.original: weakref.ref[_Original] | None = None
        """After a cut: the edge that the loss had before, for as long as a seal holds it."""


class _Original:
    """Wraps the edge that a cut loss had, since an edge takes no weak references."""

    def __init__(self, edge: GradientEdge) -> None:
        self.edge = edge


def track_loss(loss: Tensor) -> None:
    """Note a watched loss. It is spent by a backward through it."""
    if marks.HISTORY not in (found := marks.on(loss.grad_fn)):
        found[marks.HISTORY] = LossHistory(loss)


def track_result(result: Tensor, start: int) -> None:
    """Note a result of arithmetic on watched losses, whose new nodes are numbered from `start` on.

    It is spent by a backward through it or, if it has no other graph, once all those losses are.
    """
    node: Node = result.grad_fn
    if marks.HISTORY in node.metadata:
        return
    operands, has_other_graph = _losses_beneath(node, start)
    if not operands:  # It took only a dtype or a shape from the loss, as in ``w.type_as(loss)``.
        return
    history = marks.on(node)[marks.HISTORY] = LossHistory(result)
    if has_other_graph:
        return
    for operand in operands:
        if not operand.spent:
            history.awaited += 1
            operand.users.append(weakref.ref(history))
    if not history.awaited:
        seals = alive(operand.seal for operand in operands if operand.seal)
        _spend([history], seals[-1] if seals else None)


class SpentLosses:
    """The losses at `nodes`, through which a backward has just run and freed the graph.

    The results that waited for these losses are cut at once. The losses themselves are cut only
    once `seal` is gone, since until then the record keeps their graph anyway.
    """

    def __init__(self, nodes: Iterable[Node], seal: Seal) -> None:
        self._seal, self._thread = weakref.ref(seal), threading.current_thread()
        self._histories: list[LossHistory] = [node.metadata[marks.HISTORY] for node in nodes]
        for history in self._histories:
            history.spent, history.seal = True, self._seal
        _spend([user for history in self._histories for user in _ready_users(history)], seal)

    def free(self) -> bool:
        """Cut the losses that the user has kept. It returns `False` while the seal is held."""
        if self._seal() is not None:
            return False
        if self._thread.ident != threading.get_ident() and self._thread.is_alive():
            return False  # That thread may be using its losses just now.
        for history in self._histories:
            _cut(history, None)
        return True


def behind(edge: Edge) -> Edge | None:
    """The edge that a cut loss came from, or `None` if `edge` is not that of a cut loss."""
    history = None if edge[0] is None else edge[0].metadata.get(marks.HISTORY)
    if history is None or history.original is None:
        return None
    if (original := history.original()) is None:
        raise GraphFreedError
    return original.edge[:2]


def _losses_beneath(top: Node, start: int) -> tuple[list[LossHistory], bool]:
    """The losses among an operation's operands, and whether any other operand has a graph."""
    operands, has_other_graph = [], False
    queue, seen = [top], {top}
    for node in queue:
        if history := node.metadata.get(marks.HISTORY):
            operands.append(history)
        elif internals.sequence_number(node) < start or not (inputs := children(node)):
            has_other_graph = True
        else:
            queue += (fresh := [child for child in dict.fromkeys(inputs) if child not in seen])
            seen.update(fresh)
    return operands, has_other_graph


def _ready_users(history: LossHistory) -> list[LossHistory]:
    """Tell its users that a loss is spent, and return those that await no other."""
    users = alive(history.users)
    for user in users:
        user.awaited -= 1
    return [user for user in users if not user.awaited]


def _spend(results: list[LossHistory], seal: Seal | None) -> None:
    """Cut these results, and those that have waited only for them."""
    for history in results:
        if not history.spent:
            history.spent, history.seal = True, None if seal is None else weakref.ref(seal)
            _cut(history, seal)
            results += _ready_users(history)


def _cut(history: LossHistory, seal: Seal | None) -> None:
    """Give a loss a graph of one node, which refuses a backward as a freed graph does.

    A read can follow that node to the old graph for as long as `seal` lives.
    """
    if (loss := history.loss()) is None:
        return
    with internals.plain_tensors():
        # After an operation in place, the tensor has another node.
        is_same = loss.grad_fn is not None and marks.on(loss.grad_fn).get(marks.HISTORY) is history
        if is_same and internals.view_base(loss) is None and not loss.retains_grad:
            _replace_graph(loss, history, seal)


def _replace_graph(loss: Tensor, history: LossHistory, seal: Seal | None) -> None:
    original = _Original(get_gradient_edge(loss))
    if seal is not None:
        seal.attachments.append(original)
    version = internals.version(loss)
    with torch.inference_mode(False):  # That also switches gradients on.
        loss.detach_().sub_(_ZERO)
    # The value is the same, and other graphs may have saved it.
    internals.set_version(loss, version)
    node: Node = loss.grad_fn
    cut = marks.on(node)[marks.HISTORY] = LossHistory(loss)
    cut.spent, cut.seal, cut.original = True, history.seal, weakref.ref(original)
    hooks.own(node.register_prehook(_refuse))


def _refuse(_: Any) -> None:
    raise RuntimeError(SECOND_BACKWARD)

"""Replacements for the derivatives that the user's own code takes of a model's forward pass.

A physics-informed loss or a gradient penalty puts PyTorch's derivative formulas into the graph.
Past the second order, those of the normalisations are wrong in a way that no read can mend.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from o2grad import internals
from o2grad.graph import marks
from o2grad.graph.saved import SavedTensorBox
from o2grad.graph.walk import LEAF, children, forward_order, kind
from o2grad.internals import Node
from o2grad.repairs import distances, elementary, layers, normalisation
from o2grad.repairs.normalisation import WEIGHT_NORM
from o2grad.repairs.repair import RepairRule, of_saved

Gradients = Sequence[Tensor | None]

_REPAIRS: dict[str, RepairRule] = {
    **normalisation.LAYERS,
    **elementary.REPAIRS,
    **dict.fromkeys(["CdistBackward0", "PdistBackward0"], distances.away_from_tips),
    WEIGHT_NORM: normalisation.REPAIRS[WEIGHT_NORM],
    layers.CPU_ATTENTION: layers.REPAIRS[layers.CPU_ATTENTION],
    "HardsigmoidBackward0": lambda node: of_saved(node, elementary.hard_sigmoid, "self"),
}


def prepare(nodes: Iterable[Node]) -> None:
    """Have a backward with `create_graph` from these nodes take the replacements beneath them."""
    for node in nodes:
        node.register_prehook(_on_entry)


def within_forward() -> AbstractContextManager[None]:
    """The same for the derivatives that are taken in this block, before there is a result."""
    return internals.before_differentiable_backwards(_install)


def _on_entry(_: Gradients) -> None:
    if torch.is_grad_enabled():
        _install([internals.running_node()])


def _install(roots: Iterable[Node]) -> None:
    def fresh(nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if kind(node) != LEAF and marks.LIVE not in node.metadata]

    if internals.has_function_transform():
        return
    for node in forward_order(fresh(roots), lambda node: fresh(children(node))):
        node.metadata[marks.LIVE] = True
        if kind(node) in _REPAIRS:
            node.register_hook(_differentiate)
        elif internals.is_once_differentiable(node):
            node.register_hook(_keep_in_graph)


def _keep_in_graph(leaving: Gradients, _: Gradients) -> Gradients | None:
    """Such a function's gradients may come without a graph, and so pass for constants."""
    if not torch.is_grad_enabled():
        return None
    results = [
        g if g is None or g.requires_grad else g.detach().requires_grad_() + 0 for g in leaving
    ]
    for result in results:
        if result is not None and result.grad_fn is not None:
            marks.notes(result.grad_fn)[marks.ONCE] = kind(internals.running_node())
    return tuple(results)


def _differentiate(leaving: Gradients, entering: Gradients) -> Gradients | None:
    """The node's gradients again, from its replacement."""
    delta = entering[0]
    if not torch.is_grad_enabled() or delta is None or delta.dtype.itemsize < 4:
        return None
    node = internals.running_node()
    # A checkpoint, or the user's own hooks, may give out each saved value only once.
    hooked = (slot.data for slot, value in internals.saved_tensors(node) if value is None)
    if not all(isinstance(packed, SavedTensorBox) for packed in hooked):
        return None
    if (repair := _REPAIRS[kind(node)](node)) is None:
        return None
    # Aliases, because one value may itself depend on another.
    values = [value if value is None else value.view_as(value) for value in repair.values]
    wanted = {
        index: value if value.requires_grad else value.clone().requires_grad_()
        for index, (value, gradient) in enumerate(zip(values, leaving, strict=False))
        if value is not None and gradient is not None
    }
    if not wanted:
        return None
    with torch.autocast(delta.device.type, enabled=False):
        output = repair.function(*(wanted.get(i, value) for i, value in enumerate(values)))
        assert isinstance(output, Tensor)
        found = torch.autograd.grad(output, list(wanted.values()), delta, create_graph=True)
    results = dict(zip(wanted, found, strict=True))
    return tuple(results.get(index, gradient) for index, gradient in enumerate(leaving))

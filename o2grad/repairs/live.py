"""Live repairs: those for the derivatives that the user's own code takes of a wrapped pass.

A physics-informed loss or a gradient penalty puts PyTorch's derivative formulas into the graph.
Past the second order, those of the normalisations are wrong in a way that no read can mend.
So hooks recompute those nodes' gradients, in any backward with `create_graph`.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor

from o2grad import internals
from o2grad.graph import hooks, marks
from o2grad.graph.engine import Gradients
from o2grad.graph.saved import SavedTensorBox
from o2grad.graph.walk import LEAF, children, forward_order, kind
from o2grad.internals import Node
from o2grad.repairs.repair import RepairMaker
from o2grad.repairs.table import REPAIRS
from o2grad.state.precision import full_convolutions


def prepare(nodes: Iterable[Node]) -> None:
    """Have a backward with `create_graph` from these nodes repair the nodes beneath them."""
    for node in nodes:
        hooks.own(node.register_prehook(_on_entry))


def within_forward() -> AbstractContextManager[None]:
    """Repair the derivatives that are taken within this block, before there is any result."""
    return internals.BackwardListener(_install)


def _on_entry(entering: Gradients) -> None:
    if torch.is_grad_enabled():
        _install([internals.running_node()])
        # These gradients become values of the loss's forward pass, so they need all their digits.
        for device in {g.device for g in entering if g is not None and g.is_cuda}:
            internals.until_backward_ends(full_convolutions(device))


def _install(roots: Iterable[Node]) -> None:
    """Hook each node beneath `roots` that has a live repair, once."""

    def fresh(nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if kind(node) != LEAF and marks.LIVE not in node.metadata]

    if internals.has_function_transform():
        return
    for node in forward_order(fresh(roots), lambda node: fresh(children(node))):
        node.metadata[marks.LIVE] = True
        if (uses := REPAIRS.get(kind(node))) and uses.live:
            hooks.own(node.register_hook(partial(_differentiate, uses.live)))
        elif internals.is_once_differentiable(node):
            hooks.own(node.register_hook(_keep_in_graph))


def _keep_in_graph(leaving: Gradients, _: Gradients) -> Gradients | None:
    """Mark a `once_differentiable` function's gradients, which could pass for constants."""
    if not torch.is_grad_enabled():
        return None
    results = [
        g if g is None or g.requires_grad else g.detach().requires_grad_() + 0 for g in leaving
    ]
    for result in results:
        if result is not None and result.grad_fn is not None:
            marks.on(result.grad_fn)[marks.ONCE] = internals.function_class(
                internals.running_node()
            )
    return tuple(results)


def _differentiate(make: RepairMaker, leaving: Gradients, entering: Gradients) -> Gradients | None:
    """The running node's gradients again, from the repair that `make` gives."""
    delta = entering[0]
    if not torch.is_grad_enabled() or delta is None or delta.dtype.itemsize < 4:
        return None
    node = internals.running_node()
    # A checkpoint, or the user's own hooks, may give out each saved value only once.
    hooked = (saved.data for saved, value in internals.saved_tensors(node) if value is None)
    if not all(isinstance(packed, SavedTensorBox) for packed in hooked):
        return None
    try:
        repair = make(node)
    except AttributeError:  # PyTorch has renamed something. A read says so, but training goes on.
        return None
    if repair is None:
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

"""The backward of a watched loss: seal the graph, run it, and leave a record with each watcher."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from o2grad import internals
from o2grad.capture import resizing, scaler
from o2grad.capture.opaque import SpentNodes
from o2grad.capture.produced import ProducedGradients
from o2grad.capture.record import GraphListeners, Leftovers, Watcher
from o2grad.capture.seal import Seal, Survey
from o2grad.capture.spent import SpentLosses
from o2grad.errors import not_scalar
from o2grad.graph import hooks
from o2grad.graph.walk import Root
from o2grad.state.precision import full_convolutions


def backward(
    tensors: Tensor | Sequence[Tensor],
    grad_tensors: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """`torch.autograd.backward`, where at least one of the tensors is a `WatchedLoss`."""
    losses = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    given = [grad_tensors] if isinstance(grad_tensors, Tensor) else grad_tensors
    weights = [None] * len(losses) if given is None else list(given)
    retain = create_graph if retain_graph is None else retain_graph
    roots = _roots(losses, weights)
    survey = Survey(root.edge[0] for root in roots)
    watchers: list[Watcher] = [watcher for watcher in survey.watchers if watcher.enabled]
    if not watchers:
        torch.autograd.backward(losses, weights, retain, create_graph, inputs=inputs)
        return

    for watcher in watchers:
        watcher.forget()
    scaler.mark_scaled(roots)
    # A compiled backward reuses its saved buffers, and crashes if asked to retain them.
    seal = None if survey.compiled else Seal(survey)
    opaque = seal and seal.opaque
    with GraphListeners(survey) as listeners, ExitStack() as stack:
        if (device := losses[0].device).type != "cpu":
            # Values that a checkpoint recomputes must be those of the forward pass.
            stack.enter_context(full_convolutions(device))
        for follower in listeners.followers():
            stack.enter_context(follower.around(roots, survey, seal))
        if opaque:
            for module in (module for watcher in watchers for module in watcher.module.modules()):
                opaque.snapshot.add_module(module)
            stack.enter_context(opaque.observing())
        if seal:
            _note_produced(stack, roots, survey, watchers, seal)
        if seal and inputs is not None:
            seal.forget_use()
        # A sealed graph is retained, so that a read can run its nodes. `Seal.spend` then frees it
        # for training, as autograd would have.
        keeps = retain or bool(seal)
        try:
            torch.autograd.backward(losses, weights, keeps, create_graph, inputs=inputs)
        except RuntimeError as error:
            resizing.explain(error, survey.leaves)
            raise

    leftovers: list[Leftovers] = []
    if seal and not retain:
        seal.spend(only_used=inputs is not None)
        if inputs is None:
            leftovers.append(SpentLosses(survey.losses, seal))
        if opaque:
            leftovers.append(SpentNodes(opaque, survey.nodes))
    if seal:
        seal.copy_reachable()
    for watcher in watchers:
        watcher.keep(roots, seal, survey.leaves, leftovers)


def _note_produced(
    stack: ExitStack,
    roots: list[Root],
    survey: Survey,
    watchers: list[Watcher],
    seal: Seal,
) -> None:
    """If code of the user's may run in this backward, note what it gives until `stack` closes."""
    is_hooked = hooks.may_be_hooked(survey.nodes)
    if is_hooked or (seal.opaque and any(map(internals.is_python, seal.opaque.nodes))):
        seal.attachments.append(produced := ProducedGradients(roots, survey))
        parameters = (p for watcher in watchers for p in watcher.inventory().parameters.values())
        stack.enter_context(produced.counting(survey, parameters))
        if is_hooked:
            stack.enter_context(produced.sketching(survey))


def _roots(losses: list[Tensor], weights: Sequence[Tensor | None]) -> list[Root]:
    roots = []
    for loss, weight in zip(losses, weights, strict=True):
        if weight is None and loss.numel() != 1:
            raise not_scalar(loss.shape)
        if loss.requires_grad:
            roots.append(Root.of(loss, weight))
    return roots

"""The backward of a watched loss: seal, run, and leave a record with each watcher."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from o2grad.capture import scaler
from o2grad.capture.record import followers, watched_backward
from o2grad.capture.seal import Seal, Survey
from o2grad.capture.spent import cut_loose
from o2grad.errors import not_scalar
from o2grad.graph.walk import Root
from o2grad.state.modes import full_precision, readable_attention


def backward(
    tensors: Tensor | Sequence[Tensor],
    grad_tensors: Tensor | Sequence[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    """`torch.autograd.backward`, where at least one of the tensors is watched."""
    losses = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    given = [grad_tensors] if isinstance(grad_tensors, Tensor) else grad_tensors
    weights = [None] * len(losses) if given is None else list(given)
    retain = create_graph if retain_graph is None else retain_graph
    roots = []
    for loss, weight in zip(losses, weights, strict=True):
        if weight is None and loss.numel() != 1:
            raise not_scalar(loss.shape)
        if loss.requires_grad:
            roots.append(Root.of(loss, weight))
    survey = Survey(root.edge[0] for root in roots)
    watchers = [watcher for watcher in survey.watchers if watcher.enabled]
    if not watchers:
        torch.autograd.backward(losses, weights, retain, create_graph, inputs=inputs)
        return

    for watcher in watchers:
        watcher.forget()
    scaler.mark_scaled(roots)
    # A compiled backward reuses its saved buffers, and crashes if asked to retain them.
    seal = None if survey.compiled else Seal(survey)
    with ExitStack() as stack:
        stack.enter_context(watched_backward(survey.leaves))
        # Recomputed values must be those of the forward pass.
        stack.enter_context(full_precision(losses[0].device))
        for follower in followers(survey):
            stack.enter_context(follower.around(roots, survey, seal))
        if seal and seal.opaque:
            for module in (module for w in watchers for module in w.module.modules()):
                seal.opaque.snapshot.add_module(module)
            stack.enter_context(seal.opaque.observing(retain))
            stack.enter_context(readable_attention(losses[0].device))
        if seal and inputs is not None:
            seal.forget_use()
        torch.autograd.backward(losses, weights, retain or bool(seal), create_graph, inputs=inputs)
    for watcher in watchers:
        watcher.keep(roots, seal, survey.leaves)
    if seal:
        if not retain:
            seal.spend(only_used=inputs is not None)
        seal.copy_reachable()
        if not retain and inputs is None:
            cut_loose(survey.watched, seal)

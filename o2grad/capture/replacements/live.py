"""Replacements for the derivatives that the user's own code takes of a model's forward pass.

A physics-informed loss or a gradient penalty puts PyTorch's derivative formulas into the graph.
Past the second order, those of the normalisations are wrong in a way that no read can mend.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointError

from o2grad import internals
from o2grad.capture import marks
from o2grad.capture.graph import forward_order, kind, tensors_in
from o2grad.capture.replacements import elementary, layers, normalisation
from o2grad.capture.replacements.normalisation import WEIGHT_NORM, Normaliser
from o2grad.capture.replacements.replacement import Replacer
from o2grad.internals import Node

Gradients = Sequence[Tensor | None]

_REPLACERS: dict[str, Replacer] = {
    **normalisation.LAYERS,
    **elementary.REPLACERS,
    WEIGHT_NORM: normalisation.REPLACERS[WEIGHT_NORM],
    layers.CPU_ATTENTION: layers.REPLACERS[layers.CPU_ATTENTION],
    "HardsigmoidBackward0": elementary.hardsigmoid,
}


def prepare(nodes: Iterable[Node]) -> None:
    """Have a backward with `create_graph` from these nodes take the replacements beneath them."""
    for node in nodes:
        node.register_prehook(_on_entry)


def _on_entry(_: Gradients) -> None:
    if torch.is_grad_enabled() and not internals.has_function_transform():
        _install([internals.running_node()])


def _install(roots: list[Node]) -> None:
    for node in forward_order(roots):
        if kind(node) in _REPLACERS and marks.LIVE not in node.metadata:
            node.metadata[marks.LIVE] = node.register_hook(_differentiate)


def _differentiate(leaving: Gradients, entering: Gradients) -> Gradients | None:
    """The node's gradients again, from its replacement."""
    delta, replacement = entering[0], None
    if not torch.is_grad_enabled() or delta is None or delta.dtype.itemsize < 4:
        return None
    node = internals.running_node()
    with suppress(CheckpointError):  # It gives out each of its values once.
        replacement = _REPLACERS[kind(node)](node)
    if replacement is None:
        return None
    # Aliases, because one value may itself depend on another.
    values = [value if value is None else value.view_as(value) for value in replacement.values]
    wanted = {
        index: value if value.requires_grad else value.clone().requires_grad_()
        for index, (value, gradient) in enumerate(zip(values, leaving, strict=False))
        if value is not None and gradient is not None
    }
    if not wanted:
        return None
    with torch.autocast(delta.device.type, enabled=False):
        output = replacement.function(*(wanted.get(i, value) for i, value in enumerate(values)))
        assert isinstance(output, Tensor)
        found = torch.autograd.grad(output, list(wanted.values()), delta, create_graph=True)
    results = dict(zip(wanted, found, strict=True))
    return tuple(results.get(index, gradient) for index, gradient in enumerate(leaving))


class DerivativesInForward(TorchFunctionMode):
    """Does the same for the derivatives that are taken before the forward pass has returned."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            if func is torch.autograd.grad:
                if kwargs.get("create_graph") and not internals.has_function_transform():
                    _install([t.grad_fn for t in tensors_in(args[0]) if t.grad_fn is not None])
            elif func in _UNFUSED and internals.has_function_transform():
                return _UNFUSED[func](*args, **kwargs)
        return func(*args, **kwargs)


def _layer_norm(x: Tensor, shape: Sequence[int], **options: Any) -> Tensor:
    normaliser = Normaliser.over_features(shape, options["eps"])
    return normaliser.forward(x, options["weight"], options["bias"])


def _per_channel(fused: Callable[..., Tensor], flag: str, pooled: bool) -> Callable[..., Tensor]:
    def normalise(x: Tensor, *statistics: Any, **options: Any) -> Tensor:
        result = fused(x, *statistics, **options)  # It also updates the running statistics.
        if not options[flag]:
            return result
        normaliser = Normaliser.per_channel(x, options["eps"], pooled=pooled)
        return normaliser.forward(x, options["weight"], options["bias"])

    return normalise


# `torch.func` and forward mode differentiate as they go, and leave no node to put a hook on.
_UNFUSED: dict[object, Callable[..., Tensor]] = {
    F.layer_norm: _layer_norm,
    F.batch_norm: _per_channel(F.batch_norm, "training", pooled=True),
    F.instance_norm: _per_channel(F.instance_norm, "use_input_stats", pooled=False),
}

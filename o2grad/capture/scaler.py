"""Recognising a `GradScaler`'s factor, which belongs to the backward and not to the loss."""

import gc
import inspect
import math
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.utils.weak import WeakTensorKeyDictionary

from o2grad import internals
from o2grad.graph import marks
from o2grad.graph.walk import Root, children, forward_order, kind
from o2grad.internals import Node

# What may follow the scaling, since the scaler divides the gradient by the same factor.
_LINEAR = {
    f"{name}Backward{number}"
    for name in """Add Alias Cat Clone Div Mean Mul Neg Select Squeeze Stack Sub Sum ToCopy
    Unsqueeze View""".split()  # noqa: SIM905
    for number in (0, 1)
}
# Other modes and wrappers may lie between `scale` and the operator.
_FRAMES = 8
# A scale is a round number times a power of two. A weight that was computed has more digits.
_BITS = 14

_scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
_searched = WeakTensorKeyDictionary()


def mark_if_scaling(product: Tensor) -> None:
    """For a product with a watched loss, while the code that asked for it is still running."""
    frame = inspect.currentframe()
    for _ in range(_FRAMES):
        if frame is None or product.grad_fn is None:
            return
        if frame.f_code.co_filename.endswith("grad_scaler.py"):
            marks.notes(product.grad_fn)[marks.SCALED] = True
        frame = frame.f_back


def mark_scaled(roots: Iterable[Root]) -> None:
    """For what was scaled before it was watched. The scaler must not have been updated since."""

    def linear(nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if kind(node) in _LINEAR]

    for (top, *_), _, weight in roots:
        if weight is not None and weight.numel() == 1 and _equals_a_scale(weight):
            marks.notes(top)[marks.SCALED] = False
        for node in forward_order(linear([top]), lambda node: linear(children(node))):
            scales = kind(node) == "MulBackward0" and node.next_functions[1][0] is None
            if scales and marks.SCALED not in node.metadata:
                _examine(node)


def _examine(node: Node) -> None:
    for _, factor in internals.saved_tensors(node):
        # A Python number is saved in float64.
        if factor is None or factor.dtype != torch.float32 or factor.ndim:
            continue
        if _is_a_scale(factor) or _equals_a_scale(factor):
            node.metadata[marks.SCALED] = _is_a_scale(factor)


def _is_a_scale(factor: Tensor) -> bool:
    return any(internals.scale_of(scaler) is factor for scaler in _scalers)


def _equals_a_scale(factor: Tensor) -> bool:
    value = factor.item()
    if factor.is_complex() or value <= 1 or not (math.frexp(value)[0] * 2**_BITS).is_integer():
        return False
    # No scaler announces itself, and the search takes milliseconds.
    if not _is_a_scale(factor) and factor not in _searched:
        _searched[factor] = True
        holders = gc.get_referrers(*_with_subclasses(GradScaler))
        _scalers.update(holder for holder in holders if issubclass(type(holder), GradScaler))
    scales = map(internals.scale_of, _scalers)
    return any(scale is not None and scale.item() == value for scale in scales)


def _with_subclasses(family: type[GradScaler]) -> list[type[GradScaler]]:
    return [family, *(c for child in family.__subclasses__() for c in _with_subclasses(child))]

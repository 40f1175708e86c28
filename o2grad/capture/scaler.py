"""Noting the factors of a loss that may be a `GradScaler`'s.

Such a factor belongs to the backward and not to the loss, so a read leaves it out. The training
step only records; `backprop/unscaling.py` decides what the step could not tell.
"""

import inspect
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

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
# Function modes and their wrappers may lie between `GradScaler.scale` and the product.
_FRAMES = 8


class LossFactor:
    """The second operand of a product on the way to a loss: a constant float32 scalar."""

    def __init__(self, tensor: Tensor, by_scaler: bool | None) -> None:
        self.tensor = weakref.ref(tensor)
        """The very object, which a scaler holds and goes on to update in place."""
        self.alias = tensor.detach()
        """It shares that object's version counter, and outlives it."""
        self.by_scaler = by_scaler
        """Whether a scaler made the product; `None` if it was made before the loss was watched."""


def mark_product(product: Tensor, factor: Any) -> None:
    """Mark a watched loss times `factor`, while the code that asked for it is still running."""
    if _may_be_scale(factor) and product.grad_fn is not None:
        marks.on(product.grad_fn)[marks.FACTOR] = LossFactor(factor, _is_called_by_scaler())


def mark_scaled(roots: Iterable[Root]) -> None:
    """Mark the products that were made before the loss was watched."""

    def linear(nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if kind(node) in _LINEAR]

    tops = linear(root.edge[0] for root in roots)
    for node in forward_order(tops, lambda node: linear(children(node))) if tops else ():
        by_constant = kind(node) == "MulBackward0" and node.next_functions[1][0] is None
        if by_constant and marks.FACTOR not in node.metadata:
            for _, factor in internals.saved_tensors(node):
                if factor is not None and _may_be_scale(factor):
                    node.metadata[marks.FACTOR] = LossFactor(factor, None)


def _may_be_scale(factor: Any) -> bool:
    # A Python number is saved in float64.
    is_scalar = type(factor) is Tensor and factor.dtype == torch.float32 and not factor.ndim
    return is_scalar and not factor.requires_grad


def _is_called_by_scaler() -> bool:
    """Whether this runs within a method of a `GradScaler`. Only the call stack shows that."""
    frame = inspect.currentframe()
    for _ in range(_FRAMES):
        if frame is None:
            break
        # `apply_scale` is the local function with which `scale` goes through a list of losses.
        is_scaling = frame.f_code.co_name in ("scale", "apply_scale")
        if is_scaling and isinstance(frame.f_locals.get("self"), GradScaler):
            return True
        frame = frame.f_back
    return False

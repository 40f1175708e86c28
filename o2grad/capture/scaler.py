"""Recognising a `GradScaler`'s factor, which belongs to the backward and not to the loss."""

import gc
import inspect

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from o2grad import internals
from o2grad.capture import marks
from o2grad.capture.graph import children, forward_order, kind
from o2grad.internals import Node

_ARITHMETIC = ("MulBackward0", "DivBackward0", "AddBackward0")
# Other modes and wrappers may lie between `scale` and the operator.
_FRAMES = 8
_verdicts = WeakTensorKeyDictionary()


def mark_if_scaling(product: Tensor) -> None:
    """For a product with a watched loss, while the code that asked for it is still running."""
    frame = inspect.currentframe()
    for _ in range(_FRAMES):
        if frame is None:
            return
        if frame.f_code.co_filename.endswith("grad_scaler.py") and product.grad_fn is not None:
            marks.notes(product.grad_fn)[marks.SCALED] = True
        frame = frame.f_back


def mark_if_scaled(loss: Tensor) -> None:
    """For a loss that may have been scaled before it was watched."""

    def operands(node: Node) -> list[Node]:
        return [child for child in children(node) if is_arithmetic(child)]

    def is_arithmetic(node: Node) -> bool:
        return kind(node) in _ARITHMETIC and not internals.output_type(node, 0).shape

    for node in forward_order(filter(is_arithmetic, [loss.grad_fn]), operands):
        if kind(node) == "MulBackward0" and node.next_functions[1][0] is None:
            factors = (value for _, value in internals.saved_slots(node) if value is not None)
            if any(map(_is_scale, factors)):
                node.metadata[marks.SCALED] = True


def _is_scale(factor: Tensor) -> bool:
    if factor.dtype != torch.float32 or factor.ndim or not factor > 1:
        return False
    if factor not in _verdicts:  # The search takes milliseconds.
        holders = gc.get_referrers(factor)
        _verdicts[factor] = any(internals.is_scale_of(holder, factor) for holder in holders)
    return bool(_verdicts[factor])

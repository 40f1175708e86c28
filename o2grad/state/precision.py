"""The precision of a device's arithmetic, and keeping float32 from being rounded to TF32."""

from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch

from o2grad import internals
from o2grad.state.switches import Switch, assign

_backends: Any = torch.backends
# The precisions to which a product may round float32 factors, each with its epsilon.
_COARSE = {"tf32": 2.0**-10, "bf16": 2.0**-7}


def full_convolutions(device: torch.device) -> AbstractContextManager[None]:
    """Switch off cuDNN's TF32, which is on by default, unless the user has asked for TF32."""
    is_asked = _backends.cuda.matmul.fp32_precision in _COARSE
    return _full_convolutions if device.type == "cuda" and not is_asked else nullcontext()


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """Switch off TF32 and bfloat16 in all products, even if the user has asked for them."""
    return _full_on_cuda if device.type == "cuda" else _full_products


def training_epsilon(dtype: torch.dtype, device: torch.device) -> float:
    """The relative rounding error of a product under the user's present settings."""
    epsilon = torch.finfo(dtype).eps
    backend = _backends.cuda if device.type == "cuda" else _backends.mkldnn
    is_single = dtype == torch.float32
    return _COARSE.get(backend.matmul.fp32_precision, epsilon) if is_single else epsilon


def has_float64(device: torch.device) -> bool:
    """Whether `device` can hold float64. Apple's MPS cannot."""
    try:
        return (
            device.type == "cpu" or not torch.empty(0, dtype=torch.float64, device=device).numel()
        )
    except TypeError:
        return False


def _set_ieee(undo: ExitStack, setting: Any) -> None:
    """Switch one ``fp32_precision`` to float32. One that followed its parent does so again."""
    before, setting.fp32_precision = setting.fp32_precision, "none"
    inherited = setting.fp32_precision
    undo.callback(setattr, setting, "fp32_precision", "none" if before == inherited else before)
    setting.fp32_precision = "ieee"


def _switch_products(undo: ExitStack) -> None:
    settings = [_backends.cuda.matmul, _backends.mkldnn.matmul]
    if not any(setting.fp32_precision in _COARSE for setting in settings):
        return
    # PyTorch has an older switch too, and raises where it finds that the two disagree.
    older = "highest"
    with suppress(RuntimeError):
        older = "high" if _backends.cuda.matmul.allow_tf32 else older
    with suppress(RuntimeError):
        older = torch.get_float32_matmul_precision()
    for setting in settings:
        _set_ieee(undo, setting)
    if older != "highest":
        undo.callback(torch.set_float32_matmul_precision, older)
        torch.set_float32_matmul_precision("highest")


def _switch_convolutions(undo: ExitStack) -> None:
    cudnn = _backends.cudnn
    families = [family for family in (cudnn.conv, cudnn.rnn) if family.fp32_precision == "tf32"]
    if not families:
        return
    # No setter can give a family its default back, so one that has it is switched by its parent.
    _set_ieee(undo, cudnn)
    for family in families:
        if family.fp32_precision == "tf32":
            assign(undo, family, "fp32_precision", "ieee")
    # The older switch now disagrees, so reading it would raise, as `cudnn.flags()` does. That
    # writes back what it has read, and thereby shows as a change when the block ends.
    undo.callback(_undo_flags, families)
    for owner, name in internals.tf32_getters():
        assign(undo, owner, name, lambda: False)


def _undo_flags(families: list[Any]) -> None:
    with suppress(RuntimeError):
        if not _backends.cudnn.allow_tf32 and len(families) == 2:
            _backends.cudnn.allow_tf32 = True


def _switch_both(undo: ExitStack) -> None:
    undo.enter_context(_full_products)
    undo.enter_context(_full_convolutions)


_full_products = Switch(_switch_products)
_full_convolutions = Switch(_switch_convolutions)
_full_on_cuda = Switch(_switch_both)

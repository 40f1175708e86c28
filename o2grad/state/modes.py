"""PyTorch's modes that would make a Hessian inexact or unreadable, switched off for a block."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from o2grad.state import interrupts


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Switch TF32 off for convolutions and RNNs, unless the user has enabled it for matmul."""
    backends: Any = torch.backends
    if device.type != "cuda" or backends.cuda.matmul.fp32_precision == "tf32":
        yield
        return
    families = backends.cudnn.conv, backends.cudnn.rnn
    before = [family.fp32_precision for family in families]
    try:
        for family in families:
            family.fp32_precision = "ieee"
        yield
    finally:
        for family, precision in zip(families, before, strict=True):
            family.fp32_precision = precision


@contextmanager
def plain_recurrences(net: nn.Module, device: torch.device) -> Iterator[None]:
    """Switch cuDNN off while an RNN of `net` runs, since its kernel has no second derivative."""
    was_enabled = torch.backends.cudnn.enabled

    def switch(enabled: bool) -> None:
        torch.backends.cudnn.enabled = enabled

    with ExitStack() as stack:
        if device.type == "cuda" and was_enabled:
            stack.callback(switch, True)
            for layer in (module for module in net.modules() if isinstance(module, nn.RNNBase)):
                stack.enter_context(layer.register_forward_pre_hook(lambda *_: switch(False)))
                stack.enter_context(layer.register_forward_hook(lambda *_: switch(True)))
        yield


@contextmanager
def exact_arithmetic(device: torch.device) -> Iterator[None]:
    """The modes of every read: no gradients, no autocast or TF32, and Ctrl-C held back."""
    with (
        interrupts.deferred(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        full_precision(device),
    ):
        yield


def readable_attention(device: torch.device) -> AbstractContextManager[Any]:
    """Avoid attention kernels whose dropout mask no read can recover. The CPU has none."""
    return nullcontext() if device.type == "cpu" else sdpa_kernel(SDPBackend.MATH)

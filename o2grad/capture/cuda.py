"""Steering cuDNN away from what would make a Hessian inexact or unreadable."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Convolutions use TF32 by default, but products only if asked. Make both follow the latter."""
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
    """cuDNN's RNNs have no second derivative, so it is switched off while one of them runs."""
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

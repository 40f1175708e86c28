"""PyTorch's modes that would make a Hessian inexact, switched off for a read."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from o2grad.state import interrupts
from o2grad.state.precision import full_precision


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

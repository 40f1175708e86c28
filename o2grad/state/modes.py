"""PyTorch's modes that would make a Hessian inexact, switched off for a read."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from o2grad.errors import O2Error
from o2grad.state import interrupts
from o2grad.state.precision import full_precision, has_float64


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
        try:
            yield
        except (TypeError, NotImplementedError) as error:
            is_lack = isinstance(error, NotImplementedError) or "float64" in str(error)
            if has_float64(device) or not is_lack:
                raise
            raise O2Error(
                f"This needs float64 or an operator that the device {device} lacks. Move the model "
                "and the batch to the CPU with .cpu(), and repeat the forward pass. The cause: "
                f"{error}"
            ) from error

"""`O2Error`, and the refusals that several parts of the package share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


class O2Error(RuntimeError):
    """Every error that o2grad raises on purpose: bad input, or a result that would not be exact.

    The message gives the cause and a remedy.
    """


class MissingNameError(O2Error, AttributeError):
    """This release of PyTorch lacks a private name. Code that can do without it catches this."""

    def __str__(self) -> str:
        return (
            f"PyTorch {torch.__version__} has no {self.args[0]}, which o2grad needs here. Upgrade "
            "o2grad, or install a release of PyTorch that it supports."
        )


class DivergedError(O2Error):
    """The loss itself is not finite."""


class NotFiniteError(O2Error):
    """The loss is finite, but a derivative is not. `places` are the operations to suspect."""

    def __init__(self, places: Sequence[str] = ()) -> None:
        super().__init__(places)
        self._places = [*dict.fromkeys(places)][:3]

    def __str__(self) -> str:
        if not self._places:
            return (
                "The loss is finite, but its derivatives are not. Look for a sqrt, log, norm or "
                "division at zero, or an exp that overflows, and add an epsilon or use float64."
            )
        return (
            f"The loss is finite, but its derivatives are not, at {'; or at '.join(self._places)}. "
            "Keep that operation away from its singular point with an epsilon, or, if it "
            "overflows, use float64."
        )


NO_PARAMETER = (
    "The loss reaches no trainable parameter of this model. Compute it from the model's output, "
    "outside torch.no_grad() and without detach(), and check that the parameters require grad."
)
SYNCHRONISED_NORM = (
    "In training mode, SyncBatchNorm mixes the samples of several ranks, and has no second "
    "derivative. Call eval() on those layers for the steps that you read, or use nn.BatchNorm."
)


def require_finite(checksum: Tensor) -> None:
    """Raise if a sum over a read's results shows a NaN or an infinity among them."""
    if not math.isfinite(checksum.item()):
        raise NotFiniteError


def is_out_of_memory(error: Exception) -> bool:
    """Whether an allocation failed. Only CUDA's allocator has a class of error for that."""
    phrases = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")
    return isinstance(error, torch.OutOfMemoryError) or any(each in str(error) for each in phrases)


def not_scalar(shape: Sequence[int]) -> O2Error:
    """The error for a loss of this shape."""
    return O2Error(
        f"The loss has shape {tuple(shape)}, but a Hessian needs a scalar. Reduce it with .mean() "
        "or .sum(), or give the criterion reduction='mean'."
    )

"""Float64 for the few sums that need it, also beside a device that has none, as Apple's MPS."""

import torch
from torch import Tensor

from o2grad.state.precision import has_float64


def wide_device(device: torch.device) -> torch.device:
    """Where to keep float64 values that belong to `device`: there, or else on the CPU."""
    return device if has_float64(device) else torch.device("cpu")


def widest_dtype(device: torch.device) -> torch.dtype:
    """The dtype for a checksum or an error estimate on `device`, for which float32 will do."""
    return torch.float64 if has_float64(device) else torch.float32


def widened(tensor: Tensor) -> Tensor:
    """The tensor in float64, on its `wide_device`."""
    return tensor.to(wide_device(tensor.device)).double()


def wide_norm(tensor: Tensor) -> Tensor:
    """The Frobenius norm in float64, in which no square of a float32 overflows or vanishes."""
    placed = tensor.to(wide_device(tensor.device))
    norm: Tensor = torch.linalg.vector_norm(placed, dtype=torch.float64)
    return norm

"""Choosing the Triton kernel for `twin_squares`, where a trial shows it right and faster."""

import time
import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from o2grad import internals
from o2grad.linalg.twin import twin_squares
from o2grad.tuning import tuning

Kernel = Callable[[Tensor, Tensor, Tensor, int, bool], None]
"""``(out, curvature, patches, first, add)``: `twin_squares`, straight into ``out[i, j, k, l]``.

`curvature` holds the channels `i` from `first` on. The kernel writes their squares with all
channels ``k ≥ i``, and the mirror images of those. With `add`, it adds them instead.
"""


def kernel_for(like: Tensor) -> Kernel | None:
    """The kernel for a tensor's device and dtype, or `None` to use PyTorch's products."""
    if not like.is_cuda:
        return None
    # The trial is no part of the read, so a memory budget must not count it.
    with torch.cuda.device(like.device), internals.unobserved():
        return _chosen(like.device, like.dtype)


def by_products(out: Tensor, curvature: Tensor, patches: Tensor, first: int, add: bool) -> None:
    """The `Kernel` that the trial compares with. It writes all channels, and never adds."""
    out.copy_(twin_squares(curvature, patches.T.contiguous(), patches))


@cache
def _chosen(device: torch.device, dtype: torch.dtype) -> Kernel | None:
    try:
        from o2grad.linalg.triton_squares import write_squares
    except ImportError:
        return None
    try:
        if not passes_trial(write_squares, device, dtype):
            return None
    except torch.OutOfMemoryError:
        return None

    def on_its_device(
        out: Tensor, curvature: Tensor, patches: Tensor, first: int, add: bool
    ) -> None:
        with torch.cuda.device(device):
            write_squares(out, curvature, patches, first, add)

    return on_its_device


def passes_trial(kernel: Kernel, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `kernel` is right, and beats `by_products`. Warns if it fails or is wrong."""
    out, curvature, patches = problem(*tuning.triton_trial, device, dtype)
    expected = torch.empty_like(out)
    usual = seconds(by_products, expected, curvature, patches)
    try:
        fused = seconds(kernel, out, curvature, patches)
        kernel(out, curvature, patches, 0, True)
    # Compiling needs a toolchain, and can fail in any way.
    except Exception as error:
        fault = f"failed with {type(error).__name__}: {error}"
    else:
        if (out / 2 - expected).norm() <= torch.finfo(dtype).eps ** 0.75 * expected.norm():
            return fused < usual
        fault = "gave a wrong result"
    warnings.warn(f"o2grad uses cuBLAS on {device}, since its Triton kernel {fault}", stacklevel=2)
    return False


def problem(
    channels: int, fan_in: int, count: int, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The `out`, all NaN, and a reproducible `curvature` and `patches` for a `Kernel`."""
    generator = torch.Generator(device).manual_seed(0)
    patches = torch.empty(count, fan_in, dtype=dtype, device=device).normal_(generator=generator)
    half = patches.new_empty(channels, channels, count).normal_(generator=generator)
    out = patches.new_full((channels, fan_in, channels, fan_in), torch.nan)
    return out, half + half.transpose(0, 1), patches


def seconds(kernel: Kernel, out: Tensor, curvature: Tensor, patches: Tensor) -> float:
    """The least time of a few runs of `kernel`, of which the first compiles it."""
    backend, times = torch.get_device_module(out.device), []
    for _ in range(4):
        backend.synchronize(out.device)
        start = time.perf_counter()
        kernel(out, curvature, patches, 0, False)
        backend.synchronize(out.device)
        times.append(time.perf_counter() - start)
    return min(times)

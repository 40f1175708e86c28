"""Matrix products and transposes, in which a dense read spends its time, by the fastest routes."""

import math
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from o2grad import internals
from o2grad.memory.limits import is_lean
from o2grad.tuning import tuning


def multiplier(left: Tensor, right: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """The faster of oneDNN's product and `torch.mm`, for matrices like these.

    On Intel's CPUs, MKL is faster. On AMD's, only oneDNN uses AVX-512, and is then twice as
    fast. On those without AVX-512, oneDNN wins only for huge matrices.
    """
    sizes = (*left.shape[-2:], right.shape[-1])
    onednn = (
        math.prod(sizes) >= tuning.onednn_multiplications
        and min(sizes) > 1
        and left.is_cpu
        and left.dtype == torch.float32
        and not _is_intel()
        and (_has_wide_vectors() or sizes[1] * sizes[2] >= tuning.onednn_huge_entries)
        and internals.has_onednn_matmul()
        and torch.backends.mkldnn.enabled
        and not is_lean()
    )
    return _onednn if onednn else torch.mm


@cache
def _is_intel() -> bool:
    return "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


@cache
def _has_wide_vectors() -> bool:
    return torch.backends.cpu.get_cpu_capability() != "AVX2"


@cache
def vector_bytes() -> int:
    """The size of the CPU's vector registers."""
    return {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability(), 16)


def mm(left: Tensor, right: Tensor) -> Tensor:
    """`torch.mm`, or oneDNN's product where that is faster."""
    return multiplier(left, right)(left, right)


def bmm(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm`, with a single large product handed to oneDNN."""
    if left.shape[0] == 1 and multiplier(left, right) is _onednn:
        return _onednn(left[0], right[0])[None]
    return torch.bmm(left, right)


def bmm_by_parts(left: Tensor, right: Tensor) -> Tensor:
    """`bmm` with ``right[batch, inner, part, column]``, as ``[batch, part, row, column]``."""
    (batch, rows, inner), (parts, columns) = left.shape, right.shape[2:]
    tall = right[0].permute(2, 1, 0)
    if batch == 1 and tall.is_contiguous() and not right.is_contiguous():
        # The transposed product takes `right` as it lies.
        return mm(tall.view(-1, inner), left[0].T).view(1, columns, parts, rows).permute(0, 2, 3, 1)
    wide = right.flatten(2)
    is_flat = batch == 1 and parts > 1 and tuning.flat_product_ratio * rows <= columns
    if is_flat and left.is_cpu and multiplier(left, wide) is torch.mm:
        # MKL shares a batch between threads far better than one product of a few long rows.
        each = wide.view(inner, parts, columns).transpose(0, 1)
        return torch.bmm(left.expand(parts, -1, -1), each)[None]
    return bmm(left, wide).unflatten(2, (parts, -1)).transpose(1, 2)


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    if not left.is_contiguous() and left.T.is_contiguous() and min(left.shape) > right.shape[1]:
        # oneDNN would copy a transposed left factor, but takes the right one either way.
        return internals.onednn_matmul(_row_major(right.T), left.T).T
    # With gaps between its rows, the right factor would send it to a very slow reference kernel.
    dense = right.is_contiguous() or right.T.is_contiguous()
    return internals.onednn_matmul(_row_major(left), right if dense else right.contiguous())


def _row_major(matrix: Tensor) -> Tensor:
    return transposed(matrix.T) if matrix.T.is_contiguous() else matrix.contiguous()


def rows_innermost(parts: Tensor) -> Tensor:
    """``[part, row, column]``, copied so that its rows lie innermost if that beats a strided read.

    It lies in memory as `bmm_by_parts` leaves it.
    """
    if not parts.is_cpu or parts.numel() < tuning.shuffle_entries:
        return parts
    count, rows, columns = parts.shape
    if parts.is_contiguous():
        return transposed(parts.view(-1, columns)).view(columns, count, rows).permute(1, 2, 0)
    if (wide := parts.transpose(0, 1)).is_contiguous():
        return transposed(wide.view(rows, -1)).view(count, columns, rows).mT
    return parts


def columns_innermost(parts: Tensor) -> Tensor:
    """``[part, row, column]`` made contiguous, from the order with the columns outermost."""
    return transposed(parts.permute(2, 0, 1).flatten(1)).view(parts.shape)


def transposed(matrices: Tensor) -> Tensor:
    """``matrices.mT.contiguous()``, but faster for large ones on the CPU."""
    *batch, rows, columns = matrices.shape
    if not matrices.is_cpu or matrices.numel() < tuning.shuffle_entries or min(rows, columns) == 1:
        return matrices.mT.contiguous()
    # A channel shuffle is the one vectorised transpose that PyTorch exposes.
    pixels = matrices.contiguous().view(1, 1, -1, rows * columns).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixels, rows).permute(0, 2, 3, 1).view(*batch, columns, rows)

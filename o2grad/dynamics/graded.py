"""Long products of matrices, whose singular values span more than float64 can hold.

Such a product is kept as ``Z diag(exp(scales)) T``, where `Z` and `T` are well conditioned. See
Stewart, *On graded QR decompositions of products of matrices* (1995).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# A column that has cancelled down to this share of the largest has too few digits left.
_TRUSTED = 1e-11
# In units of log σ: how far one SVD's values are used below its largest, and how far above and
# below those it must reach for the rest of the matrix not to matter.
_DEPTH, _ABOVE, _BELOW = 16.0, 7.0, 16.0


class GradedQR(NamedTuple):
    """A product as ``q diag(exp(scales)) right``, with `q` orthonormal.

    Its earlier left factor `z` satisfies ``z[:, order] = q @ r``.
    """

    q: Tensor
    r: Tensor
    order: Tensor
    scales: Tensor
    right: Tensor
    spread: float
    """The log of the factor by which the columns had grown apart."""
    noise: float
    """The log σ below which cancellation has left only rounding; −inf if it has not."""


def qr(z: Tensor, scales: Tensor, right: Tensor) -> GradedQR:
    """Orthonormalise `z`, whose columns started at unit length, by QR with the largest first."""
    lengths = z.norm(dim=0)
    largest = max(1.0, lengths.max().item())
    rounding = largest * torch.finfo(z.dtype).eps
    lengths = lengths.clamp_min(rounding)
    sizes, order = (scales + lengths.log()).sort(descending=True, stable=True)
    q, r = torch.linalg.qr(z[:, order])
    pivots = r.diagonal().abs()
    r.diagonal().copy_(pivots.clamp_min(rounding).copysign(r.diagonal()))
    lost = scales[order][pivots < _TRUSTED * largest]
    noise = lost.max().item() + math.log(_TRUSTED * largest) if len(lost) else -math.inf

    # R with the scales moved to its left. Above the diagonal, the ratios are at most 1.
    scaled_r = (sizes - sizes[:, None]).clamp_max_(0).exp_().mul_(r).div_(lengths[order])
    right = scaled_r @ right[order]
    norms = right.norm(dim=1).clamp_min(torch.finfo(z.dtype).tiny)
    spread = math.log(largest / max(pivots.min().item(), rounding))
    return GradedQR(q, r, order, sizes + norms.log(), right.div_(norms[:, None]), spread, noise)


class GradedSVD(NamedTuple):
    """A product as ``left diag(exp(logs)) rightᵀ``. `noise` is as in `GradedQR`."""

    left: Tensor
    logs: Tensor
    """log σ, descending."""
    right: Tensor
    noise: float


def svd(z: Tensor, scales: Tensor, right: Tensor) -> GradedSVD:
    """The SVD of the product, with small singular values as accurate as large ones."""
    first = qr(z, scales, right)
    # A QR from the other side leaves a nearly diagonal matrix between orthonormal ones.
    second = qr(first.right.T, first.scales, torch.ones_like(scales).diag())
    left, right, noise = first.q, second.q, max(first.noise, second.noise)
    scales, order = second.scales.sort(descending=True, stable=True)
    middle, right = second.right[order].T, right[:, order]
    del first, second
    q, triangle = torch.linalg.qr(middle)
    u, logs, v = _graded_svd(triangle, scales)
    return GradedSVD(left @ (q @ u), logs, right @ v, noise)


def _graded_svd(triangle: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The SVD of ``triangle * exp(scales)``, from those of overlapping blocks on its diagonal."""
    size = len(scales)
    u, v, logs = torch.zeros_like(triangle), torch.zeros_like(triangle), torch.empty_like(scales)
    done = blocks = 0
    while done < size:
        level = scales[done].item()
        start = int((scales > level + _ABOVE).sum())
        top = scales[start].item()
        stop = int((scales >= top - _DEPTH - _BELOW).sum())
        block = slice(start, stop)
        left, values, right = torch.linalg.svd(triangle[block, block] * (scales[block] - top).exp())
        end = max(done + 1, start + int((values > values[0] * math.exp(-_DEPTH)).sum()))
        new = slice(done - start, end - start)
        u[block, done:end], v[block, done:end] = left[:, new], right[new].T
        logs[done:end] = values[new].log() + top
        done, blocks = end, blocks + 1
    # What a block left out of its vectors is fixed by their being orthogonal to earlier ones.
    return (u, logs, v) if blocks == 1 else (orthonormal(u)[0], logs, orthonormal(v)[0])


def orthonormal(columns: Tensor) -> tuple[Tensor, Tensor]:
    """The QR factors with a positive diagonal in R, so that no column changes its sign."""
    q, r = torch.linalg.qr(columns)
    signs = torch.ones_like(r[0]).copysign(r.diagonal())
    return q.mul_(signs), r.mul_(signs[:, None])

"""The twin matmul ``Jᵀ C J``, which carries a curvature matrix through two Jacobians."""

import itertools

import torch
from torch import Tensor

from o2grad.errors import O2Error
from o2grad.linalg.kernels import bmm, multiplier, transposed
from o2grad.linalg.tiles import spans
from o2grad.state import interrupts
from o2grad.timing import progress


def twin_matmul(A: Tensor, B: Tensor, C: Tensor | None = None) -> Tensor:
    """Return the product ``Aᵀ B C``, multiplied in the cheaper order.

    With a Jacobian as `A` and a Hessian by the outputs as `B`, ``Aᵀ B A`` is the Gauss-Newton
    matrix by the inputs. Leading axes broadcast as in `torch.matmul`.

    Args:
        A: The left factor, n × p. It is transposed.
        B: The middle factor, n × m.
        C: The right factor, m × q. By default it is `A`.

    Returns:
        The p × q product.

    Raises:
        O2Error: If a factor has fewer than two axes, or the matrices' sizes do not fit.

    >>> twin_matmul(torch.tensor([[1.0], [2.0]]), torch.eye(2))
    tensor([[5.]])
    """
    C = A if C is None else C
    if min(A.ndim, B.ndim, C.ndim) < 2 or B.shape[-2:] != (A.shape[-2], C.shape[-2]):
        raise O2Error(
            f"twin_matmul cannot form Aᵀ B C from shapes {tuple(A.shape)}, {tuple(B.shape)} and "
            f"{tuple(C.shape)}. Pass matrices A of n × p, B of n × m and C of m × q."
        )
    (n, p), (m, q) = A.shape[-2:], C.shape[-2:]
    if p * m * (n + q) <= n * q * (m + p):
        return torch.matmul(torch.matmul(A.mT, B), C)
    return torch.matmul(A.mT, torch.matmul(B, C))


def twin_squares(curvature: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """``out[i, j, k, l] = Σ_n curvature[i, k, n] · left[j, n] · right[n, l]``.

    This is a linear layer's own block ``Jᵀ C J``, whose Jacobian ``J = I ⊗ a`` is never formed. `n`
    is the sample, and `left` and `right` hold the inputs `a`. Each pair of output channels `i` and
    `k` has a symmetric *square* over the inputs `j` and `l`.
    """
    weighted = curvature.unsqueeze(1) * left.unsqueeze(1)
    product = bmm(weighted.reshape(1, -1, len(right)), right[None])
    return product.view(*weighted.shape[:3], -1)


def twin_squares_into(out: Tensor, curvature: Tensor, patches: Tensor, limit: int) -> None:
    """`twin_squares` of some `patches` with themselves, written to `out` in bands of rows.

    A band has about `limit` entries. It flushes the CPU's cache, which slows the interpreter, so
    the loops do little else.
    """
    (count, fan_in), channels = patches.shape, out.shape[2]
    left, rows = patches.T.contiguous(), limit // (channels * max(count, fan_in))
    groups, cuts = spans(0, len(out), rows // fan_in), spans(0, fan_in, rows)
    # oneDNN is faster than BLAS where it serves, but only BLAS writes without a temporary.
    by_blas = multiplier(left[:1].expand(rows * channels, -1), patches) is torch.mm
    if by_blas and count <= fan_in and out.stride()[2:] == (fan_in, 1):
        weights, out = curvature.mT.contiguous().unsqueeze(3), out.flatten(2)
        for i in progress.track(groups):
            right = (weights[i] * patches.unsqueeze(1)).flatten(2)
            for j in cuts:
                interrupts.deliver()
                torch.bmm(left[j].expand(len(right), -1, -1), right, out=out[i, j])
        return
    for i, j in progress.track(itertools.product(groups, cuts)):
        interrupts.deliver()
        out[i, j] = twin_squares(curvature[i], left[j], patches)


def twin_triangles_into(
    block: Tensor, first: int, curvature: Tensor, patches: Tensor, rows: int
) -> None:
    """`twin_squares` of the channels from `first` on with all later ones, and the mirror images.

    They are written to ``block[i, j, k, l]``. Each square is symmetric, so a band of its `rows` is
    computed only from the diagonal on. That pays where an entry sums many samples.
    """
    left, fan_in = patches.T.contiguous(), patches.shape[1]
    bands = [(j, patches[:, j.start :].contiguous()) for j in spans(0, fan_in, rows)]
    costs = range(len(block) - first, len(block) - first - len(curvature), -1)
    for i, weights in progress.track(enumerate(curvature, first), costs):
        across, down = block[i, :, i:].transpose(0, 1), block[i + 1 :, :, i]  # [k, j, l]
        for j, right in bands:
            interrupts.deliver()
            band = twin_squares(weights[None, i:], left[j], right)[0]  # [j, k, l]
            parts = [(j, slice(j.start, None), band.transpose(0, 1))]
            if j.stop < fan_in:
                flipped = transposed(band.flatten(1)).unflatten(0, band.shape[1:])
                parts.append((slice(j.stop, None), j, flipped[:, len(band) :]))
            for own, other, values in parts:
                across[:, own, other], down[:, own, other] = values, values[1:]

"""The twin matmul ``Jᵀ C J``, which carries a curvature matrix through two Jacobians."""

import itertools

import torch
from torch import Tensor

from o2grad.errors import O2Error
from o2grad.linalg.kernels import bmm
from o2grad.linalg.tiles import spans
from o2grad.state import interrupts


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


def twin_squares_into(
    block: Tensor, first: int, curvature: Tensor, patches: Tensor, limit: int, halved: bool
) -> None:
    """`twin_squares` of the channels `i` from `first` on, written to ``block[i, j, k, l]``.

    It goes through the rows in order, in bands of about `limit` entries, so that fresh pages are
    filled while they are in the cache. If `halved`, the squares with earlier channels are copied
    from their mirror images, which `block` must hold for the channels before `first`.

    Each band flushes the CPU's cache, which slows the interpreter. So the loops do little else.
    """
    (count, fan_in), channels = patches.shape, block.shape[2]
    left, out = patches.T.contiguous(), block[first : first + len(curvature)]
    rows = limit // (channels * max(count, fan_in))
    groups, cuts = spans(0, len(out), rows // fan_in), spans(0, fan_in, rows)
    if not halved and count <= fan_in and block.stride()[2:] == (fan_in, 1):
        # Whole rows are a matrix, into which the product writes without a temporary.
        weights, out = curvature.mT.contiguous().unsqueeze(3), out.flatten(2)
        for i in groups:
            right = (weights[i] * patches.unsqueeze(1)).flatten(2)
            for j in cuts:
                interrupts.deliver()
                torch.bmm(left[j].expand(len(right), -1, -1), right, out=out[i, j])
        return
    for i, j in itertools.product(groups, cuts):
        interrupts.deliver()
        band, known = out[i, j], first + i.start if halved else 0
        band[:, :, :known] = block[:known, j, known : known + len(band)].transpose(0, 2)
        band[:, :, known:] = twin_squares(curvature[i, known:], left[j], patches)

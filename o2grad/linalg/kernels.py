"""The two operations that a dense read spends its time in, each by the fastest route."""

import torch
import torch.nn.functional as F
from torch import Tensor

from o2grad import internals

# Below these sizes, the cost of calling the faster kernel outweighs what it saves.
ONEDNN_MULTIPLICATIONS = 2**21
SHUFFLE_ENTRIES = 2**15


def bmm(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm`. One large product goes to oneDNN, at least twice as fast as MKL on AMD."""
    count, rows, inner = left.shape
    if (
        count == 1
        and rows * inner * right.shape[2] >= ONEDNN_MULTIPLICATIONS
        and min(rows, inner, right.shape[2]) > 1
        and left.is_cpu
        and left.dtype == torch.float32
        and internals.has_onednn_matmul()
        and torch.backends.mkldnn.enabled
    ):
        a, b = left[0], right[0]
        if not a.is_contiguous() and a.T.is_contiguous() and a.numel() > rows * b.shape[1]:
            # oneDNN would copy a transposed left factor, but takes the right one either way.
            return internals.onednn_matmul(b.T.contiguous(), a.T).T[None]
        return internals.onednn_matmul(
            a.contiguous(), b if b.T.is_contiguous() else b.contiguous()
        )[None]
    return torch.bmm(left, right)


def column_major(matrix: Tensor) -> Tensor:
    """The same matrix, copied to column-major order where that beats a strided read of it."""
    rows, columns = matrix.shape
    if not (matrix.is_cpu and matrix.is_contiguous()) or rows * columns < SHUFFLE_ENTRIES:
        return matrix
    # A channel shuffle is the one vectorised transpose that PyTorch exposes.
    pixel = matrix.view(1, 1, 1, -1).permute(0, 3, 1, 2)
    return F.channel_shuffle(pixel, rows).view(columns, rows).T

"""Dense symmetric eigensolvers that neither pass over a NaN nor give up in float32."""

import torch
from torch import Tensor

from o2grad.errors import NotFiniteError, O2Error


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = _carefully(matrix, vectors=True)
    return values, vectors


def eigvalsh(matrix: Tensor) -> Tensor:
    return _carefully(matrix, vectors=False)[0]


def all_finite(tensor: Tensor) -> bool:
    """The sum is the fast test; only if it overflows are the entries looked at."""
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def _carefully(matrix: Tensor, vectors: bool) -> list[Tensor]:
    # LAPACK can return finite eigenvalues for a matrix that holds a NaN.
    if not all_finite(matrix):
        raise NotFiniteError
    # In float64 already, the other triangle is the one thing left to vary.
    for dtype, triangle in ((matrix.dtype, "L"), (torch.float64, "U")):
        try:
            if vectors:
                results = list(torch.linalg.eigh(matrix.to(dtype), triangle))
            else:
                results = [torch.linalg.eigvalsh(matrix.to(dtype), triangle)]
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            continue
        results = [result.to(matrix.dtype) for result in results]
        if all(map(all_finite, results)):
            return results
    raise O2Error(
        f"The eigensolver failed on a {matrix.shape[-1]:,} × {matrix.shape[-1]:,} matrix, also in "
        f"float64, or its results overflow {matrix.dtype}. Scale the loss or the inputs towards 1."
    )

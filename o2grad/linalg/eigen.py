"""Dense symmetric eigensolvers that refuse a NaN, and try again in float64 before they give up."""

import torch
from torch import Tensor

from o2grad.errors import NotFiniteError, O2Error


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """`torch.linalg.eigh`. Raises an `O2Error` if the matrix or the results are not finite."""
    values, vectors = _carefully(matrix, vectors=True)
    return values, vectors


def eigvalsh(matrix: Tensor) -> Tensor:
    """`torch.linalg.eigvalsh`, with the checks of `eigh`."""
    return _carefully(matrix, vectors=False)[0]


def all_finite(tensor: Tensor) -> bool:
    """Whether no entry is NaN or infinite. A finite sum proves that in a single fast pass."""
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def _carefully(matrix: Tensor, vectors: bool) -> list[Tensor]:
    # LAPACK can return finite eigenvalues for a matrix that holds a NaN.
    if not all_finite(matrix):
        raise NotFiniteError
    # The second try reads the other triangle, so that it differs even for a float64 matrix.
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

"""Measures that need no training run, and the checks of the matrices that users pass for them."""

from typing import Any

import torch
from torch import Tensor

from o2grad.curvature.arguments import as_columns, describe, finite
from o2grad.curvature.factors import Factors
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.spectrum import Spectrum, decompose, without_noise
from o2grad.dynamics.graded import orthonormal
from o2grad.errors import O2Error
from o2grad.linalg.basis import Basis, Whole
from o2grad.linalg.eigen import all_finite
from o2grad.linalg.wide import widened


def local_exponents(hessian: Hessian | Spectrum | Tensor, lr: float) -> Tensor:
    """How fast one step of SGD stretches each eigenvector of the Hessian: ``log |1 − lr λ|``.

    Args:
        hessian: A `Hessian`, a `Spectrum`, or a symmetric P × P matrix.
        lr: The learning rate.

    Returns:
        All P exponents, descending, in float64. The chaotic directions have positive ones.

    Raises:
        O2Error: If `lr` is negative, or the matrix is not symmetric and finite.

    Example:
        >>> local_exponents(torch.diag(torch.tensor([-1.0, 0.0, 1.0])), 0.5).exp().tolist()
        [1.5, 1.0, 0.5]
    """
    rate, spectrum = finite(lr, "lr", 0), spectrum_of(hessian)
    change = -rate * widened(spectrum.values)
    logs = torch.where(change > -1, change, -2 - change).log1p()
    return torch.cat([logs, logs.new_zeros(spectrum.nullity)]).sort(descending=True).values


def subspace_similarity(v: Tensor, w: Tensor) -> float:
    """The overlap of two subspaces: ``‖VᵀW‖²_F / min(dim V, dim W)``, for orthonormal bases.

    Args:
        v: A vector, or P × k columns that span the first subspace.
        w: The same for the second, with any number of columns.

    Returns:
        1 if one contains the other, 0 if they are orthogonal, and about ``max(dim V, dim W) / P``
        for random ones.

    Raises:
        O2Error: If the lengths differ, or either has no columns or dependent ones.

    Example:
        >>> subspace_similarity(torch.eye(4)[:, :2], torch.eye(4)[:, 1:])
        0.5
    """
    first = orthonormal_columns(v, "v")
    second = orthonormal_columns(w, "w", len(first))
    if not (smaller := min(first.shape[1], second.shape[1])):
        raise O2Error("A subspace with no columns has no similarity. Pass at least one for each.")
    return (first.T @ second).square().sum().item() / smaller


def orthonormal_columns(vectors: Any, name: str, size: int | None = None) -> Tensor:
    """The argument `name`, a vector or `size` × k, orthonormalised in order and in float64."""
    if not isinstance(vectors, Tensor) or vectors.ndim not in (1, 2):
        raise O2Error(f"{name} must be a vector or a P × k tensor, not {describe(vectors)}.")
    columns = widened(as_columns(vectors, len(vectors) if size is None else size, name))
    rows, count = columns.shape
    if not count:
        return columns
    if count <= rows:
        q, r = orthonormal(columns)
        precision = torch.finfo(vectors.dtype if vectors.is_floating_point() else r.dtype).eps
        if (r.diagonal() > (8 + rows**0.5) * precision * r.norm(dim=0)).all():
            return q
    raise O2Error(
        f"The {count:,} columns of {name}, of length {rows:,}, are not independent. Pass each "
        "direction once, as a column."
    )


def identity_basis(size: int) -> Basis:
    return Basis(size, [Whole(0, size)])


def spectrum_of(hessian: Any, dtype: torch.dtype | None = None) -> Spectrum:
    """The spectrum of a `Hessian`, of a `Spectrum` or of a symmetric matrix.

    A matrix is taken to be no more precise than `dtype`, which decides what counts as zero.
    """
    if isinstance(hessian, Hessian):
        return hessian.eigh()
    if isinstance(hessian, Spectrum):
        return hessian
    square = isinstance(hessian, Tensor) and hessian.ndim == 2 and len(set(hessian.shape)) == 1
    if not (square and hessian.is_floating_point() and hessian.numel()):
        raise O2Error(
            f"Expected a Hessian, a Spectrum or a square matrix, not {describe(hessian)}. Pass "
            "model.hessian()."
        )
    matrix = hessian.detach().to_dense()
    if dtype is not None and torch.float32.itemsize <= dtype.itemsize < matrix.dtype.itemsize:
        matrix = matrix.to(dtype)
    slack = torch.finfo(matrix.dtype).eps ** 0.5 * matrix.abs().max()
    if not all_finite(matrix) or (matrix - matrix.T).abs().max() > slack:
        raise O2Error(
            "The matrix is not symmetric, or has NaN or infinite entries, so it is no Hessian. "
            "Pass model.hessian() or model.get_hessian()."
        )
    return without_noise(decompose(Factors(identity_basis(len(matrix)), matrix, 0.0)))

"""Subspaces of parameter space, given by columns that span them."""

from typing import Any

import torch
from torch import Tensor

from o2grad.curvature.arguments import as_columns, describe
from o2grad.dynamics.graded import orthonormal
from o2grad.errors import O2Error


def orthonormal_columns(vectors: Any, name: str, size: int | None = None) -> Tensor:
    """A vector or the columns of a matrix, orthonormalised in order, in float64."""
    if not isinstance(vectors, Tensor) or vectors.ndim not in (1, 2):
        raise O2Error(f"{name} must be a vector or a P × k tensor, not {describe(vectors)}.")
    columns = as_columns(vectors, len(vectors) if size is None else size, name).double()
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


def subspace_similarity(v: Tensor, w: Tensor) -> float:
    """``‖VᵀW‖²_F / min(dim V, dim W)``, for orthonormal bases of the two spans.

    It is 1 if one contains the other, and ``max(dim V, dim W) / P`` at random.

    >>> subspace_similarity(torch.eye(4)[:, :2], torch.eye(4)[:, 1:])
    0.5
    """
    first = orthonormal_columns(v, "v")
    second = orthonormal_columns(w, "w", len(first))
    if not (smaller := min(first.shape[1], second.shape[1])):
        raise O2Error("A subspace with no columns has no similarity. Pass at least one for each.")
    return (first.T @ second).square().sum().item() / smaller

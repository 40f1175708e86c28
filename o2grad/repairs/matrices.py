"""Repairs of determinants and eigenvectors, as expansions in the basis of a factorisation."""

import torch
from torch import Tensor

from o2grad.graph.walk import placeholder
from o2grad.internals import Node, saved
from o2grad.repairs.repair import Repair


def determinant(node: Node) -> Repair | None:
    """`det` near a singular matrix, where PyTorch's formulas divide by a singular value."""
    matrix = saved(node, "A").detach()
    if (size := matrix.shape[-1]) < 2 or not matrix.isfinite().all():
        return None
    left, values, right = torch.linalg.svd(matrix)
    if (values[..., -1] > values[..., 0] * torch.finfo(values.dtype).eps ** 0.25).all():
        return None
    same = torch.eye(size, dtype=torch.bool, device=matrix.device)
    # The products of the singular values without one, and without two.
    but_one = values[..., None, :].masked_fill(same, 1)
    but_two = torch.stack([but_one.masked_fill(row, 1).prod(-1) for row in same], -1)

    def expansion(change: Tensor) -> Tensor:
        inner = left.mH @ change @ right.mH
        diagonal = inner.diagonal(0, -2, -1)
        minors = diagonal[..., None] * diagonal[..., None, :] - inner * inner.mT
        second = (minors * but_two.masked_fill(same, 0)).sum((-2, -1)) / 2
        return ((diagonal * but_one.prod(-1)).sum(-1) + second) * (left @ right).det()

    return Repair(expansion, [torch.zeros_like(matrix)], node.next_functions)


def eigenvectors(is_hermitian: bool, node: Node) -> Repair | None:
    """`eig`, or a complex `eigh`, by perturbation theory.

    PyTorch's backward rejects any gradient that depends on the phases of the vectors. The loss's
    own does not, but the parts into which a read splits it do.
    """
    values, vectors = (saved(node, name).detach() for name in ("eigenvalues", "eigenvectors"))
    if not vectors.is_complex():
        return None
    same = torch.eye(values.shape[-1], dtype=torch.bool, device=values.device)
    gaps = (values[..., None, :] - values[..., None]).masked_fill(same, 1)
    inverse_gaps = gaps.reciprocal().masked_fill(same, 0)
    inverse = vectors.mH if is_hermitian else torch.linalg.inv(vectors)

    def expansion(change: Tensor) -> list[Tensor]:
        change = (change + change.mH) / 2 if is_hermitian else change.to(vectors.dtype)
        inner = inverse @ change @ vectors
        shifts, first = inner.diagonal(0, -2, -1), inner * inverse_gaps
        coupled = inner @ first
        moved = vectors + vectors @ (
            first + (coupled - first * shifts[..., None, :]) * inverse_gaps
        )
        shifts = shifts + coupled.diagonal(0, -2, -1)
        lengths = torch.linalg.vector_norm(moved, dim=-2, keepdim=True)
        return [shifts.real if is_hermitian else shifts, moved / lengths]

    return Repair(expansion, [placeholder(node.next_functions[0])], node.next_functions)

"""Operators whose forward-mode formulas give a right tangent with a wrong graph.

Those of `det` and `solve` use an LU factorisation as if it were a constant, and that of
`cholesky_inverse` is wrong even in the tangent. `RESTATED` replaces them within a wrapped pass, and
a read refuses what `suspects` finds of the others.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from o2grad.graph.walk import kind
from o2grad.internals import Node, saved
from o2grad.repairs.frozen import before_rearrangements

_SOLVE, _LU_SOLVE = "LinalgSolveExBackward0", "LinalgLuSolveBackward0"
_DIAGONAL, _CHOLESKY_INVERSE = "DiagonalBackward0", "CholeskyInverseBackward0"
_ALIASES = ("AliasBackward0", "CppFunction")
_RESULTS: Any = torch.return_types  # Its stubs lack the types of `torch.linalg`.
FAULT = (
    "Forward mode went through a normalisation, det, logdet, slogdet, solve, cholesky_inverse or "
    "householder_product, and PyTorch's formulas for those cannot be differentiated again. Apply "
    "the operator inside the O2Model, and jvp or jacfwd around that model; or take the derivative "
    "with torch.autograd.grad, which a singular det needs."
)


def suspects(nodes: Sequence[Node]) -> list[tuple[Node, list[Node]]]:
    """Nodes that those formulas may have left, each with the solves whose LU it must have.

    Where no solve is listed, the pattern of the nodes is proof enough.
    """
    by_kind: dict[str, list[Node]] = {}
    for node in nodes:
        by_kind.setdefault(kind(node), []).append(node)
    traced = {before_rearrangements(n.next_functions[0])[0] for n in by_kind.get(_DIAGONAL, ())}
    solves = [n for n in by_kind.get(_SOLVE, ()) if _first_input(n) is not None]
    found = [
        (node, [] if node in traced else solves)
        for node in by_kind.get(_LU_SOLVE, ())
        if _first_input(node) is None and (solves or node in traced)
    ]
    certain = _reflections(by_kind)
    if "SubBackward0" in by_kind:
        certain += filter(_varies_deviation, by_kind.get("MulBackward0", ()))
    if _CHOLESKY_INVERSE in by_kind:
        certain += filter(_varies_inverse, by_kind.get("AddBackward0", ()))
    return found + [(node, []) for node in certain]


def shares_factors(node: Node, solves: Sequence[Node]) -> bool:
    """Whether the constant LU of `node` is that of a varying matrix in one of the `solves`."""

    def extremes(node: Node) -> Tensor:  # `vmap` repeats the entries, but these stay.
        return torch.stack(saved(node, "LU").detach().abs().aminmax())

    own = extremes(node)
    return any(own.equal(extremes(solve).to(own)) for solve in solves)


def _reflections(by_kind: dict[str, list[Node]]) -> list[Node]:
    """The divisions of the forward-mode formula of `householder_product`."""
    filled = [_first_input(node) for node in by_kind.get("CopySlices", ())]
    if not (triangles := [node for node in filled if kind(node) == "TrilBackward0"]):
        return []
    divisions = [*filter(_inverts_reflection, by_kind.get("DivBackward0", ()))]
    # Its backward has them too. That uses the operator's result, and no alias of its inputs.
    inputs = {kind(_first_input(node)) for node in (*triangles, *divisions)}
    in_reverse = "LinalgHouseholderProductBackward0" in by_kind and inputs.isdisjoint(_ALIASES)
    return [] if in_reverse else divisions


def _first_input(node: Node) -> Node:
    return node.next_functions[0][0]


def _operands(node: Node, *kinds: str) -> list[Node]:
    """The nodes before `node` and any rearrangements, if it is of one of these kinds."""
    edges = node.next_functions if kind(node) in kinds else ()
    return [before_rearrangements(edge)[0] for edge in edges]


def _varies_deviation(node: Node) -> bool:
    """Whether a product is ``(x - m) · (Σ r t (x - m)) / n``, for constants `m` and `r`.

    That is a term of a normalisation's tangent. If the loss uses nothing but the tangent, the
    normalisation's own node is not in the graph.
    """
    centred, mean = _operands(node, "MulBackward0")
    if kind(centred) != "SubBackward0" or centred.next_functions[1][0] is not None:
        return False
    sums = _operands(mean, "DivBackward0", "DivBackward1")[:1]
    factors = [product for total in sums for product in _operands(total, "SumBackward1")]
    for _ in range(2):
        factors += [factor for each in factors for factor in _operands(each, "MulBackward0")]
    terms = _operands(centred, "SubBackward0")
    return any(f is not centred and _operands(f, "SubBackward0") == terms for f in factors)


def _varies_inverse(node: Node) -> bool:
    """Whether a sum is ``P + Pᵀ``, where ``-P`` is a matrix product with a `cholesky_inverse`."""
    first, second = _operands(node, "AddBackward0")
    if first not in (second, *_operands(second, "ConjBackward0")):
        return False
    factors = _operands(first, "NegBackward0")
    for _ in range(3):
        factors += [f for each in factors for f in _operands(each, "MmBackward0", "BmmBackward0")]
    return _CHOLESKY_INVERSE in map(kind, factors)


def _inverts_reflection(node: Node) -> bool:
    """Whether a division is ``τ / (τ s - 1)``, as in the formula of `householder_product`."""
    numerator, (denominator, _) = node.next_functions
    if kind(denominator) != "SubBackward1":
        return False
    product, _ = denominator.next_functions[0]
    return kind(product) == "MulBackward0" and numerator in product.next_functions


def _pivots(matrix: Tensor) -> Tensor:
    """Numbers whose product is the determinant."""
    factors, swaps, _ = torch.linalg.lu_factor_ex(matrix)
    in_place = swaps == torch.arange(1, matrix.shape[-1] + 1, device=matrix.device)
    diagonal = factors.diagonal(0, -2, -1)
    return torch.where(in_place, diagonal, -diagonal)


def _det(A: Tensor | None = None, input: Tensor | None = None) -> Tensor:
    matrix = input if A is None else A
    assert matrix is not None
    pivots = _pivots(matrix)
    with suppress(RuntimeError):  # Under `vmap`, no value can be tested.
        if not pivots.all():  # The tangent of the factors would be NaN.
            return torch.linalg.det(matrix)
    return pivots.prod(-1)


def _slogdet(A: Tensor | None = None, input: Tensor | None = None) -> Any:
    matrix = input if A is None else A
    assert matrix is not None
    pivots = _pivots(matrix)
    return _RESULTS.linalg_slogdet((pivots.sgn().prod(-1), pivots.abs().log().sum(-1)))


def _logdet(input: Tensor) -> Tensor:
    sign, size = _slogdet(input)
    return size + (sign if sign.is_complex() else sign.detach()).log()


def _solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    return _solve_ex(A, B, left=left, check_errors=True).result


def _solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    # PyTorch's own call raises its own errors, for a singular matrix or for wrong shapes.
    info = torch.linalg.solve_ex(A.detach(), B.detach(), left=left, check_errors=check_errors).info
    factors, swaps, _ = torch.linalg.lu_factor_ex(A)
    are_vectors = B.ndim == 1 or B.shape == A.shape[:-1]
    result = torch.linalg.lu_solve(factors, swaps, B[..., None] if are_vectors else B, left=left)
    return _RESULTS.linalg_solve_ex((result[..., 0] if are_vectors else result, info))


def _cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    lower = (input.mH if upper else input).tril()
    identity = torch.eye(input.shape[-1], dtype=input.dtype, device=input.device)
    inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
    return inverse.mH @ inverse


def _tensorsolve(A: Tensor, B: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    moved = A.movedim(tuple(dims), tuple(range(-len(dims), 0))) if dims else A
    return _solve(moved.reshape(B.numel(), -1), B.flatten()).reshape(moved.shape[B.ndim :])


def _householder_product(input: Tensor, tau: Tensor) -> Tensor:
    identity = torch.eye(*input.shape[-2:], dtype=input.dtype, device=input.device)
    vectors, result = input.tril(-1) + identity, identity.expand_as(input)
    for k in reversed(range(tau.shape[-1])):
        vector = vectors[..., k, None]
        result = result - tau[..., k, None, None] * vector * (vector.mH @ result)
    return result


RESTATED: dict[object, Callable[..., Any]] = {
    **dict.fromkeys((torch.det, Tensor.det, torch.linalg.det), _det),
    **dict.fromkeys((torch.slogdet, Tensor.slogdet, torch.linalg.slogdet), _slogdet),
    **dict.fromkeys((torch.logdet, Tensor.logdet), _logdet),
    **dict.fromkeys((torch.cholesky_inverse, Tensor.cholesky_inverse), _cholesky_inverse),
    torch.linalg.solve: _solve,
    torch.linalg.solve_ex: _solve_ex,
    torch.linalg.tensorsolve: _tensorsolve,
    **dict.fromkeys(
        (torch.linalg.householder_product, torch.orgqr, Tensor.orgqr), _householder_product
    ),
}

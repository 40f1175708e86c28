"""`Kronecker`: a block-diagonal approximation of curvature, whose blocks are Kronecker products."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from o2grad.curvature import kronecker_file
from o2grad.curvature.arguments import as_columns, as_rows, finite
from o2grad.curvature.inverse import SignedLog
from o2grad.curvature.spectrum import Function, evaluate, without_overflow
from o2grad.errors import O2Error
from o2grad.linalg.kronecker import Eigenbasis, Product, decomposed, multiplied, trace_of
from o2grad.linalg.minres import InverseRoot
from o2grad.linalg.sample_rows import SampleRows
from o2grad.linalg.wide import widened
from o2grad.state.modes import exact_arithmetic


class Kronecker:
    """A P × P approximation of curvature with a block for each parameter, from `Hessian.kronecker`.

    It is positive semidefinite, and its rows are those of the `Hessian`. ``k @ v`` and ``v @ k``
    multiply. All methods are exact for this matrix, and cost about as much as one such product once
    the factors have been decomposed. The constructor is private.

    >>> from o2grad import O2Model
    >>> model = O2Model(torch.nn.Linear(2, 1, bias=False), torch.nn.MSELoss())
    >>> loss = model.criterion(model(torch.tensor([[1.0, 0.0], [0.0, 2.0]])), torch.zeros(2, 1))
    >>> k = model.hessian(loss).kronecker()
    >>> torch.kron(*k.factors["weight"]).tolist()
    [[1.0, 0.0], [0.0, 4.0]]
    >>> k.solve(torch.ones(2), damping=1)
    tensor([0.5000, 0.2000])
    """

    __array_ufunc__ = None

    def __init__(self, like: Tensor, size: int, blocks: Mapping[str, Product]) -> None:
        self._like, self._size, self._blocks = like, size, blocks
        self._is_corrected = False

    @property
    def shape(self) -> torch.Size:
        """``(P, P)``, for P trainable entries."""
        return torch.Size([self._size] * 2)

    @property
    def factors(self) -> dict[str, tuple[Tensor, Tensor]]:
        """By parameter name, the two factors whose `torch.kron` is KFAC's block.

        For a weight they are ``(B, A)``, of its outputs and inputs, and the reverse if it is stored
        transposed, as an embedding is. A bias or an exact block has a second factor of one entry. A
        diagonal factor is a vector, and a layer with groups adds a first axis for those. Slices of
        a parameter that are used apart are called ``"name[0]"``, and so on. A parameter that the
        predictions do not depend on is absent. EKFAC keeps only these factors' eigenvectors.
        """
        return {
            name: (rows.squeeze(0), columns.squeeze(0))
            for name, (_, rows, columns) in self._blocks.items()
            if rows is not None and columns is not None
        }

    def __repr__(self) -> str:
        kind = "EKFAC" if self._is_corrected else "KFAC"
        size, count = self._size, len(self._blocks)
        return f"Kronecker({size} × {size}, {kind}, {count} blocks, {self._like.dtype})"

    def __matmul__(self, v: Tensor) -> Tensor:
        """The product ``K v``.

        Args:
            v: A vector of P entries, or a P × k matrix. The result has the same shape.

        Raises:
            O2Error: If `v` has another shape, or is not finite.
        """
        return self._times(as_columns(v, self._size, "k @ v").T).T.reshape(v.shape)

    def __rmatmul__(self, v: Tensor) -> Tensor:
        """The product ``v K``.

        Args:
            v: A vector of P entries, or a k × P matrix. The result has the same shape.

        Raises:
            O2Error: If `v` has another shape, or is not finite.
        """
        return self._times(as_rows(v, self._size, "v @ k")).reshape(v.shape)

    def trace(self) -> Tensor:
        """The sum of the diagonal, as a scalar tensor. EKFAC's is that of the exact matrix."""
        if self._is_corrected:
            return self._values.sum()
        total = self._like.new_zeros(())
        for _, rows, columns in self._blocks.values():
            assert rows is not None and columns is not None
            total = total + (trace_of(rows) * trace_of(columns)).sum()
        return total

    def eigvalsh(self) -> Tensor:
        """All P eigenvalues, ascending."""
        return self._values.sort().values

    def solve(self, b: Tensor, damping: float = 0) -> Tensor:
        """The solution ``x`` of ``(K + damping·I) x = b``.

        Args:
            b: A vector of P entries, or a P × k matrix. The result has the same shape.
            damping: The number added to the diagonal, which is not negative.

        Raises:
            O2Error: If an argument is out of range, or if `damping` is zero and ``K`` singular.
        """
        rows, damping = as_columns(b, self._size, "solve(b)").T, finite(damping, "damping", least=0)
        if not damping and self._is_singular():
            raise O2Error("This Kronecker approximation is singular. Pass a positive damping.")
        return self._scaled(rows, 1 / (self._values + damping)).T.reshape(b.shape)

    def slogdet(self, damping: float = 0) -> SignedLog:
        """The determinant of ``K + damping·I``, as from `torch.linalg.slogdet`.

        Args:
            damping: The number added to the diagonal, which is not negative.

        Returns:
            ``(sign, logabsdet)``, which is ``(0, -inf)`` if the damped matrix is singular.

        Raises:
            O2Error: If `damping` is out of range.
        """
        if not (damping := finite(damping, "damping", least=0)) and self._is_singular():
            return SignedLog(self._like.new_zeros(()), self._like.new_full((), -math.inf))
        total = (widened(self._values) + damping).log().sum()
        return SignedLog(self._like.new_ones(()), total.to(self._like))

    def apply(self, f: Function, v: Tensor) -> Tensor:
        """The product ``f(K) v``.

        Args:
            f: Maps a tensor of eigenvalues, entry by entry.
            v: A vector of P entries, or a P × k matrix. The result has the same shape.

        Raises:
            O2Error: If `v` has another shape, or if it, `f` or the result is not finite.
        """
        rows = as_columns(v, self._size, "apply(f, v)").T
        return self._scaled(rows, evaluate(f, self._values)).T.reshape(v.shape)

    def diagonal(self, f: Function = torch.positive) -> Tensor:
        """The P diagonal entries of ``f(K)``.

        Args:
            f: Maps a tensor of eigenvalues, entry by entry. By default it keeps them.

        Raises:
            O2Error: If a value of `f` or the result is not finite.
        """
        with exact_arithmetic(self._like.device):
            return without_overflow(self._basis.diagonal(evaluate(f, self._values)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this approximation to a NumPy ``.npz`` file, for `load`.

        Args:
            path: The file, to which no suffix is added. An earlier one stays whole if this fails.

        Raises:
            O2Error: If the file cannot be written.
        """
        correction = (self._basis, self._values) if self._is_corrected else None
        kronecker_file.save(path, self._like, self._size, self._blocks, correction)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> "Kronecker":
        """The approximation that `save` wrote. Nothing in the file is executed.

        Args:
            path: The file.
            device: Where to put the tensors.

        Raises:
            O2Error: If the file is missing, damaged, or of another version of the format.
        """
        like, size, blocks, correction = kronecker_file.load(path, torch.device(device))
        found = cls(like, size, blocks)
        if correction:
            found._eigenpairs, found._is_corrected = correction, True
        return found

    @cached_property
    def _eigenpairs(self) -> tuple[Eigenbasis, Tensor]:
        """The eigenvectors, and each one's eigenvalue in the place of its coordinate."""
        with exact_arithmetic(self._like.device), torch.inference_mode(False):
            pairs = list(decomposed(self._blocks.values()))
            values = multiplied([values for _, values in pairs], self._covered[None])[0]
        return Eigenbasis([vectors for vectors, _ in pairs]), values

    @property
    def _basis(self) -> Eigenbasis:
        return self._eigenpairs[0]

    @property
    def _values(self) -> Tensor:
        return self._eigenpairs[1]

    @property
    def _covered(self) -> Tensor:
        """One at the entries that have a block, and zero at the others."""
        covered = self._like.new_zeros(1, self._size)
        for block in self._blocks.values():
            block.place.view(covered).fill_(1)
        return covered[0]

    def _correct(self, values: Tensor) -> None:
        """Take other eigenvalues for the same eigenvectors."""
        self._eigenpairs, self._is_corrected = (self._basis, values), True

    def _is_singular(self) -> bool:
        """Whether some eigenvalue is no more than the rounding of its block's largest."""
        rounding = 8 * torch.finfo(self._like.dtype).eps
        own = [block.place.view(self._values[None]) for block in self._blocks.values()]
        return not self._values.all() or any(each.min() <= rounding * each.max() for each in own)

    def _times(self, rows: Tensor) -> Tensor:
        if self._is_corrected:
            return self._scaled(rows, self._values)
        with exact_arithmetic(self._like.device):
            result = multiplied([*self._blocks.values()], rows.to(self._like))
            is_covered = sum(block.place.size for block in self._blocks.values()) == self._size
            return without_overflow(result if is_covered else result.mul_(self._covered))

    def _scaled(self, rows: Tensor, gains: Tensor) -> Tensor:
        """The `rows` with each eigenvector's component multiplied by its gain."""
        with exact_arithmetic(self._like.device):
            coordinates = self._basis.project(rows.to(self._like)).mul_(gains)
            return without_overflow(self._basis.expand(coordinates))

    def _inverse_root(self, damping: float, like: Tensor) -> InverseRoot:
        """The preconditioner ``(K + |damping|·I)⁻¹``, for rows in the dtype of `like`."""
        # Without a damping, the null space needs some scale too.
        shift = abs(damping) or 1e-3 * self._values.mean().item() or 1.0
        gains = (self._values + shift).rsqrt()
        return InverseRoot(
            lambda rows: self._basis.expand(rows.to(gains) * gains).to(like),
            lambda rows: self._basis.project(rows.to(gains)).mul_(gains).to(like),
        )

    def _in_eigenbasis(self, rows: SampleRows, gains: Tensor | None = None) -> SampleRows:
        """The coordinates of factored `rows`, each multiplied by its gain if there are `gains`."""
        parts = self._basis.project_rows(rows.parts)
        common = None if rows.common is None else self._basis.project(rows.common[None])[0]
        if gains is not None:
            parts = {at: replace(p, scale=gains[at:][: p.size]) for at, p in parts.items()}
            common = None if common is None else common * gains
        return replace(rows, parts=parts, common=common)

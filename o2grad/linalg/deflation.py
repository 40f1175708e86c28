"""Setting aside those null directions of a core that are cheap to find, before the eigensolver.

A ReLU unit has curvature only along the samples that activate it, so about half of its rows of the
core can go.
"""

import torch
from torch import Tensor

from o2grad.linalg.basis import Basis, KroneckerBlock
from o2grad.tuning import tuning


class NullSpaceDeflation:
    """Finds orthonormal columns `S` and a matrix `small` with ``core = S small Sᵀ``, to rounding.

    It drops the core's rows of zeros, and the null directions of each unit of a lone block of
    `basis`.
    """

    def __init__(self, basis: Basis, core: Tensor) -> None:
        self._rotations: list[tuple[slice, Tensor]] = []
        self._kept = core.abs().sum(1) != 0  # Several times as fast as `any`.
        for block, _, rows in basis.placed():
            if (
                isinstance(block, KroneckerBlock)
                and block.is_lone
                and block.shape[0] >= tuning.deflation_least_units
            ):
                self._examine(rows, core[rows].unflatten(0, (-1, block.spanned)))
        self._rows = self._kept.nonzero()[:, 0]
        self.small = core
        if self._rotations or len(self._rows) < len(core):
            self.small = self._reduce(self._reduce(core).T)

    def lift(self, vectors: Tensor) -> Tensor:
        """``S vectors``"""
        if len(self._rows) == len(self._kept) and not self._rotations:
            return vectors
        result = vectors.new_zeros(len(self._kept), vectors.shape[1])
        return self._rotate_back(result.index_copy_(0, self._rows, vectors))

    def dropped(self) -> Tensor:
        """Orthonormal columns for the directions that were set aside."""
        rows = (~self._kept).nonzero().T
        units = self.small.new_zeros(len(self._kept), rows.shape[1])
        return self._rotate_back(units.scatter_(0, rows, 1))

    def _examine(self, rows: slice, units: Tensor) -> None:
        """Rotate each of the ``[unit, row, column]`` to its singular vectors; drop null ones."""
        try:
            _, sizes, rotation = torch.linalg.svd(torch.linalg.qr(units.mT, mode="r").R)
        except RuntimeError:
            return  # Deflation only saves time, so the eigensolver can do without.
        kept = sizes > 4 * torch.finfo(sizes.dtype).eps * sizes[:, :1]
        if not kept.all() and sizes.isfinite().all():
            self._kept[rows] = kept.flatten()
            self._rotations.append((rows, rotation))

    def _reduce(self, matrix: Tensor) -> Tensor:
        """``Sᵀ matrix``"""
        if self._rotations:
            matrix = matrix.clone(memory_format=torch.contiguous_format)
        for rows, rotation in self._rotations:
            matrix[rows] = (rotation @ matrix[rows].unflatten(0, rotation.shape[:2])).flatten(0, 1)
        return matrix.index_select(0, self._rows)

    def _rotate_back(self, matrix: Tensor) -> Tensor:
        for rows, rotation in self._rotations:
            matrix[rows] = (rotation.mT @ matrix[rows].unflatten(0, rotation.shape[:2])).flatten(
                0, 1
            )
        return matrix

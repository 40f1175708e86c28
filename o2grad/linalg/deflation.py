"""Setting aside null directions of a core that cost far less to find than its eigenvectors do.

A ReLU unit has curvature only along the samples that activate it, which halves its rows.
"""

import torch
from torch import Tensor

from o2grad.linalg.basis import Basis, KroneckerBlock
from o2grad.tuning import tuning


class NullSpaceDeflation:
    """``core = S small Sᵀ`` to rounding, for orthonormal columns `S`."""

    def __init__(self, basis: Basis, core: Tensor) -> None:
        self._turns: list[tuple[slice, Tensor]] = []
        self._kept = core.any(1)
        for block, _, rows in basis.placed():
            if (
                isinstance(block, KroneckerBlock)
                and block.is_lone
                and block.shape[0] >= tuning.deflation_least_units
            ):
                self._examine(rows, core[rows].unflatten(0, (-1, block.spanned)))
        self._rows = self._kept.nonzero()[:, 0]
        self.small = core
        if self._turns or len(self._rows) < len(core):
            self.small = self._reduce(self._reduce(core).T)

    def lift(self, vectors: Tensor) -> Tensor:
        """``S vectors``"""
        if len(self._rows) == len(self._kept) and not self._turns:
            return vectors
        result = vectors.new_zeros(len(self._kept), vectors.shape[1])
        return self._turn_back(result.index_copy_(0, self._rows, vectors))

    def dropped(self) -> Tensor:
        """Orthonormal columns for the directions that were set aside."""
        rows = (~self._kept).nonzero().T
        units = self.small.new_zeros(len(self._kept), rows.shape[1])
        return self._turn_back(units.scatter_(0, rows, 1))

    def _examine(self, rows: slice, units: Tensor) -> None:
        try:
            _, sizes, turn = torch.linalg.svd(torch.linalg.qr(units.mT, mode="r").R)
        except RuntimeError:
            return  # The eigensolver does without this.
        kept = sizes > 4 * torch.finfo(sizes.dtype).eps * sizes[:, :1]
        if not kept.all() and sizes.isfinite().all():
            self._kept[rows] = kept.flatten()
            self._turns.append((rows, turn))

    def _reduce(self, matrix: Tensor) -> Tensor:
        if self._turns:
            matrix = matrix.clone(memory_format=torch.contiguous_format)
        for rows, turn in self._turns:
            matrix[rows] = (turn @ matrix[rows].unflatten(0, turn.shape[:2])).flatten(0, 1)
        return matrix.index_select(0, self._rows)

    def _turn_back(self, matrix: Tensor) -> Tensor:
        for rows, turn in self._turns:
            matrix[rows] = (turn.mT @ matrix[rows].unflatten(0, turn.shape[:2])).flatten(0, 1)
        return matrix

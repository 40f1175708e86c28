"""An orthonormal basis `U` of a subspace of the parameters, kept as factors and never formed.

`U` is block diagonal. Each block has `size` rows from `start`, and `rank` columns. Its methods are
those of `Basis`, on its own rows and columns.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from o2grad.linalg import kernels
from o2grad.linalg.wide import wide_device


@dataclass(frozen=True)
class Whole:
    """An identity block: it keeps all the `size` entries from `start`."""

    start: int
    size: int

    @property
    def rank(self) -> int:
        return self.size

    def project(self, vectors: Tensor, out: Tensor) -> None:
        out.copy_(vectors)

    def add_expanded(self, out: Tensor, coordinates: Tensor, alpha: float) -> None:
        out.add_(coordinates, alpha=alpha)

    def write_expanded(self, out: Tensor, coordinates: Tensor) -> None:
        out.copy_(coordinates)

    def write_complement(self, out: Tensor) -> None:
        pass

    def to(self, dtype: torch.dtype, device: torch.device | None) -> "Whole":
        return self


@dataclass(frozen=True)
class KroneckerBlock:
    """The columns ``I ⊗ A`` and ``D ⊗ B``, for a weight that is stored with `shape` and `strides`.

    The weight's first axis holds the output channels, and the other two the fan-in. `A` is the
    first `spanned` columns of `inputs`, and `B` is the rest. `D` is `outputs`. If `D` has no
    columns, `inputs` holds `A` alone.
    """

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    spanned: int
    inputs: Tensor
    outputs: Tensor

    @property
    def size(self) -> int:
        return len(self.outputs) * len(self.inputs)

    @property
    def rank(self) -> int:
        channels, mixed = self.outputs.shape
        return kronecker_rank(channels, mixed, len(self.inputs), self.spanned)

    @property
    def is_lone(self) -> bool:
        """Whether the block is ``I ⊗ A`` alone."""
        return not self.outputs.numel()

    def project(self, vectors: Tensor, out: Tensor) -> None:
        weights = self._as_weights(vectors).flatten(1, 2)
        first, second = self._parts(out)
        first.copy_(_each(self.inputs[:, : self.spanned].T, weights))
        if second.numel():
            mixed = kernels.bmm(self.outputs.T[None], weights.flatten(1)[None])
            second.copy_(_each(self._rest.T, mixed.reshape(-1, *weights.shape[1:])))

    def write_expanded(self, out: Tensor, coordinates: Tensor) -> None:
        if self._as_weights(out).is_contiguous():
            self.add_expanded(out, coordinates, 1, beta=0)
        else:
            self.add_expanded(out.zero_(), coordinates, 1)

    def add_expanded(self, out: Tensor, coordinates: Tensor, alpha: float, beta: float = 1) -> None:
        view = self._as_weights(out)
        in_place = view.is_contiguous()
        weights = (view if in_place else view.new_zeros(view.shape)).flatten(1, 2)
        first, second = self._parts(coordinates)
        spanned = self.inputs[:, : self.spanned]
        weights.baddbmm_(spanned.expand(len(first), -1, -1), first, alpha=alpha, beta=beta)
        if second.numel():
            weights.flatten(1).addmm_(
                self.outputs, _each(self._rest, second).flatten(1), alpha=alpha
            )
        if not in_place:
            view.add_(weights.view(view.shape))

    def write_complement(self, out: Tensor) -> None:
        outputs = complement(self.outputs)
        inputs = complement(self.inputs[:, : self.spanned]).unflatten(0, self.shape[1:])
        view = self._as_weights(out).unflatten(3, (outputs.shape[1], -1))
        if self.is_lone:
            view.diagonal(0, 0, 3).copy_(inputs.unsqueeze(3))
        else:
            torch.mul(outputs[:, None, None, :, None], inputs[:, :, None], out=view)

    def to(self, dtype: torch.dtype, device: torch.device | None) -> "KroneckerBlock":
        inputs, outputs = self.inputs.to(device, dtype), self.outputs.to(device, dtype)
        return replace(self, inputs=inputs, outputs=outputs)

    @property
    def _rest(self) -> Tensor:
        return self.inputs[:, self.spanned :]

    def _as_weights(self, rows: Tensor) -> Tensor:
        """The block's `rows` of some vectors, viewed as ``[channel, ·, ·, vector]``."""
        down, across = rows.stride()
        strides = [stride * down for stride in self.strides]
        return rows.as_strided((*self.shape, rows.shape[1]), (*strides, across))

    def _parts(self, coordinates: Tensor) -> tuple[Tensor, Tensor]:
        """The coordinates along ``I ⊗ A`` and ``D ⊗ B``, each as ``[left, right, vector]``."""
        channels, mixed = self.outputs.shape
        cut = channels * self.spanned
        first = coordinates[:cut].unflatten(0, (channels, self.spanned))
        return first, coordinates[cut:].unflatten(0, (mixed, self._rest.shape[1]))


Block = Whole | KroneckerBlock


class Basis:
    """The `size` × `rank` matrix `U`: the columns of the `blocks`, whose rows are disjoint."""

    def __init__(self, size: int, blocks: Sequence[Block]) -> None:
        self.size, self.blocks = size, tuple(blocks)
        self.rank = sum(block.rank for block in blocks)

    @property
    def is_identity(self) -> bool:
        return self.rank == self.size

    def project(self, vectors: Tensor) -> Tensor:
        """``Uᵀ vectors``"""
        result = vectors.new_empty(self.rank, vectors.shape[1])
        if result.numel():
            for block, rows, columns in self.placed():
                block.project(vectors[rows], result[columns])
        return result

    def expand(self, coordinates: Tensor) -> Tensor:
        """``U coordinates``"""
        if not coordinates.numel() or sum(block.size for block in self.blocks) < self.size:
            result = coordinates.new_zeros(self.size, coordinates.shape[1])
            self.add_expanded(result, coordinates)
            return result
        result = coordinates.new_empty(self.size, coordinates.shape[1])
        for block, rows, columns in self.placed():
            block.write_expanded(result[rows], coordinates[columns])
        return result

    def add_expanded(self, out: Tensor, coordinates: Tensor, alpha: float = 1) -> None:
        """Add ``alpha U coordinates`` to `out`."""
        if coordinates.numel():
            for block, rows, columns in self.placed():
                block.add_expanded(out[rows], coordinates[columns], alpha)

    def write_complement(self, out: Tensor) -> None:
        """Write an orthonormal basis of all other directions to `out`, which holds zeros."""
        row = column = 0
        for block in (*self.blocks, Whole(self.size, 0)):
            gap, missing = block.start - row, block.size - block.rank
            out[row : block.start, column : column + gap].diagonal().fill_(1)
            row, column = block.start + block.size, column + gap + missing
            block.write_complement(out[block.start : row, column - missing : column])

    def to(self, dtype: torch.dtype, device: torch.device | None = None) -> "Basis":
        return Basis(self.size, [block.to(dtype, device) for block in self.blocks])

    def placed(self) -> Iterator[tuple[Block, slice, slice]]:
        """Each block with its rows and its columns."""
        column = 0
        for block in self.blocks:
            rows = slice(block.start, block.start + block.size)
            yield block, rows, slice(column, column := column + block.rank)


def kronecker_rank(channels: int, mixed: int, fan_in: int, spanned: int) -> int:
    """The rank of a `KroneckerBlock` whose `D` has `mixed` columns, and `A` `spanned` ones."""
    return channels * spanned + mixed * (fan_in - spanned)


def complement(columns: Tensor) -> Tensor:
    """Orthonormal columns that complete the given ones to a square matrix."""
    square: Tensor = torch.linalg.qr(columns.to(wide_device(columns.device)), mode="complete").Q
    return square[:, columns.shape[1] :].to(columns.device)


def _each(matrix: Tensor, batch: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(len(batch), -1, -1), batch)

"""Sinks: where the tiles of a read go, such as a matrix, one matrix per layer, or a diagonal.

A tile lies between two `ParameterSlice`s, and has the four axes of the row's and then of the
column's.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from o2grad.backprop.tape import ParameterSlice

T = TypeVar("T")

Offsets = Mapping[int, int]
"""For each parameter in a result, the index of its first entry."""


class Sink(ABC):
    """The result of a dense read. It says which blocks it wants, and takes their tiles."""

    def iterate(self, loop: Iterable[T]) -> Iterable[T]:
        """The items to take from a loop over chunks or tiles: all, unless this is a dry run."""
        return loop

    @abstractmethod
    def begin(self, overwritten: bool) -> None:
        """Set the result to zero, unless all of it is about to be `overwritten`."""

    def follows(self, first: ParameterSlice, second: ParameterSlice) -> bool:
        """Whether `second`'s parameter starts where `first` ends, in rows and in columns."""
        return False

    def view(self, row: ParameterSlice, column: ParameterSlice) -> Tensor | None:
        """A wanted tile as a view of the result, if the result is a tensor that has it."""
        return None

    @property
    @abstractmethod
    def parameters(self) -> set[int]:
        """The numbers of the parameters in the result's rows or columns."""

    @abstractmethod
    def wants(self, row: int, column: int) -> bool:
        """Whether the result holds any of the block between two parameters."""

    def either(self, first: int, second: int) -> bool:
        """Whether the result holds any of that block, or of its mirror image."""
        return self.wants(first, second) or self.wants(second, first)

    @abstractmethod
    def add(
        self, row: ParameterSlice, column: ParameterSlice, values: Tensor, untouched: bool
    ) -> None:
        """Add a tile. If nothing has been added there yet, it is `untouched` and may be copied."""


class Matrix(Sink):
    """A matrix between two sets of parameters. `is_zero` says that it need not be cleared."""

    def __init__(self, matrix: Tensor, rows: Offsets, columns: Offsets, is_zero: bool) -> None:
        self.matrix, self._rows, self._columns, self._is_zero = matrix, rows, columns, is_zero

    def begin(self, overwritten: bool) -> None:
        if not (overwritten or self._is_zero):
            self.matrix.zero_()

    def follows(self, first: ParameterSlice, second: ParameterSlice) -> bool:
        return all(
            offsets.get(second.parameter)
            == (offsets[first.parameter] + first.size if first.parameter in offsets else None)
            for offsets in (self._rows, self._columns)
        )

    @property
    def parameters(self) -> set[int]:
        return {*self._rows, *self._columns}

    def wants(self, row: int, column: int) -> bool:
        return row in self._rows and column in self._columns

    def view(self, row: ParameterSlice, column: ParameterSlice) -> Tensor:
        down, across = self.matrix.stride()
        offset = self.matrix.storage_offset() + (self._rows[row.parameter] + row.offset) * down
        offset += (self._columns[column.parameter] + column.offset) * across
        strides = [s * down for s in row.strides] + [s * across for s in column.strides]
        return self.matrix.as_strided(row.shape + column.shape, strides, offset)

    def add(
        self, row: ParameterSlice, column: ParameterSlice, values: Tensor, untouched: bool
    ) -> None:
        tile = self.view(row, column)
        if untouched:
            tile.copy_(values)
        else:
            tile.add_(values.to(tile.device))


class Band(Sink):
    """The rows from `start` of a square result, in a `matrix` of zeros. Other rows are dropped."""

    def __init__(self, matrix: Tensor, start: int, offsets: Offsets) -> None:
        self.matrix, self._start, self._offsets = matrix, start, offsets
        rows = {parameter: offset - start for parameter, offset in offsets.items()}
        self._inside = Matrix(matrix, rows, offsets, is_zero=True)

    def begin(self, overwritten: bool) -> None:
        pass

    @property
    def parameters(self) -> set[int]:
        return set(self._offsets)

    def wants(self, row: int, column: int) -> bool:
        return self._inside.wants(row, column)

    def add(
        self, row: ParameterSlice, column: ParameterSlice, values: Tensor, untouched: bool
    ) -> None:
        first = self._offsets[row.parameter] + row.offset - self._start
        last = first + sum(
            (n - 1) * stride for n, stride in zip(row.shape, row.strides, strict=True)
        )
        if last < 0 or first >= len(self.matrix) or not len(self.matrix):
            return
        if first >= 0 and last < len(self.matrix):
            self._inside.add(row, column, values, untouched)
            return
        # The tile straddles an edge. Its rows outside become zeros, added to the nearest one.
        rows, columns = (indices(part, self._offsets, self.matrix.device) for part in (row, column))
        nearest = (rows - self._start).clamp_(0, len(self.matrix) - 1).unsqueeze(1)
        inside = nearest + self._start == rows[:, None]
        tile = values.reshape(len(rows), -1).to(self.matrix) * inside
        self.matrix.index_put_((nearest, columns), tile, accumulate=True)


class Blocks(Sink):
    """The diagonal blocks of a result: square matrices over disjoint sets of parameters."""

    def __init__(self, blocks: list[Matrix]) -> None:
        self._homes = {parameter: block for block in blocks for parameter in block.parameters}
        self._blocks = blocks

    def begin(self, overwritten: bool) -> None:
        for block in self._blocks:
            block.begin(overwritten)

    @property
    def parameters(self) -> set[int]:
        return set(self._homes)

    def wants(self, row: int, column: int) -> bool:
        return row in self._homes and self._homes[row].wants(row, column)

    def add(
        self, row: ParameterSlice, column: ParameterSlice, values: Tensor, untouched: bool
    ) -> None:
        self._homes[row.parameter].add(row, column, values, untouched)

    def view(self, row: ParameterSlice, column: ParameterSlice) -> Tensor:
        return self._homes[row.parameter].view(row, column)


class Diagonal(Sink):
    """The diagonal of a result, in a `vector` of zeros."""

    def __init__(self, vector: Tensor, offsets: Offsets) -> None:
        self.vector, self._offsets = vector, offsets

    def begin(self, overwritten: bool) -> None:
        """The vector starts at zero, and each tape adds to it."""

    @property
    def parameters(self) -> set[int]:
        return set(self._offsets)

    def wants(self, row: int, column: int) -> bool:
        return row == column and row in self._offsets

    def add(
        self, row: ParameterSlice, column: ParameterSlice, values: Tensor, untouched: bool
    ) -> None:
        rows, columns = (indices(part, self._offsets, self.vector.device) for part in (row, column))
        # For each row of the tile, find the column of the same parameter entry, if it has one.
        ordered, order = columns.sort()
        match = order[torch.searchsorted(ordered, rows).clamp_(max=len(order) - 1)]
        entries = values.reshape(len(rows), len(columns)).to(self.vector).gather(1, match[:, None])
        self.vector.index_add_(0, rows, entries[:, 0] * (columns[match] == rows))

    def add_entries(self, part: ParameterSlice, values: Tensor) -> None:
        """Add to the diagonal entries of the parameters in `part`."""
        offset = self._offsets[part.parameter] + part.offset
        entries = self.vector.as_strided(part.shape, part.strides, offset)
        entries.add_(values.reshape(part.shape).to(entries.device))


class DryRunSink(Sink):
    """Stands in for a sink in a dry run. It keeps nothing, and cuts each loop short."""

    def __init__(self, parameters: set[int], wants: Callable[[int, int], bool]) -> None:
        self._parameters, self._wants = parameters, wants

    def iterate(self, loop: Iterable[T]) -> Iterable[T]:
        return first_two(loop)

    def begin(self, overwritten: bool) -> None:
        pass

    @property
    def parameters(self) -> set[int]:
        return self._parameters

    def wants(self, row: int, column: int) -> bool:
        return self._wants(row, column)

    def add(
        self, row: ParameterSlice, column: ParameterSlice, values: Tensor, untouched: bool
    ) -> None:
        pass


class DryRunDiagonal(Diagonal):
    """A `Diagonal` for a dry run, which cuts each loop short."""

    def iterate(self, loop: Iterable[T]) -> Iterable[T]:
        return first_two(loop)


def first_two(loop: Iterable[T]) -> Iterable[T]:
    """Enough of a loop to show its memory: two items, as one's results outlive its turn."""
    return itertools.islice(loop, 2)


def indices(part: ParameterSlice, offsets: Offsets, device: torch.device) -> Tensor:
    """The indices of a slice's entries in a flat result."""
    found = torch.full((), offsets[part.parameter] + part.offset, device=device)
    for size, stride in zip(part.shape, part.strides, strict=True):
        found = found.unsqueeze(-1) + torch.arange(size, device=device) * stride
    return found.flatten()

"""Where the tiles of a read go: a matrix, one matrix per layer, or a diagonal."""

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
    def steps(self, loop: Iterable[T]) -> Iterable[T]:
        """The steps to take of a loop over tiles."""
        return loop

    @abstractmethod
    def begin(self, overwritten: bool) -> None:
        """Set the result to zero, unless all of it is about to be `overwritten`."""

    def follows(self, first: ParameterSlice, second: ParameterSlice) -> bool:
        """Whether the second parameter comes right after the first, as rows and as columns."""
        return False

    def view(self, row: ParameterSlice, column: ParameterSlice) -> Tensor | None:
        """A wanted tile of the result itself, if the result has one."""
        return None

    @property
    @abstractmethod
    def parameters(self) -> set[int]: ...

    @abstractmethod
    def wants(self, row: int, column: int) -> bool:
        """Whether the result holds any of the block between two parameters."""

    def either(self, first: int, second: int) -> bool:
        return self.wants(first, second) or self.wants(second, first)

    @abstractmethod
    def add(
        self, row: ParameterSlice, column: ParameterSlice, values: Tensor, untouched: bool
    ) -> None:
        """Add a tile. If its entries are `untouched` they need not be read, which is faster."""


class Matrix(Sink):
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
    """The rows from `start` of a square result, into zeros. What lies outside them is dropped."""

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
        last = first + sum((n - 1) * step for n, step in zip(row.shape, row.strides, strict=True))
        if last < 0 or first >= len(self.matrix) or not len(self.matrix):
            return
        if first >= 0 and last < len(self.matrix):
            self._inside.add(row, column, values, untouched)
            return
        rows, columns = (indices(w, self._offsets, self.matrix.device) for w in (row, column))
        nearest = (rows - self._start).clamp_(0, len(self.matrix) - 1).unsqueeze(1)
        tile = values.reshape(len(rows), -1).to(self.matrix) * (
            nearest + self._start == rows[:, None]
        )
        self.matrix.index_put_((nearest, columns), tile, accumulate=True)


class Blocks(Sink):
    """Square matrices over disjoint sets of parameters."""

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
        rows, columns = (indices(w, self._offsets, self.vector.device) for w in (row, column))
        ordered, order = columns.sort()
        match = order[torch.searchsorted(ordered, rows).clamp_(max=len(order) - 1)]
        entries = values.reshape(len(rows), len(columns)).to(self.vector).gather(1, match[:, None])
        self.vector.index_add_(0, rows, entries[:, 0] * (columns[match] == rows))

    def add_entries(self, part: ParameterSlice, values: Tensor) -> None:
        """Add to the diagonal entries of the parameters in `part`."""
        offset = self._offsets[part.parameter] + part.offset
        box = self.vector.as_strided(part.shape, part.strides, offset)
        box.add_(values.reshape(part.shape).to(box.device))


class DryRunSink(Sink):
    """Wants what another sink wants, keeps nothing, and ends each loop once its memory is known."""

    def __init__(self, parameters: set[int], wants: Callable[[int, int], bool]) -> None:
        self._parameters, self._wants = parameters, wants

    def steps(self, loop: Iterable[T]) -> Iterable[T]:
        return first_steps(loop)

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
    def steps(self, loop: Iterable[T]) -> Iterable[T]:
        return first_steps(loop)


Rehearsal, DiagonalRehearsal = DryRunSink, DryRunDiagonal


def first_steps(loop: Iterable[T]) -> Iterable[T]:
    """Two, since the first one's results are still alive during the second."""
    return itertools.islice(loop, 2)


def indices(part: ParameterSlice, offsets: Offsets, device: torch.device) -> Tensor:
    """Where the window's entries lie in a flat result."""
    found = torch.tensor(offsets[part.parameter] + part.offset, device=device)
    for size, stride in zip(part.shape, part.strides, strict=True):
        found = found.unsqueeze(-1) + torch.arange(size, device=device) * stride
    return found.flatten()

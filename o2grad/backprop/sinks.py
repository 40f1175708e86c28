"""Where the tiles of a read go: a matrix, one matrix per layer, or a diagonal."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor

from o2grad.backprop.sites import Window

Offsets = Mapping[int, int]
"""For each parameter in a result, the index of its first entry."""


class Sink(ABC):
    """A result that starts at zero."""

    @property
    @abstractmethod
    def parameters(self) -> set[int]: ...

    @abstractmethod
    def wants(self, row: int, column: int) -> bool:
        """Whether the result holds any of the block between two parameters."""

    def either(self, first: int, second: int) -> bool:
        return self.wants(first, second) or self.wants(second, first)

    @abstractmethod
    def add(self, row: Window, column: Window, values: Tensor, untouched: bool) -> None:
        """Add a tile. If its entries are `untouched` they need not be read, which is faster."""


class Matrix(Sink):
    def __init__(self, matrix: Tensor, rows: Offsets, columns: Offsets) -> None:
        self.matrix, self._rows, self._columns = matrix, rows, columns

    @property
    def parameters(self) -> set[int]:
        return {*self._rows, *self._columns}

    def wants(self, row: int, column: int) -> bool:
        return row in self._rows and column in self._columns

    def add(self, row: Window, column: Window, values: Tensor, untouched: bool) -> None:
        down, across = self.matrix.stride()
        offset = (self._rows[row.parameter] + row.offset) * down
        offset += (self._columns[column.parameter] + column.offset) * across
        strides = [*(s * down for s in row.strides), *(s * across for s in column.strides)]
        tile = self.matrix.as_strided(values.shape, strides, self.matrix.storage_offset() + offset)
        if untouched:
            tile.copy_(values)
        else:
            tile.add_(values.to(tile.device))


class Blocks(Sink):
    """Square matrices over disjoint sets of parameters."""

    def __init__(self, blocks: list[Matrix]) -> None:
        self._homes = {parameter: block for block in blocks for parameter in block.parameters}

    @property
    def parameters(self) -> set[int]:
        return set(self._homes)

    def wants(self, row: int, column: int) -> bool:
        return row in self._homes and self._homes[row].wants(row, column)

    def add(self, row: Window, column: Window, values: Tensor, untouched: bool) -> None:
        self._homes[row.parameter].add(row, column, values, untouched)


class Diagonal(Sink):
    def __init__(self, vector: Tensor, offsets: Offsets) -> None:
        self.vector, self._offsets = vector, offsets

    @property
    def parameters(self) -> set[int]:
        return set(self._offsets)

    def wants(self, row: int, column: int) -> bool:
        return row == column and row in self._offsets

    def add(self, row: Window, column: Window, values: Tensor, untouched: bool) -> None:
        rows, columns = self._indices(row), self._indices(column)
        ordered, order = columns.sort()
        match = order[torch.searchsorted(ordered, rows).clamp_(max=len(order) - 1)]
        entries = values.reshape(len(rows), len(columns)).to(self.vector).gather(1, match[:, None])
        self.vector.index_add_(0, rows, entries[:, 0] * (columns[match] == rows))

    def add_entries(self, window: Window, values: Tensor) -> None:
        """Add to the diagonal entries of the parameters in `window`."""
        offset = self._offsets[window.parameter] + window.offset
        box = self.vector.as_strided(window.shape, window.strides, offset)
        box.add_(values.reshape(window.shape).to(box.device))

    def _indices(self, window: Window) -> Tensor:
        device = self.vector.device
        indices = torch.tensor(self._offsets[window.parameter] + window.offset, device=device)
        for size, stride in zip(window.shape, window.strides, strict=True):
            indices = indices.unsqueeze(-1) + torch.arange(size, device=device) * stride
        return indices.flatten()

"""Turning a sink's `H` into ``S H S + D``, for the diagonal matrices of a peeled tape.

`slopes` and `diagonals` hold those of `S` and `D` as flat vectors, by the parameter's number.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

import torch
from torch import Tensor

from o2grad.backprop.tape import ParameterSlice
from o2grad.blocks.sinks import Diagonal, Sink
from o2grad.errors import require_finite
from o2grad.linalg.tiles import length, spans
from o2grad.memory.limits import budgeted_limit
from o2grad.state import interrupts
from o2grad.tuning import tuning

T = TypeVar("T")
Vectors = Mapping[int, Tensor]

# Where a diagonal must be written as square tiles, they have this many rows.
_SQUARE = 128


class Scaled(Sink):
    """Scales each tile on its way to another sink."""

    def __init__(self, sink: Sink, slopes: Vectors) -> None:
        self._sink, self._slopes = sink, slopes

    def iterate(self, loop: Iterable[T]) -> Iterable[T]:
        return self._sink.iterate(loop)

    def begin(self, overwritten: bool) -> None:
        self._sink.begin(overwritten)

    @property
    def parameters(self) -> set[int]:
        return self._sink.parameters

    def wants(self, row: int, column: int) -> bool:
        return self._sink.wants(row, column)

    def add(
        self, row: ParameterSlice, column: ParameterSlice, values: Tensor, untouched: bool
    ) -> None:
        down, across = self._slope(row, values), self._slope(column, values)
        if down is not None:
            values = values * down[..., None, None, None, None]
        if across is not None:
            values = values * across if down is None else values.mul_(across)
        self._sink.add(row, column, values, untouched)

    def _slope(self, part: ParameterSlice, like: Tensor) -> Tensor | None:
        if (slope := self._slopes.get(part.parameter)) is None:
            return None
        return slope[part.offset :].as_strided(part.shape, part.strides).to(like.device)


def can_scale_in_place(sink: Sink) -> bool:
    """Whether the sink's result is in tensors that `scale_in_place` can reach."""
    pairs = ((a, b) for a in sink.parameters for b in sink.parameters if sink.wants(a, b))
    return any(sink.view(_run(a, 0), _run(b, 0)) is not None for a, b in islice(pairs, 1))


def scale_in_place(sink: Sink, slopes: Vectors, sizes: Mapping[int, int]) -> None:
    """Scale all that the sink holds. `sizes` has those of the parameters that were written."""
    runs = _runs(sink, slopes, sizes)
    for row, down in runs:
        for column, across in runs:
            if (down is None and across is None) or not sink.wants(row.parameter, column.parameter):
                continue
            block = _matrix(sink, row, column)
            assert block is not None
            # A band stays in the cache between its two products.
            height = tuning.tile_entries // 4 // column.size
            for span in spans(0, row.size, height):
                interrupts.deliver()
                band = block[span]
                if down is not None:
                    band.mul_(down[span, None].to(band))
                if across is not None:
                    band.mul_(across.to(band))


@contextmanager
def scaled_diagonal(sink: Diagonal, slopes: Vectors) -> Iterator[Diagonal]:
    """A sink for the diagonal of `H`. After the block, `sink` has gained that of ``S H S``."""
    if not slopes:
        yield sink
        return
    own = copy.copy(sink)
    own.vector = torch.zeros_like(sink.vector)
    yield own
    squares = copy.copy(sink)
    squares.vector = torch.ones_like(sink.vector)
    for number, slope in slopes.items():
        whole = _run(number, len(slope))
        # In two steps, since adding ``slope² - 1`` would round a small slope away.
        squares.add_entries(whole, slope.new_full(slope.shape, -1))
        squares.add_entries(whole, slope.square())
    sink.vector.addcmul_(own.vector, squares.vector)


def add_diagonals(sink: Sink, diagonals: Vectors, weight: float) -> None:
    """Add `weight` times the `diagonals` to the sink's diagonal."""
    for number, diagonal in diagonals.items():
        if not sink.wants(number, number):
            continue
        require_finite(diagonal.sum())
        whole, values = _run(number, len(diagonal)), diagonal * weight
        if isinstance(sink, Diagonal):
            sink.add_entries(whole, values)
        elif (block := _matrix(sink, whole, whole)) is not None:
            block.diagonal().add_(values.to(block))
        else:
            side = min(_SQUARE, int(budgeted_limit(tuning.tile_entries) ** 0.5))
            for span in sink.iterate(spans(0, len(values), side)):
                part, shape = whole.cut(2, span), (1, 1, length(span), 1)
                sink.add(part, part, values[span].diag().view(shape + shape), untouched=False)


def _runs(
    sink: Sink, slopes: Vectors, sizes: Mapping[int, int]
) -> list[tuple[ParameterSlice, Tensor | None]]:
    """The runs of parameters that lie side by side in the sink, each with its slopes, if any."""
    groups: list[list[int]] = []
    for number in sorted(n for n in sink.parameters if sizes.get(n)):
        last = groups[-1][-1] if groups else None
        if last is not None and sink.follows(_run(last, sizes[last]), _run(number, sizes[number])):
            groups[-1].append(number)
        else:
            groups.append([number])
    runs = []
    for group in groups:
        joined = None
        if known := [slopes[n] for n in group if n in slopes]:
            parts = [slopes[n] if n in slopes else known[0].new_ones(sizes[n]) for n in group]
            joined = torch.cat([part.to(known[0].device) for part in parts])
        runs.append((_run(group[0], sum(sizes[n] for n in group)), joined))
    return runs


def _run(parameter: int, size: int) -> ParameterSlice:
    return ParameterSlice.run(parameter, slice(0, size))


def _matrix(sink: Sink, row: ParameterSlice, column: ParameterSlice) -> Tensor | None:
    """The sink's view of the block between two runs, if it has views."""
    view = sink.view(row, column)
    return None if view is None else view[0, 0, :, 0, 0, 0, :, 0]

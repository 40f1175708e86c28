"""Cutting a batch into pieces along the first axis, and choosing their size for a budget."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from o2grad.curvature.batch import Batch
from o2grad.state.containers import find, replace

# The fewest samples in a piece. The test for interaction compares this many with their halves.
SMALLEST = 4
# The share of the budget that a piece may need with the smallest chunks. The rest lets them grow.
PIECE_SHARE = 0.3

_ARRAYS: tuple[type, ...] = (Tensor, np.ndarray)

Rows = slice | list[int]


def count_samples(batch: Batch) -> int:
    """The length of the target, or else of the first input."""
    tensors = find(Tensor, (batch.target, batch.args, batch.kwargs))
    return next((len(tensor) for tensor in tensors if tensor.ndim), 1)


def sample_bytes(batch: Batch) -> float:
    """The size of one sample's inputs."""
    tensors = find(Tensor, (batch.args, batch.kwargs))
    total = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    return max(total, 1) / max(count_samples(batch), 1)


def take(batch: Batch, samples: Rows) -> Batch:
    """Some of the samples. What has another length than the batch is shared, and stays whole."""
    return map_columns(batch, lambda column: rows_of(column, samples))


def map_columns(batch: Batch, function: Callable[[Any], Any]) -> Batch:
    """Apply `function` to each column: a tensor, array, list or tuple with a row for each sample.

    A column that occurs twice stays one.
    """
    count, results = count_samples(batch), dict[int, Any]()

    def is_column(value: Any) -> bool:
        if isinstance(value, Tensor | np.ndarray):
            return value.shape[:1] == (count,)
        if type(value) not in (list, tuple) or len(value) != count or value is batch.args:
            return False
        # A list of columns, such as several inputs, may have that length by chance.
        arrays: list[Any] = find(_ARRAYS, value)
        return not 0 < len(arrays) <= 2 * sum(map(is_column, arrays))

    def once(column: Any) -> Any:
        if id(column) not in results:
            results[id(column)] = function(column)
        return results[id(column)]

    mapped: Batch = replace((*_ARRAYS, list, tuple), once, batch, where=is_column)
    return mapped


def rows_of(column: Any, rows: Rows) -> Any:
    if isinstance(column, list | tuple) and isinstance(rows, list):
        return type(column)(column[row] for row in rows)
    return column[rows]


def pieces(batch: Batch, size: float) -> Iterator[Batch]:
    """The fewest pieces of at most `size` samples, as equal as can be."""
    if (count := count_samples(batch)) <= size:
        yield batch
        return
    for start, stop in itertools.pairwise(bounds(count, size)):
        yield take(batch, slice(start, stop))


def bounds(count: int, size: float) -> list[int]:
    """Where each of the `pieces` of `count` samples starts, and where the last one ends."""
    number = -(-count // int(size))
    return [count * index // number for index in range(number + 1)]


def some_of(batch: Batch, size: int) -> Batch:
    """`size` samples from all over the batch, which may be sorted."""
    return take(batch, spread(count_samples(batch), size))


def spread(count: int, size: int) -> slice:
    """Up to `size` of `count` rows, at even steps."""
    step = max(count // size, 1)
    return slice(0, size * step, step)


def largest_piece(need: Callable[[int], int], most: int, spare: float) -> tuple[int, int]:
    """The number of samples, up to `most`, that suits `spare` bytes, and the bytes that they need.

    `need` measures a piece by running it. So sizes grow by extrapolation, and none is tried that
    is expected not to fit.
    """
    size = min(SMALLEST, most)
    cost = need(size)
    slope = cost / size
    # Where most of a small piece's cost is fixed, larger ones take little more and are far faster.
    goal = max(PIECE_SHARE * spare, min(2 * cost, spare))
    while size < most:
        larger = min(most, 4 * size, size + int((goal - cost) / slope))
        if larger < min(most, 1.2 * size):
            break
        if (higher := need(larger)) > spare:
            break
        slope = max((higher - cost) / (larger - size), higher / larger / 16)
        size, cost = larger, higher
    return size, cost

"""Cutting a batch into pieces along the first axis, what to try them on, and their size."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from o2grad.curvature.batch import Batch
from o2grad.state.containers import find

# The fewest samples in a piece. The test for interaction compares this many with their halves.
SMALLEST = 4
# The share of the budget that a piece may need with the smallest chunks. The rest lets them grow.
PIECE_SHARE = 0.3


class Trial(NamedTuple):
    """Some samples, and the same in parts. Splitting is exact only if both have one Hessian."""

    whole: Batch
    parts: list[Batch]


def count_samples(batch: Batch) -> int:
    """The length of the target, or else of the first input."""
    tensors = find(Tensor, (batch.target, batch.args, batch.kwargs))
    return next((len(tensor) for tensor in tensors if tensor.ndim), 1)


def sample_bytes(batch: Batch) -> float:
    """The size of one sample's inputs."""
    tensors = find(Tensor, (batch.args, batch.kwargs))
    total = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    return max(total, 1) / max(count_samples(batch), 1)


def take(batch: Batch, samples: slice | list[int]) -> Batch:
    """Some of the samples. A tensor of another length than the batch is shared, and stays whole."""
    count = count_samples(batch)
    return batch.map(lambda tensor: tensor[samples] if tensor.shape[:1] == (count,) else tensor)


def pieces(batch: Batch, size: float) -> Iterator[Batch]:
    """The fewest pieces of at most `size` samples, as equal as can be."""
    if (count := count_samples(batch)) <= size:
        yield batch
        return
    for start, stop in itertools.pairwise(_bounds(count, size)):
        yield take(batch, slice(start, stop))


def _bounds(count: int, size: float) -> list[int]:
    number = -(-count // int(size))
    return [count * index // number for index in range(number + 1)]


def halved(batch: Batch) -> Trial:
    return Trial(batch, list(pieces(batch, -(-count_samples(batch) // 2))))


def with_equal_rows(few: Batch) -> Iterator[Trial]:
    """For each tensor of the samples, a trial in which they all agree in it.

    Samples may interact only if they have the same graph, document or class, or lie close together.
    These trials find such a net even if those samples are far apart in the batch.
    """
    rows = (count_samples(few),)
    for chosen in {id(t): t for t in find(Tensor, few) if t.shape[:1] == rows}.values():
        yield halved(few.map(lambda t: t[[0] * len(t)] if t is chosen else t))  # noqa: B023


def in_thirds(batch: Batch, size: int) -> Trial:
    """A trial as large as a piece: samples may interact only in numbers, as at a full expert."""
    whole = some_of(batch, size)
    return Trial(whole, list(pieces(whole, max(size // 3, SMALLEST))))


def across_cuts(batch: Batch, size: int) -> Iterator[Trial]:
    """The samples on both sides of each cut that `pieces` makes, at most `size` in a trial."""
    bounds, reach = _bounds(count_samples(batch), size), min(size, SMALLEST) // 2
    cuts, at_once = bounds[1:-1], size // max(2 * reach, 1)
    for first in range(0, len(cuts) if reach else 0, at_once):
        some = cuts[first : first + at_once]
        before = {n for cut in some for n in range(max(cut - reach, 0), cut)}
        after = {n for cut in some for n in range(cut, min(cut + reach, bounds[-1]))} - before
        whole, *parts = (take(batch, sorted(rows)) for rows in (before | after, before, after))
        yield Trial(whole, parts)


def some_of(batch: Batch, size: int) -> Batch:
    """`size` samples from all over the batch, which may be sorted."""
    step = max(count_samples(batch) // size, 1)
    return take(batch, slice(0, size * step, step))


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

"""Cutting a batch into pieces along the first axis, and choosing their size for a budget."""

import itertools
from collections.abc import Callable, Iterator

from torch import Tensor

from o2grad.curvature.batch import Batch
from o2grad.state.containers import find

# The fewest samples in a piece. The test for interaction compares this many with their halves.
SMALLEST = 4
# The share of the budget that a piece may need with the smallest chunks. The rest lets them grow.
PIECE_SHARE = 0.3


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
    for start, stop in itertools.pairwise(bounds(count, size)):
        yield take(batch, slice(start, stop))


def bounds(count: int, size: float) -> list[int]:
    """Where each of the `pieces` of `count` samples starts, and where the last one ends."""
    number = -(-count // int(size))
    return [count * index // number for index in range(number + 1)]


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

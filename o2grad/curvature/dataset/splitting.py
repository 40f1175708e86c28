"""Cutting a batch into pieces, where that changes nothing."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from o2grad import internals

# The fewest samples that a piece is cut down to. Half as many show whether they interact.
SMALLEST = 4
# A piece's least may take this much of the budget, which leaves room for chunks of a useful size.
PIECE_SHARE = 0.3


def count_samples(batch: Any) -> int:
    """The length of the target, or else of the first input."""
    leaves = internals.tree_flatten((batch[1], batch[0]))[0]
    return next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), 1)


def sample_bytes(batch: Any) -> float:
    leaves = internals.tree_flatten(batch[0])[0]
    total = sum(leaf.numel() * leaf.element_size() for leaf in leaves if isinstance(leaf, Tensor))
    return max(total, 1) / max(count_samples(batch), 1)


def take(batch: Any, samples: slice) -> Any:
    count = count_samples(batch)

    def cut(leaf: Any) -> Any:
        return leaf[samples] if isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) else leaf

    return internals.tree_map(cut, batch)


def pieces(batch: Any, size: float) -> Iterator[Any]:
    """The fewest pieces of at most `size` samples, as equal as can be."""
    if (count := count_samples(batch)) <= size:
        yield batch
        return
    number = -(-count // int(size))
    for index in range(number):
        yield take(batch, slice(count * index // number, count * (index + 1) // number))


def some_of(batch: Any, size: int) -> Any:
    """That many samples from all over the batch, which may be sorted."""
    step = max(count_samples(batch) // size, 1)
    return take(batch, slice(0, size * step, step))


def largest_piece(need: Callable[[int], int], most: int, spare: float) -> tuple[int, int]:
    """How many samples fit and what they need, without trying more than are expected to."""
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

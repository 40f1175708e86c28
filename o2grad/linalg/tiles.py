"""Cutting ranges and shapes into parts of bounded size."""

import itertools
from collections.abc import Iterator, Sequence


def spans(start: int, stop: int, limit: int) -> list[slice]:
    """Cut a range into the fewest near-equal slices of at most ``max(limit, 1)`` entries."""
    if stop <= start:
        return []
    count = -((start - stop) // max(limit, 1))
    step = -((start - stop) // count)
    return [slice(low, min(low + step, stop)) for low in range(start, stop, step)]


def consecutive(sizes: Sequence[int]) -> list[slice]:
    """Slices of these sizes, one after another from zero."""
    return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def regions(shape: Sequence[int], limit: int) -> Iterator[tuple[slice, ...]]:
    """Cover `shape` with regions of at most `limit` entries, cutting the last axes last."""
    cuts = []
    for size in reversed(shape):
        cuts.append(spans(0, size, limit))
        limit //= max(size, 1)
    return itertools.product(*reversed(cuts))


def length(span: slice) -> int:
    return int(span.stop - span.start)

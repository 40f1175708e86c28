"""Choosing the segments of a forward pass, and which of them to recompute.

While a segment's backward runs, memory holds what the earlier segments kept, the segment's own
saved tensors, and the gradients in flight. A recomputed segment keeps only what later ones read.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.int64]

# The search is exact up to these sizes, and the least peak is exact for the cuts considered.
CUTS = 384
STATES = 48


class Activation(NamedTuple):
    """Memory that call `birth` allocates and that the backward needs, last for call `last`."""

    size: int
    birth: int
    last: int
    saved: bool


class Trace(NamedTuple):
    """For each call, its `costs`, and the bytes `working` beside the saved ones in its backward."""

    activations: Sequence[Activation]
    costs: Sequence[int]
    working: Sequence[int]


class Segment(NamedTuple):
    """The calls from `start` up to `stop`. `kept` is what it holds until its backward."""

    start: int
    stop: int
    recomputed: bool
    kept: int
    peak: int


class Planner:
    """Its tables are indexed by the numbers of the cuts at which a segment starts and stops."""

    def __init__(self, trace: Trace) -> None:
        count = len(trace.costs)
        size, birth, last, saved = np.array(trace.activations, np.int64).reshape(-1, 4).T
        stored = _running_sum(birth + 1, size * saved, count)
        crossing = _running_sum(birth + 1, size, count) - _running_sum(last + 1, size, count)
        self._cuts = cuts = _candidates(stored, crossing)
        self._costs = np.cumsum([0, *trace.costs], dtype=np.int64)[cuts]
        first, final = (np.searchsorted(cuts, calls, side="right") - 1 for calls in (birth, last))
        self._kept_if_recomputed = _outliving(first, final, size, len(cuts))
        self._kept_if_stored = _outliving(first, final, size * (1 - saved), len(cuts))
        self._kept_if_stored += stored[cuts] - stored[cuts, None]
        tops = np.maximum.reduceat(stored[1:] + np.array(trace.working, np.int64), cuts[:-1])
        self._peaks = np.zeros_like(self._kept_if_stored)
        for start in range(len(tops)):
            self._peaks[start, start + 1 :] = np.maximum.accumulate(tops[start:])
        self._peaks -= stored[cuts, None]
        self.plain_peak = int(self._peaks[0, -1])

        self._rest = np.zeros(len(cuts), np.int64)
        """The least peak of all that follows each cut."""
        for start in reversed(range(len(tops))):
            later = slice(start + 1, None)
            after = self._kept_if_recomputed[start, later] + self._rest[later]
            after[-1] = 0
            self._rest[start] = np.maximum(self._peaks[start, later], after).min()
        self.least_peak = int(self._rest[0])

    def segments(self, budget: int) -> list[Segment]:
        """The cheapest plan within `budget`, which is at least `least_peak`."""
        # A row for each way to reach a cut: cut, bytes kept, cost, the row before, recomputed.
        rows = np.array([[0, 0, 0, -1, 0]], np.int64)
        end = len(self._cuts) - 1
        for stop in range(1, end + 1):
            before = np.flatnonzero(rows[:, 1] + self._peaks[rows[:, 0], stop] <= budget)
            start, held, cost = rows[before, :3].T
            held = np.concatenate([held + kept[start, stop] for kept in self._kept_tables()])
            cost = np.concatenate([cost, cost + self._costs[stop] - self._costs[start]])
            viable = np.flatnonzero((held + self._rest[stop] <= budget) | (stop == end))
            best = viable[_front(held[viable], cost[viable])]
            recomputed, origin = np.divmod(best, max(len(before), 1))
            reached = [np.full(len(best), stop), held[best], cost[best], before[origin], recomputed]
            rows = np.concatenate([rows, np.stack(reached, 1)])
        segments: list[Segment] = []
        stop, held, _, row, recomputed = rows[-1].tolist()
        while row >= 0:
            start, earlier = rows[row, :2].tolist()
            peak = earlier + int(self._peaks[start, stop])
            calls = self._cuts[[start, stop]].tolist()
            segments.append(Segment(calls[0], calls[1], bool(recomputed), held - earlier, peak))
            stop, held, _, row, recomputed = rows[row].tolist()
        return segments[::-1]

    def _kept_tables(self) -> tuple[Array, Array]:
        return self._kept_if_stored, self._kept_if_recomputed


def _running_sum(positions: Array, sizes: Array, count: int) -> Array:
    """For each position up to `count`, the sum of the sizes at or before it."""
    sums = np.zeros(count + 2, np.int64)
    np.add.at(sums, positions, sizes)
    return sums.cumsum()[:-1]


def _candidates(stored: Array, crossing: Array) -> Array:
    """Every position, or else the narrowest in each of `CUTS` stretches of equal memory."""
    count = len(stored) - 1
    if count <= CUTS:
        return np.arange(count + 1)
    stretch = (stored * (CUTS / max(stored[-1], 1))).astype(np.int64)
    order = np.lexsort((crossing, stretch))
    narrowest = order[np.unique(stretch[order], return_index=True)[1]]
    return np.union1d(narrowest, [0, count])


def _outliving(first: Array, final: Array, sizes: Array, cuts: int) -> Array:
    """For each segment, the bytes that are born in it and needed after it."""
    table = np.zeros((cuts, cuts), np.int64)
    np.add.at(table, (first, final), sizes)
    needed_after = np.triu(table[:, ::-1].cumsum(1)[:, ::-1], 1)
    return needed_after[::-1].cumsum(0)[::-1]


def _front(held: Array, cost: Array) -> NDArray[np.intp]:
    """The options that no other beats on both counts, from the smallest to the cheapest."""
    order = np.lexsort((cost, held))
    better = np.ones(len(order), bool)
    better[1:] = cost[order[1:]] < np.minimum.accumulate(cost[order])[:-1]
    front = order[better]
    if len(front) > STATES:
        return front[np.linspace(0, len(front) - 1, STATES).round().astype(int)]
    return front

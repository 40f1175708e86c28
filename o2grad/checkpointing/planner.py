"""Choosing the segments of a forward pass, and which of them to recompute.

While a segment's backward runs, memory holds what the earlier segments kept, the segment's own
saved tensors, and the gradients in flight. A recomputed segment keeps only what later ones read.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from o2grad.tuning import tuning

Array = NDArray[np.int64]


class Activation(NamedTuple):
    """`size` bytes that call `birth` allocates, and that calls up to `last` need."""

    size: int
    birth: int
    last: int
    saved: bool
    """Whether autograd saves it. If not, only a recomputation needs it."""


class Profile(NamedTuple):
    """What the planner knows of a forward pass."""

    activations: Sequence[Activation]
    costs: Sequence[int]
    """For each call, the work of recomputing it."""
    working: Sequence[int]
    """For each call, the bytes that its backward needs beside the saved ones."""


class Segment(NamedTuple):
    """The operator calls from `start` up to `stop`, which are `recomputed` at once, or else stored.

    It holds `kept` bytes until its backward, during which the pass's activations reach `peak`.
    """

    start: int
    stop: int
    recomputed: bool
    kept: int
    peak: int


class Planner:
    """A dynamic programme over the cuts of a profiled forward pass.

    Its tables are cuts × cuts, by the numbers of the cuts at which a segment starts and stops. A
    table of `room` has, for each segment, the most bytes that the earlier ones may be holding.
    """

    def __init__(self, profile: Profile) -> None:
        count = len(profile.costs)
        size, birth, last, saved = np.array(profile.activations, np.int64).reshape(-1, 4).T
        # At each position: the bytes saved before it, and those made before it and needed after.
        stored = _running_sum(birth + 1, size * saved, count)
        crossing = _running_sum(birth + 1, size, count) - _running_sum(last + 1, size, count)
        self._cuts = cuts = _candidates(stored, crossing)
        self._stored, self._crossing = stored, crossing
        self._costs = np.cumsum([0, *profile.costs], dtype=np.int64)[cuts]
        first, final = (np.searchsorted(cuts, calls, side="right") - 1 for calls in (birth, last))
        self._kept_if_recomputed = _outliving(first, final, size, len(cuts))
        self._kept_if_stored = _outliving(first, final, size * (1 - saved), len(cuts))
        self._kept_if_stored += stored[cuts] - stored[cuts, None]
        self._peaks = _maxima(stored[1:] + np.array(profile.working, np.int64), cuts)
        self._peaks -= stored[cuts, None]
        self.plain_peak = int(self._peaks[0, -1])
        self.least_peak = -int(self._spare(-self._peaks)[0])

    def cheapest(self, budget: int) -> list[Segment]:
        """The plan with the least recomputation within `budget`, which is at least `least_peak`."""
        return self._search(budget - self._peaks)

    def smallest(self) -> list[Segment]:
        """A plan with the least peak, and then the fewest saved bytes at a time, within 2%.

        The second aim counts where one call sets the peak, whose estimate may be too high. So it
        leaves out each segment's largest call.
        """
        sizes = self._stored[self._cuts] - self._stored[self._cuts, None]
        sizes -= _maxima(np.diff(self._stored), self._cuts)
        room = self.least_peak - self._peaks
        too_low, enough = -1, self.least_peak
        while enough - too_low > max(enough // 50, 1):
            middle = (too_low + enough) // 2
            if self._spare(np.minimum(room, middle - sizes))[0] >= 0:
                enough = middle
            else:
                too_low = middle
        return self._search(np.minimum(room, enough - sizes))

    def _spare(self, room: Array) -> Array:
        """For each cut, the most bytes that may be held there if the rest is to fit its `room`."""
        spare = np.full(len(room), 2**62)
        for start in reversed(range(len(room) - 1)):
            after = spare - self._kept_if_recomputed[start]
            spare[start] = np.minimum(room[start], after)[start + 1 :].max()
        return spare

    def _search(self, room: Array) -> list[Segment]:
        """The cheapest plan in which each segment fits its `room`."""
        spare, tables = self._spare(room), (self._kept_if_stored, self._kept_if_recomputed)
        # Each state is a way to reach a cut: (cut, bytes held, cost, previous state, recomputed).
        states = np.array([[0, 0, 0, -1, 0]], np.int64)
        for stop in range(1, len(room)):
            before = np.flatnonzero(states[:, 1] <= room[states[:, 0], stop])
            start, held, cost = states[before, :3].T
            held = np.concatenate([held + kept[start, stop] for kept in tables])
            cost = np.concatenate([cost, cost + self._costs[stop] - self._costs[start]])
            viable = np.flatnonzero(held <= spare[stop])
            best = viable[_front(held[viable], cost[viable])]
            recomputed, origin = np.divmod(best, max(len(before), 1))
            reached = [np.full(len(best), stop), held[best], cost[best], before[origin], recomputed]
            states = np.concatenate([states, np.stack(reached, 1)])
        return self._segments_to_last(states)

    def _segments_to_last(self, states: Array) -> list[Segment]:
        """The segments on the way to the last of the search's states."""
        segments: list[Segment] = []
        stop, held, _, state, recomputed = states[-1].tolist()
        while state >= 0:
            start, earlier = states[state, :2].tolist()
            peak = earlier + int(self._peaks[start, stop])
            calls = self._cuts[[start, stop]].tolist()
            segments.append(Segment(calls[0], calls[1], bool(recomputed), held - earlier, peak))
            stop, held, _, state, recomputed = states[state].tolist()
        return segments[::-1]

    def splits(self, segments: Sequence[Segment]) -> frozenset[int]:
        """Where to halve the largest segments, whose memory triples at second order."""
        sizes = [self._stored[s.stop] - self._stored[s.start] for s in segments]
        splits = set()
        for (start, stop, *_), size in zip(segments, sizes, strict=True):
            if 3 * size > 2 * max(sizes):
                before = self._stored[start:stop] - self._stored[start]
                needs = 2 * np.maximum(before, size - before) + self._crossing[start:stop]
                splits.add(start + int(needs.argmin()))
        return frozenset(splits)


def _running_sum(positions: Array, sizes: Array, count: int) -> Array:
    """For each position up to `count`, the sum of the sizes at or before it."""
    sums = np.zeros(count + 2, np.int64)
    np.add.at(sums, positions, sizes)
    return sums.cumsum()[:-1]


def _candidates(stored: Array, crossing: Array) -> Array:
    """The positions at which a cut is considered.

    In a long pass, only the one that the fewest bytes cross in each stretch of equal memory.
    """
    count = len(stored) - 1
    if count <= tuning.planner_cuts:
        return np.arange(count + 1)
    stretch = (stored * (tuning.planner_cuts / max(stored[-1], 1))).astype(np.int64)
    order = np.lexsort((crossing, stretch))
    narrowest = order[np.unique(stretch[order], return_index=True)[1]]
    return np.union1d(narrowest, [0, count])


def _outliving(first: Array, final: Array, sizes: Array, cuts: int) -> Array:
    """For each segment, the bytes that are born in it and needed after it."""
    table = np.zeros((cuts, cuts), np.int64)
    np.add.at(table, (first, final), sizes)
    needed_after = np.triu(table[:, ::-1].cumsum(1)[:, ::-1], 1)
    return needed_after[::-1].cumsum(0)[::-1]


def _maxima(values: Array, cuts: Array) -> Array:
    """For each segment, the largest value of its calls."""
    tops = np.maximum.reduceat(values, cuts[:-1])
    table = np.zeros((len(cuts), len(cuts)), np.int64)
    for start in range(len(tops)):
        table[start, start + 1 :] = np.maximum.accumulate(tops[start:])
    return table


def _front(held: Array, cost: Array) -> NDArray[np.intp]:
    """The indices of the Pareto-optimal options, from the least held to the cheapest."""
    order = np.lexsort((cost, held))
    better = np.ones(len(order), bool)
    better[1:] = cost[order[1:]] < np.minimum.accumulate(cost[order])[:-1]
    front = order[better]
    if len(front) > tuning.planner_states:
        return front[np.linspace(0, len(front) - 1, tuning.planner_states).round().astype(int)]
    return front

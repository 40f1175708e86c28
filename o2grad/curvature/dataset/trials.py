"""Finding out whether a batch may be split, without running more of it at once than a piece."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.products import Products
from o2grad.backprop.tape import Tape
from o2grad.curvature.batch import Batch
from o2grad.curvature.dataset.probes import FAILURES, Unsplittable
from o2grad.curvature.dataset.splitting import (
    SMALLEST,
    bounds,
    count_samples,
    map_columns,
    rows_of,
    spread,
    take,
)
from o2grad.memory.budget import Budget
from o2grad.memory.limits import applying
from o2grad.timing import progress

# How many sets of a few samples to try in search of some that count in the loss.
_CANDIDATES = 64
_NOT_THE_SUM = "the Hessian of some samples is not the weighted sum over their parts"


class Trial(NamedTuple):
    """Some samples, and the same in parts. Splitting is exact only if both have one Hessian."""

    whole: Batch
    parts: list[Batch]


class SplitTester:
    """Tries ways to split a batch. Its methods return the obstacle, as a clause, or `None`.

    `tape_of` gives a piece's tape by the `parameters`, unless its weight is zero, and that weight.
    """

    def __init__(
        self, tape_of: Callable[[Batch], tuple[Tape | None, float]], parameters: list[Tensor]
    ) -> None:
        self._tape_of, self._parameters = tape_of, parameters

    def in_the_net(self, batch: Batch) -> str | None:
        """Whether a few samples interact as they are, or if they agree in one of their columns.

        The latter finds the nets in which a graph, a document or a class ties samples together,
        however far apart in the batch.
        """
        rows = list(range(count := count_samples(batch)))
        candidates = [rows[spread(count, SMALLEST)], *_parts(rows, SMALLEST)]
        try:
            for few in candidates[:_CANDIDATES]:
                if (adds_up := self._adds_up(_trial(batch, few, _half(few)))) is not None:
                    break
        except FAILURES as error:
            return failure(error)
        if adds_up is False:
            return _NOT_THE_SUM
        for alike in _with_equal_rows(batch, few):
            try:
                if self._adds_up(alike) is False:
                    return "samples interact if they agree in an input or a target"
            except (Unsplittable, torch.cuda.OutOfMemoryError) as error:
                return failure(error)
            except FAILURES:
                continue  # The net need not take such a batch.
        return None

    def at_the_cuts(self, batch: Batch, size: int, *, whole_piece: bool) -> str | None:
        """Whether the samples interact on both sides of a cut into pieces of `size`.

        It may also try a `whole_piece`, since some interact only in numbers, as at a full expert.
        """
        trials: Iterable[Trial] = _across_cuts(batch, size)
        if whole_piece:
            count = count_samples(batch)
            rows = list(range(count)[spread(count, size)])
            trials = itertools.chain([_trial(batch, rows, max(size // 3, SMALLEST))], trials)
        try:
            return _NOT_THE_SUM if any(self._adds_up(t) is False for t in trials) else None
        except FAILURES as error:
            return failure(error)

    def _adds_up(self, trial: Trial) -> bool | None:
        """Compare the whole with its parts by a Hessian product; `None` if both are zero.

        The losses would not do: a layer of zeros hides an interaction from those.
        """
        sizes = [parameter.numel() for parameter in self._parameters]
        offsets = dict(enumerate(itertools.accumulate(sizes[:-1], initial=0)))
        like = max(self._parameters, key=Tensor.element_size)
        vector = like.new_empty(sum(sizes), 1)
        vector.normal_(generator=torch.Generator(like.device).manual_seed(0))
        gap = torch.zeros_like(vector)

        def add(piece: Batch, sign: int) -> None:
            tape, weight = self._tape_of(piece)
            if tape is not None:
                with torch.no_grad(), applying(Budget(frugal=True).latest), progress.aside():
                    Products(tape, offsets).add_product(gap, vector, sign * weight)

        add(trial.whole, 1)
        size = float(gap.norm())
        for part in trial.parts:
            add(part, -1)
        if not (size or gap.any()):
            return None
        # The floor lets a mean's denominator have an epsilon added.
        eps = max(1e-14, *(torch.finfo(parameter.dtype).eps for parameter in self._parameters))
        return float(gap.norm()) <= eps**0.5 * size


def failure(error: Exception) -> str:
    """The obstacle, where part of a batch has raised `error`."""
    if isinstance(error, Unsplittable):
        return error.reason
    return f"part of it fails with: {str(error).rstrip('.')}"


def _half(rows: list[int]) -> int:
    return -(-len(rows) // 2)


def _parts(rows: list[int], size: int) -> list[list[int]]:
    return [rows[start:stop] for start, stop in itertools.pairwise(bounds(len(rows), size))]


def _trial(batch: Batch, rows: list[int], size: int, equal: Any = None) -> Trial:
    """These `rows`, and their parts of `size`. In the column `equal`, they all have the first row.

    Each part is cut from the `batch`, since something shared may be as long as the `rows`.
    """

    def cut(some: list[int]) -> Batch:
        first = rows[:1] * len(some)
        return map_columns(
            batch, lambda column: rows_of(column, first if column is equal else some)
        )

    return Trial(cut(rows), list(map(cut, _parts(rows, size))))


def _with_equal_rows(batch: Batch, rows: list[int]) -> Iterator[Trial]:
    """For each column, the trial of these `rows` in which they agree in it."""
    columns: dict[int, Any] = {}
    map_columns(batch, lambda column: columns.setdefault(id(column), column))
    return (_trial(batch, rows, _half(rows), equal=column) for column in columns.values())


def _across_cuts(batch: Batch, size: int) -> Iterator[Trial]:
    """The samples on both sides of each cut, for as many cuts at once as make `size` samples."""
    (_, *cuts, count), reach = bounds(count_samples(batch), size), min(size, SMALLEST) // 2
    at_once = size // max(2 * reach, 1)
    for first in range(0, len(cuts) if reach else 0, at_once):
        some = cuts[first : first + at_once]
        before = {n for cut in some for n in range(max(cut - reach, 0), cut)}
        after = {n for cut in some for n in range(cut, min(cut + reach, count))} - before
        whole, *parts = (take(batch, sorted(rows)) for rows in (before | after, before, after))
        yield Trial(whole, parts)

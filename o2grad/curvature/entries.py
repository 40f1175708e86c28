"""Adding one tape after another to the entries of a result: a matrix, or its diagonal."""

import torch
from torch import Tensor

from o2grad.backprop.entrywise import peel
from o2grad.backprop.tape import Tape
from o2grad.blocks import scaling, sinks
from o2grad.blocks.deferred import DeferredBlocks
from o2grad.blocks.entry_plan import EntryPlan
from o2grad.blocks.independence import guessing
from o2grad.blocks.plan import Wants
from o2grad.curvature.dataset.ranks import AllReduce
from o2grad.curvature.layout import Layout
from o2grad.memory.budget import Budget, DryRun
from o2grad.memory.limits import applying
from o2grad.timing import progress
from o2grad.tuning import tuning


class DenseSum:
    """The sum of some tapes' Hessians in a sink, which is complete after `flush`.

    The first tape overwrites the sink. Later ones may defer part of their work, to share it.
    Computed weights are peeled. As long as all tapes have the same slopes, the sink is scaled just
    once, at the end. Otherwise each tile is.
    """

    def __init__(self, sink: sinks.Sink, budget: Budget) -> None:
        self._sink, self._budget = sink, budget
        self._target = sink
        """Where the tiles go: the sink, or one that scales them."""
        self._deferred: DeferredBlocks | None = None
        """`None` until the first tape has been written to the sink."""
        self._slopes: scaling.Vectors = {}
        self._diagonals: dict[int, Tensor] = {}
        """`_slopes` and `_diagonals` are those of the tapes since the last `flush`."""
        self._sizes: dict[int, int] = {}

    def add(self, tape: Tape, weight: float) -> None:
        sink = self._sink
        tape, slopes, diagonals = peel(tape, sink.parameters)
        if not _are_equal(slopes, self._slopes):
            self._switch_to(slopes)
        self._sizes |= {number: tape.sizes[slot] for number, slot in tape.parameter_slots}
        for number, diagonal in diagonals.items():
            self._diagonals[number] = diagonal * weight + self._diagonals.get(number, 0)
        _add_entries(tape, self._target, weight, self._deferred)
        self._deferred = self._deferred or DeferredBlocks(self._target)
        self._deferred.room = min(tuning.deferred_bytes, self._budget.latest_slack / 16)

    def flush(self) -> None:
        sink = self._sink
        if self._deferred is None:  # A rank may have no batch.
            sink.begin(overwritten=False)
            self._deferred = DeferredBlocks(sink)
        with applying(self._budget.latest):
            self._deferred.flush()
            if self._slopes and self._target is sink:
                scaling.scale_in_place(sink, self._slopes, self._sizes)
            scaling.add_diagonals(sink, self._diagonals, 1)
        self._target, self._deferred = sink, DeferredBlocks(sink)
        self._slopes, self._diagonals = {}, {}

    def _switch_to(self, slopes: scaling.Vectors) -> None:
        if self._deferred is not None:
            self.flush()
        in_place = self._deferred is None and scaling.can_scale_in_place(self._sink)
        if slopes and not in_place:
            self._target = scaling.Scaled(self._sink, slopes)
            self._deferred = self._deferred and DeferredBlocks(self._target)
        self._slopes = slopes

    def all_reduce(self, *others: Tensor) -> AllReduce:
        """How to sum the sink's matrix, and the `others`, over the ranks."""
        sink = self._sink
        assert isinstance(sink, sinks.Matrix | sinks.Band)
        first = min(sink.parameters)
        wanted = hash(tuple((n, sink.wants(first, n)) for n in sorted(sink.parameters)))
        return AllReduce([sink.matrix, *others], wanted, flush=self.flush)


def dense_dry_run(parameters: set[int], wants: Wants) -> DryRun:
    """The first tiles of a read of the blocks that `wants` selects among `parameters`."""
    sink = sinks.DryRunSink(parameters, wants)

    def first_tiles(tape: Tape) -> None:
        tape, slopes, _ = peel(tape, parameters)
        _add_entries(tape, scaling.Scaled(sink, slopes) if slopes else sink, 1, None)

    # A key of its own, since a budget keeps its keys and `wants` may refer to the result.
    return DryRun(object(), first_tiles, parameters=parameters)


def diagonal_dry_run(layout: Layout) -> DryRun:
    """The first tiles of a read of the diagonal."""

    def first_tiles(tape: Tape) -> None:
        vector = torch.zeros(layout.size, dtype=layout.dtype, device=layout.device)
        add_diagonal(tape, sinks.DryRunDiagonal(vector, layout.offsets), 1)

    return DryRun("diagonal", first_tiles)


def add_diagonal(tape: Tape, sink: sinks.Diagonal, weight: float) -> None:
    """Add `weight` times the diagonal of a tape's Hessian to `sink`."""
    tape, slopes, diagonals = peel(tape, sink.parameters)
    with scaling.scaled_diagonal(sink, slopes) as target:
        _add_entries(tape, target, weight, None)
    scaling.add_diagonals(sink, diagonals, weight)


def _add_entries(
    tape: Tape, sink: sinks.Sink, weight: float, deferred: DeferredBlocks | None
) -> None:
    # The probes for a large tape take seconds, so the bar gets its forecast before they run.
    with guessing() as guesses:
        plan = EntryPlan(tape, sink)
    progress.expect(plan.cost, *tape.types[0][1:])
    if guesses:
        plan = EntryPlan(tape, sink)
    plan.add(weight, deferred)


def _are_equal(first: scaling.Vectors, second: scaling.Vectors) -> bool:
    return first.keys() == second.keys() and all(first[n].equal(second[n]) for n in first)

"""Adding one tape after another to the entries of a result: a matrix, or its diagonal."""

from torch import Tensor

from o2grad.backprop.tape import Tape
from o2grad.blocks import sinks
from o2grad.blocks.assemble import assemble
from o2grad.blocks.deferred import DeferredBlocks
from o2grad.blocks.flat import add_flat_layers
from o2grad.blocks.plan import SeedPlan, Wants
from o2grad.curvature.dataset.ranks import AllReduce
from o2grad.curvature.progress import Progress
from o2grad.memory.budget import Budget, DryRun
from o2grad.memory.limits import applying
from o2grad.tuning import tuning


class DenseSum:
    """The sum of some tapes' Hessians in a sink, which is complete after `flush`.

    The first tape overwrites the sink. Later ones may defer part of their work, to share it.
    """

    def __init__(self, sink: sinks.Sink, budget: Budget) -> None:
        self._sink, self._budget = sink, budget
        self._deferred: DeferredBlocks | None = None
        """`None` until the first tape has been written to the sink."""

    def add(self, tape: Tape, weight: float, bar: Progress) -> None:
        sink = self._sink
        _assemble(SeedPlan(tape, sink.parameters, sink.either), sink, weight, self._deferred, bar)
        self._deferred = self._deferred or DeferredBlocks(sink)
        self._deferred.room = min(tuning.deferred_bytes, self._budget.latest_slack / 16)

    def flush(self) -> None:
        if self._deferred is None:  # A rank may have no batch.
            self._sink.begin(overwritten=False)
            self._deferred = DeferredBlocks(self._sink)
        with applying(self._budget.latest):
            self._deferred.flush()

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
        _assemble(SeedPlan(tape, parameters, sink.either), sink, 1, None, Progress())

    # A key of its own, since a budget keeps its keys and `wants` may refer to the result.
    return DryRun(object(), first_tiles)


def add_diagonal(tape: Tape, sink: sinks.Diagonal, weight: float, bar: Progress) -> None:
    if rest := sink.parameters - add_flat_layers(tape, sink, weight):
        _assemble(SeedPlan(tape, rest, sink.either), sink, weight, None, bar)


def _assemble(
    plan: SeedPlan, sink: sinks.Sink, weight: float, deferred: DeferredBlocks | None, bar: Progress
) -> None:
    bar.extend(sum(block_row.seeds for block_row in plan.block_rows))
    assemble(plan, sink, weight, deferred, bar.advance, is_first_tape=deferred is None)

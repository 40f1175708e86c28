"""Counting a loader's samples during a read, which spares a pass over the data."""

from collections.abc import Collection, Hashable
from contextlib import closing

from o2grad.backprop.tape import Tape
from o2grad.blocks.shares import Shares
from o2grad.curvature.operator import Tapes, TapeSource, WrappedSource
from o2grad.curvature.sample_gradients import Census
from o2grad.memory.budget import Budget, DryRun
from o2grad.memory.limits import applying
from o2grad.timing import progress


class CountedSource(WrappedSource):
    """The tapes of another source. Its first whole pass raises an `O2Error` if samples interact."""

    def __init__(self, source: TapeSource, parameters: Collection[int]) -> None:
        super().__init__(source)
        self._parameters = parameters
        self._by_form: dict[Hashable, Census] = {}
        self.census: Census | None = None
        """What that pass has found."""

    def tapes(self, budget: Budget, dry_run: DryRun) -> Tapes:
        census = Census()
        with closing(self.source.tapes(budget, dry_run)) as tapes:
            for tape, weight in tapes:
                if self.census is None:
                    census = census.joined(self._count(tape, budget, dry_run))
                yield tape, weight
                del tape
        self.census = self.census or census

    def _count(self, tape: Tape, budget: Budget, dry_run: DryRun) -> Census:
        """One tape's census. Batches with the same operations and shapes have the same."""
        form = *tape.types, *(type(step.operation) for step in tape.instructions)
        if form not in self._by_form:
            with progress.aside(), applying(budget.limits(tape, dry_run)):
                self._by_form[form] = Census.of(tape, Shares(tape, self._parameters))
        return self._by_form[form]

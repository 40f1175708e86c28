"""The Gauss-Newton matrix and the two Fisher matrices, as sums of squares over tapes."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from o2grad.backprop.tape import Tape
from o2grad.blocks.fisher import fisher_tape
from o2grad.blocks.loss_columns import LossColumns, SampledColumns, exact_columns
from o2grad.blocks.shares import Shares
from o2grad.curvature.arguments import one_of, whole_number
from o2grad.curvature.dataset.ranks import Ranks
from o2grad.curvature.operator import Operator, Tapes, Term, WrappedSource
from o2grad.curvature.sample_gradients import Census, require_all_samples
from o2grad.memory.budget import Budget, DryRun
from o2grad.timing import progress


class Squares(NamedTuple):
    """Which vectors are sent back and squared: the `kind`, and the draws of a sampled one."""

    kind: str
    samples: int
    seed: int

    @staticmethod
    def checked(kind: Any, samples: Any, seed: Any, kinds: Collection[str]) -> "Squares":
        return Squares(
            one_of(kind, "kind", kinds),
            whole_number(samples, "samples"),
            whole_number(seed, "seed", least=0, most=2**63 - 1),
        )

    def columns(self, tape: Tape, parameters: set[int]) -> LossColumns | None:
        """The vectors of one tape of `weighted`, for some `parameters`, if there are any."""
        if self.kind == "empirical":
            return Shares(tape, parameters)
        exact = exact_columns(tape, parameters, are_mixed=self.kind == "sampled")
        if self.kind == "exact" or exact is None:
            return exact
        # A loader's tape has the loader's identity, and then its place there.
        place = tape.batch[1:] if isinstance(tape.batch, tuple) else ()
        return SampledColumns(exact, self.samples, hash((self.seed, *place)))

    def weighted(self, operator: Operator) -> Operator:
        """The operator whose tapes `columns` takes, so that their weighted squares add up."""
        if self.kind == "exact":
            return operator
        if self.kind == "sampled":
            return operator.replace([_unsplit(term) for term in operator.terms])
        with progress.aside():
            return operator.replace([_squared(operator, term) for term in operator.terms])


def fisher(operator: Operator, squares: Squares) -> Operator:
    """`Hessian.fisher`."""
    parameters = set(operator.layout.offsets)

    def change(tape: Tape) -> Tape:
        columns = squares.columns(tape, parameters)
        if isinstance(columns, Shares):
            return fisher_tape(tape, columns.deltas, columns.layouts)
        if columns is None:
            return fisher_tape(tape, {}, {})
        return fisher_tape(tape, columns.seeds(slice(0, columns.passes)), columns.layouts)

    change.__name__ = f"fisher{tuple(squares)}"  # Ranks compare the names of their changes.
    return squares.weighted(operator).derive(change)


class _Unsplit(WrappedSource):
    """Whole batches, since the draws would differ between reads that cut other pieces."""

    def tapes(self, budget: Budget, dry_run: DryRun) -> Tapes:
        return self.source.tapes(budget, dry_run._replace(may_split=False))


def _unsplit(term: Term) -> Term:
    return term if isinstance(term.source, Tape) else term._replace(source=_Unsplit(term.source))


def _squared(operator: Operator, term: Term) -> Term:
    """The term whose tapes' squared shares add up to its empirical Fisher matrix."""
    ranks = operator.ranks if term.shared else Ranks()
    alone = replace(operator.replace([term._replace(shared=False)]), ranks=Ranks())
    census, parameters = Census(), operator.layout.offsets

    def count(tape: Tape) -> Census:
        return Census.of(tape, Shares(tape.origin, parameters))

    with ranks.together():
        with alone.tapes(DryRun(object(), count)) as tapes:
            for tape, _ in tapes:
                census = census.joined(count(tape))
                del tape
        if census.averages:
            require_all_samples(alone)
    whole = Census()
    for each in ranks.gather("counting samples", census):
        whole = whole.joined(each)

    def rescaled(tape: Tape, weight: float) -> Tape:
        # A square has its tape's weight twice, and the loop over the tapes applies only one.
        origin, factor = tape.origin, (whole.to_own_loss * weight) ** 0.5
        deltas = tuple(factor * delta for delta in origin.root_deltas)
        return replace(origin, root_deltas=deltas, derived_from=origin)

    return term.derive_by_weight(rescaled, "squared shares")

"""A weighted sum of tapes, as the linear operator behind every read."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from o2grad.backprop.products import Products
from o2grad.backprop.tape import Tape
from o2grad.blocks import sinks
from o2grad.blocks.assemble import assemble
from o2grad.blocks.deferred import DeferredBlocks
from o2grad.blocks.flat import add_flat_layers
from o2grad.blocks.plan import SeedPlan, Wants
from o2grad.curvature.dataset.ranks import Ranks
from o2grad.curvature.layout import Layout
from o2grad.curvature.progress import Progress, progress_bar
from o2grad.errors import NotFiniteError
from o2grad.memory import allocation, heap
from o2grad.memory.budget import Budget, DryRun
from o2grad.memory.limits import applying
from o2grad.state.modes import exact_arithmetic
from o2grad.tuning import tuning

Action = Callable[[Tape, float], object]
"""What a read does with one tape and its weight."""


class TapeSource(Protocol):
    """Tapes that are too many to keep. Each read makes them anew, in sizes that suit its work."""

    def visit(self, action: Action, scale: float, budget: Budget, dry_run: DryRun) -> None: ...


class _Derived(NamedTuple):
    replay: TapeSource
    change: Callable[[Tape], Tape]

    def visit(self, action: Action, scale: float, budget: Budget, dry_run: DryRun) -> None:
        changed = dry_run._replace(
            key=(dry_run.key, self.change),
            rehearse=lambda tape: dry_run.rehearse(self.change(tape)),
        )
        self.replay.visit(lambda tape, s: action(self.change(tape), s), scale, budget, changed)


class Term(NamedTuple):
    scale: float
    source: Tape | TapeSource
    shared: bool = False
    """Whether it stands for the sum of this term over the ranks."""
    changes: tuple[str, ...] = ()
    """How it was derived, which the ranks compare."""


@dataclass(frozen=True, eq=False)
class Operator:
    terms: Sequence[Term]
    layout: Layout
    budget: Budget = field(default_factory=Budget)
    progress: bool = False
    ranks: Ranks = field(default_factory=Ranks)
    _kept: dict[Tape, Products] = field(default_factory=dict, init=False)

    def replace(self, terms: Sequence[Term] = (), layout: Layout | None = None) -> "Operator":
        budget = Budget(self.budget.limit, self.budget.frugal, self.budget.reserved)
        return Operator(
            terms or self.terms, layout or self.layout, budget, self.progress, self.ranks
        )

    def derive(self, change: Callable[[Tape], Tape], layout: Layout | None = None) -> "Operator":
        """The same sum over changed tapes."""
        with exact_arithmetic(self.layout.device):
            name = getattr(change, "func", change).__name__
            terms = [
                Term(scale, _changed(source, change), shared, (*changes, name))
                for scale, source, shared, changes in self.terms
            ]
        return self.replace(terms, layout)

    def reserving(self, count: int, what: str, remedy: str) -> "Operator":
        """This one, for a read that keeps `count` bytes of its own besides its result."""
        allocation.require(count, self.layout.device, what, remedy)
        if self.budget.limit is None:
            return self
        return replace(self, budget=self.budget.reserving(count))

    @property
    def replays(self) -> bool:
        """Whether each read is a pass over a dataset, or waits for other ranks."""
        return any(term.shared or not isinstance(term.source, Tape) for term in self.terms)

    def visit(
        self,
        action: Action,
        dry_run: DryRun | None = None,
        results: Callable[[], Sequence[Tensor]] = tuple,
        given: Tensor | None = None,
        topic: object = None,
    ) -> None:
        """Run `action` on each tape, in chunks with which `dry_run`, by default products, fits.

        After the shared terms, the `results` so far are summed over the ranks, which must agree on
        the `topic` and on the vectors `given`.
        """
        kind = dry_run or DryRun("products", self._rehearse_products)

        def within_budget(tape: Tape, scale: float) -> None:
            try:
                with applying(self.budget.limits(tape, kind)):
                    action(tape, scale)
            except NotFiniteError:
                raise NotFiniteError(tape.singularities) from None

        def run(shared: bool) -> None:
            for scale, source, *_ in (term for term in self.terms if term.shared == shared):
                if isinstance(source, Tape):
                    within_budget(source, scale)
                else:
                    source.visit(within_budget, scale, self.budget, kind)

        with exact_arithmetic(self.layout.device):
            if self.ranks.size > 1:
                with self.ranks.together():
                    run(shared=True)
                    sums = results()
                terms = [(term.scale, *term.changes) for term in self.terms if term.shared]
                numbers = hash(tuple(entry.number for entry in self.layout.entries))
                self.ranks.add_up((topic, terms, numbers), sums, given)
            else:
                run(shared=True)
            run(shared=False)

    def products(self, tape: Tape) -> Products:
        if (products := self._kept.get(tape)) is None:
            products = Products(tape, self.layout.offsets)
            if any(term.source is tape for term in self.terms):
                self._kept[tape] = products
        return products

    def product_cost(self) -> int:
        """The work per vector of the dearest kept tape, in the units of `Sweep.cost`."""
        tapes = (term.source for term in self.terms if isinstance(term.source, Tape))
        return max(self.products(tape).cost for tape in tapes)

    def zeros(self, *shape: int) -> Tensor:
        with torch.inference_mode(False):
            return torch.zeros(shape, dtype=self.layout.dtype, device=self.layout.device)

    def gradient(self) -> Tensor:
        result = self.zeros(self.layout.size)

        def add(tape: Tape, scale: float) -> None:
            self.products(tape.origin).add_gradient(result, scale)

        self.visit(add, results=lambda: [result], topic="gradient")
        return result

    def times(self, vectors: Tensor) -> Tensor:
        """The product with P × k vectors, in their memory order."""
        size, count = vectors.shape
        result = self.zeros(count, size).T if vectors.T.is_contiguous() else self.zeros(size, count)

        def add(tape: Tape, scale: float) -> None:
            self.products(tape).add_product(result, vectors, scale)

        self.visit(add, results=lambda: [result], given=vectors)
        return result

    def block(self, rows: Layout, columns: Layout) -> Tensor:
        sink = empty_block(rows, columns)
        self.fill(sink)
        return sink.matrix

    def diagonal(self) -> Tensor:
        size, offsets = self.layout.size, self.layout.offsets
        sink = sinks.Diagonal(self.zeros(size), offsets)

        def rehearse(tape: Tape) -> None:
            _add_diagonal(tape, sinks.DiagonalRehearsal(self.zeros(size), offsets), 1, Progress())

        with self._reading() as bar:
            dry_run = DryRun("diagonal", rehearse)
            self.visit(lambda t, s: _add_diagonal(t, sink, s, bar), dry_run, lambda: [sink.vector])
        return sink.vector

    def fill(self, sink: sinks.Sink, product: tuple[Tensor, Tensor] | None = None) -> None:
        """Write the Hessian to `sink`. In the same pass, add to ``product = (result, vectors)``."""
        deferred: DeferredBlocks | None = None

        def add(tape: Tape, scale: float) -> None:
            nonlocal deferred
            _assemble(SeedPlan(tape, sink.parameters, sink.either), sink, scale, deferred, bar)
            deferred = deferred or DeferredBlocks(sink)
            deferred.room = min(tuning.deferred_bytes, self.budget.latest_slack / 16)
            if product:
                self.products(tape).add_product(*product, scale)

        def flush() -> None:
            nonlocal deferred
            if deferred is None:
                sink.begin(overwritten=False)
                deferred = DeferredBlocks(sink)
            with exact_arithmetic(self.layout.device), applying(self.budget.latest):
                deferred.flush()

        def results() -> list[Tensor]:
            assert isinstance(sink, sinks.Matrix | sinks.Band)
            flush()
            return [sink.matrix, *(product or ())[:1]]

        first = min(sink.parameters)
        topic = hash(tuple((n, sink.wants(first, n)) for n in sorted(sink.parameters)))
        with self._reading() as bar:
            self.visit(add, dense_dry_run(sink.parameters, sink.wants), results, topic=topic)
            flush()

    def _reading(self) -> AbstractContextManager[Progress]:
        heap.keep_temporaries_mapped()
        return progress_bar(self.progress and not self.replays)

    def _rehearse_products(self, tape: Tape) -> None:
        products = self.products(tape)
        vectors = self.zeros(self.layout.size, min(products.chunk, self.layout.size))
        products.add_product(torch.zeros_like(vectors), vectors, 1)


def _changed(source: Tape | TapeSource, change: Callable[[Tape], Tape]) -> Tape | TapeSource:
    return change(source) if isinstance(source, Tape) else _Derived(source, change)


def dense_dry_run(parameters: set[int], wants: Wants) -> DryRun:
    sink = sinks.Rehearsal(parameters, wants)

    def rehearse(tape: Tape) -> None:
        _assemble(SeedPlan(tape, parameters, sink.either), sink, 1, None, Progress())

    return DryRun(sink, rehearse)


def _add_diagonal(tape: Tape, sink: sinks.Diagonal, scale: float, bar: Progress) -> None:
    if rest := sink.parameters - add_flat_layers(tape, sink, scale):
        _assemble(SeedPlan(tape, rest, sink.either), sink, scale, None, bar)


def _assemble(
    plan: SeedPlan, sink: sinks.Sink, scale: float, deferred: DeferredBlocks | None, bar: Progress
) -> None:
    bar.extend(sum(block_row.seeds for block_row in plan.jobs))
    assemble(plan, sink, scale, deferred, bar.advance, is_first_tape=deferred is None)


def empty_block(rows: Layout, columns: Layout) -> sinks.Matrix:
    with torch.inference_mode(False):
        matrix, is_zero = allocation.allocate(rows.size, columns.size, rows.dtype, rows.device)
    return sinks.Matrix(matrix, rows.offsets, columns.offsets, is_zero)

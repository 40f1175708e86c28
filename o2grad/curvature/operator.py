"""A weighted sum of tapes, and the loop over them that every read makes."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from o2grad.backprop.products import Products
from o2grad.backprop.tape import Tape
from o2grad.blocks import sinks
from o2grad.curvature.dataset.ranks import AllReduce, Ranks
from o2grad.curvature.entries import DenseSum, add_diagonal, dense_dry_run, diagonal_dry_run
from o2grad.curvature.layout import Layout
from o2grad.errors import NotFiniteError
from o2grad.memory import allocation, heap
from o2grad.memory.budget import PREPARATION, Budget, DryRun
from o2grad.memory.limits import applying
from o2grad.memory.pages import PagePool
from o2grad.memory.shelf import Shelf
from o2grad.operations.operation import checked_at_the_end
from o2grad.state import interrupts
from o2grad.state.modes import exact_arithmetic
from o2grad.timing import progress

Tapes = Generator[tuple[Tape, float], None, None]
"""Pairs of a tape and its weight. Close it after use: it may hold a model in an earlier state."""


class TapeSource(Protocol):
    """Tapes that may be too many to keep, and are then made anew for each read."""

    shelf: Shelf[Any]
    """Those that it keeps, which count in the budget of every operator that has this source."""

    tape_count: int
    """The number of tapes in its first pass."""

    @property
    def omits_samples(self) -> bool:
        """Whether a pass has had no tape for some samples, because none of them counts."""

    def tapes(self, budget: Budget, dry_run: DryRun) -> Tapes:
        """Each tape in turn, small enough for `dry_run` to fit the `budget` where that can be."""


class WrappedSource:
    """The base of tape sources that hand on the tapes of another `source`."""

    def __init__(self, source: TapeSource) -> None:
        self.source, self.shelf, self.tape_count = source, source.shelf, source.tape_count

    @property
    def omits_samples(self) -> bool:
        return self.source.omits_samples


class _DerivedSource(WrappedSource):
    """The tapes of another source, each replaced by ``change(tape, weight)``."""

    def __init__(self, source: TapeSource, change: Callable[[Tape, float], Tape]) -> None:
        super().__init__(source)
        self.change = change
        self._derived: WeakKeyDictionary[Tape, Tape] = WeakKeyDictionary()

    def tapes(self, budget: Budget, dry_run: DryRun) -> Tapes:
        changed = dry_run._replace(
            key=(dry_run.key, self.change), run=lambda tape: dry_run.run(self.change(tape, 1))
        )
        with closing(self.source.tapes(budget, changed)) as tapes:
            for tape, weight in tapes:
                yield self._derive(tape, weight, budget), weight
                del tape

    def _derive(self, tape: Tape, weight: float, budget: Budget) -> Tape:
        """The changed tape. It stays as long as `tape`, unless a limit would miss its bytes."""
        if budget.limit is not None:
            return self.change(tape, weight)
        if tape not in self._derived:
            # From a twin, since a value that refers to its key would never be dropped.
            self._derived[tape] = self.change(replace(tape), weight)
        return self._derived[tape]


class Term(NamedTuple):
    """`scale` times the Hessian of one kept tape, or of all the tapes of a source."""

    scale: float
    source: Tape | TapeSource
    shared: bool = False
    """Whether it stands for the sum of this term over the ranks."""
    changes: tuple[str, ...] = ()
    """The names of the changes by which it was derived, which the ranks compare."""

    @property
    def tape_count(self) -> int:
        """About how many tapes it has."""
        return 1 if isinstance(self.source, Tape) else self.source.tape_count

    def tapes(self, budget: Budget, dry_run: DryRun) -> Tapes:
        if isinstance(self.source, Tape):
            yield self.source, self.scale
            return
        with closing(self.source.tapes(budget, dry_run)) as tapes:
            for tape, weight in tapes:
                yield tape, self.scale * weight
                del tape

    def derive(self, change: Callable[[Tape], Tape]) -> "Term":
        name = getattr(change, "func", change).__name__
        return self.derive_by_weight(lambda tape, _: change(tape), name)

    def derive_by_weight(self, change: Callable[[Tape, float], Tape], name: str) -> "Term":
        """`derive`, for a change that depends on each tape's weight within this term."""
        old = self.source
        source = change(old, 1) if isinstance(old, Tape) else _DerivedSource(old, change)
        return self._replace(source=source, changes=(*self.changes, name))


@dataclass(frozen=True, eq=False)
class Operator:
    """The linear operator behind a `Hessian`: a sum of terms, with its rows in a `layout`."""

    terms: Sequence[Term]
    layout: Layout
    budget: Budget = field(default_factory=Budget)
    shows_progress: Callable[[], bool | None] = bool
    """Gives the `shown` of `progress.reading`, for a read that starts now. By default, false."""
    ranks: Ranks = field(default_factory=Ranks)
    pages: PagePool = field(default_factory=PagePool)
    repeats: Mapping[Tape, int] = field(default_factory=dict)
    """In a forecast, the number of tapes that each of this operator's stands for."""
    _products: WeakKeyDictionary[Tape, Products] = field(
        default_factory=WeakKeyDictionary, init=False
    )

    def __post_init__(self) -> None:
        for term in self.terms:
            if not isinstance(term.source, Tape):
                self.budget.include(term.source.shelf)

    def replace(self, terms: Sequence[Term] = (), layout: Layout | None = None) -> "Operator":
        """An operator with other terms or rows, and so with none of this one's cached blocks."""
        budget = Budget(self.budget.limit, self.budget.frugal, self.budget.reserved)
        return replace(self, terms=terms or self.terms, layout=layout or self.layout, budget=budget)

    def derive(self, change: Callable[[Tape], Tape], layout: Layout | None = None) -> "Operator":
        """The same sum with `change` applied to each tape."""
        with exact_arithmetic(self.layout.device):
            terms = [term.derive(change) for term in self.terms]
        return self.replace(terms, layout)

    def reserving(self, count: int, what: str, remedy: str) -> "Operator":
        """This operator, for a read that keeps `count` bytes of its own besides its result.

        If the device has no room for those, the error names `what` they are and the `remedy`.
        """
        allocation.require(count, self.layout.device, what, remedy)
        if self.budget.limit is None:
            return self
        return replace(self, budget=self.budget.reserving(count))

    @property
    def replays(self) -> bool:
        """Whether each read is a pass over a loader, or waits for other ranks."""
        return any(term.shared or not isinstance(term.source, Tape) for term in self.terms)

    @contextmanager
    def tapes(
        self, dry_run: DryRun | None = None, all_reduce: AllReduce | None = None
    ) -> Iterator[Iterator[tuple[Tape, float]]]:
        """The loop of a read, over each tape with its weight::

            with operator.tapes(dry_run, all_reduce) as tapes:
                for tape, weight in tapes:
                    add(result, tape, weight)
                    del tape

        The body runs in the modes of `exact_arithmetic`, and in chunks with which `dry_run` fits
        the budget; the default is that of products. It must drop the tape and all that refers to
        it, or two batches are in memory while the next is built. It must not break off, because
        the `all_reduce` over the ranks happens within the loop, after the shared terms.
        """
        dry_run = dry_run or DryRun("products", self._dry_run_products)
        with (
            exact_arithmetic(self.layout.device),
            progress.part(0 if dry_run is PREPARATION else 1),
            closing(self._over_ranks(dry_run, all_reduce or AllReduce())) as tapes,
        ):
            try:
                yield tapes
            except Exception as error:
                # The generators say where it happened, and tell the other ranks.
                tapes.throw(error)
                raise

    def _over_ranks(self, dry_run: DryRun, all_reduce: AllReduce) -> Tapes:
        shared = [term for term in self.terms if term.shared]
        share = sum(term.tape_count for term in shared) / max(
            sum(t.tape_count for t in self.terms), 1
        )
        with self.ranks.together(), progress.part(share):
            yield from self._within_budget(shared, dry_run)
        if self.ranks.size > 1:
            terms = [(term.scale, *term.changes) for term in shared]
            numbers = hash(tuple(entry.number for entry in self.layout.entries))
            self.ranks.add_up(all_reduce._replace(topic=(all_reduce.topic, terms, numbers)))
        yield from self._within_budget([term for term in self.terms if not term.shared], dry_run)

    def _within_budget(self, terms: list[Term], dry_run: DryRun) -> Tapes:
        for term in progress.track(terms, [term.tape_count for term in terms]):
            with closing(term.tapes(self.budget, dry_run)) as tapes:
                for tape, weight in tapes:
                    interrupts.deliver()
                    if tape.refused:
                        by = dry_run.parameters
                        tape.require_exact_by(self.layout.offsets if by is None else by)
                    try:
                        with applying(self.budget.limits(tape, dry_run)), checked_at_the_end():
                            yield tape, weight
                    except NotFiniteError:
                        raise NotFiniteError(tape.singularities) from None
                    del tape

    def products(self, tape: Tape) -> Products:
        """The sweep for products with `tape`. It is planned once, and dropped with the tape."""
        if (products := self._products.get(tape)) is None:
            products = self._products[tape] = Products(tape, self.layout.offsets)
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
        with self.tapes(all_reduce=AllReduce([result], "gradient")) as tapes:
            for tape, weight in tapes:
                self.products(tape.origin).add_gradient(result, weight)
                del tape
        return result

    def slope_rounding(self) -> float:
        """About how far autograd's gradient may be from `gradient` by the rounding of slopes."""
        result = self.zeros(self.layout.size)
        with self.tapes(all_reduce=AllReduce([result], "rounding")) as tapes:
            for tape, weight in tapes:
                self.products(tape.origin).add_slope_rounding(result, weight)
                del tape
        return torch.finfo(result.dtype).eps * result.norm().item()

    def times(self, vectors: Tensor) -> Tensor:
        """The product with P × k vectors, in their memory order."""
        size, count = vectors.shape
        result = self.zeros(count, size).T if vectors.T.is_contiguous() else self.zeros(size, count)
        with self.tapes(all_reduce=AllReduce([result], vectors=vectors)) as tapes:
            for tape, weight in tapes:
                self.products(tape).add_product(result, vectors, weight)
                del tape
        return result

    def block(self, rows: Layout, columns: Layout) -> Tensor:
        sink = empty_block(rows, columns, self.pages)
        self.fill(sink)
        return sink.matrix

    def diagonal(self) -> Tensor:
        sink = sinks.Diagonal(self.zeros(self.layout.size), self.layout.offsets)
        heap.keep_temporaries_mapped()
        dry_run = diagonal_dry_run(self.layout)
        with self.tapes(dry_run, AllReduce([sink.vector])) as tapes:
            for tape, weight in tapes:
                add_diagonal(tape, sink, weight)
                del tape
        return sink.vector

    def fill(self, sink: sinks.Sink, product: tuple[Tensor, Tensor] | None = None) -> None:
        """Write the Hessian's entries to `sink`.

        With ``product = (result, vectors)``, the same pass adds ``H @ vectors`` to `result`.
        """
        heap.keep_temporaries_mapped()
        total = DenseSum(sink, self.budget)
        all_reduce = total.all_reduce(*(product or ())[:1]) if self.ranks.size > 1 else None
        dry_run = dense_dry_run(sink.parameters, sink.wants)
        with self.tapes(dry_run, all_reduce) as tapes:
            for tape, weight in tapes:
                total.add(tape, weight)
                if product:
                    self.products(tape).add_product(*product, weight)
                del tape
            total.flush()

    def _dry_run_products(self, tape: Tape) -> None:
        products = self.products(tape)
        vectors = self.zeros(self.layout.size, min(products.chunk, self.layout.size))
        products.add_product(torch.zeros_like(vectors), vectors, 1)


def empty_block(rows: Layout, columns: Layout, pages: PagePool | None = None) -> sinks.Matrix:
    """A new matrix to fill, on the `pages` of an earlier one if they wait there."""
    with torch.inference_mode(False):
        shape = rows.size, columns.size
        matrix, is_zero = allocation.allocate(*shape, rows.dtype, rows.device, pages or PagePool())
    return sinks.Matrix(matrix, rows.offsets, columns.offsets, is_zero)

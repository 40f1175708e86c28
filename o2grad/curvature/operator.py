"""A weighted sum of tapes, as the linear operator behind every read."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from o2grad.backprop import sinks
from o2grad.backprop.assemble import assemble
from o2grad.backprop.flat import add_flat_layers
from o2grad.backprop.plan import Plan
from o2grad.backprop.products import Products
from o2grad.backprop.tape import Tape, exact_arithmetic
from o2grad.curvature.layout import Layout
from o2grad.curvature.progress import Progress, progress_bar
from o2grad.linalg import memory

Action = Callable[[Tape, float], object]
"""What a read does with one tape and its weight."""


class Replay(Protocol):
    """Tapes that are too many to keep, and are made anew for each read."""

    def visit(self, action: Action, scale: float) -> None: ...


class _Derived(NamedTuple):
    replay: Replay
    change: Callable[[Tape], Tape]

    def visit(self, action: Action, scale: float) -> None:
        self.replay.visit(lambda tape, weight: action(self.change(tape), weight), scale)


class Term(NamedTuple):
    scale: float
    source: Tape | Replay


class Operator:
    def __init__(self, terms: Sequence[Term], layout: Layout, progress: bool = False) -> None:
        self.terms, self.layout, self.progress = tuple(terms), layout, progress
        self._kept: dict[Tape, Products] = {}

    def but(self, terms: Sequence[Term] = (), layout: Layout | None = None) -> "Operator":
        return Operator(terms or self.terms, layout or self.layout, self.progress)

    def derive(self, change: Callable[[Tape], Tape], layout: Layout | None = None) -> "Operator":
        """The same sum over changed tapes."""
        with exact_arithmetic(self.layout.device):
            terms = [
                Term(
                    scale, change(source) if isinstance(source, Tape) else _Derived(source, change)
                )
                for scale, source in self.terms
            ]
        return self.but(terms, layout)

    @property
    def replays(self) -> bool:
        """Whether each read is a pass over a dataset."""
        return not all(isinstance(term.source, Tape) for term in self.terms)

    def visit(self, action: Action) -> None:
        with exact_arithmetic(self.layout.device):
            for scale, source in self.terms:
                if isinstance(source, Tape):
                    action(source, scale)
                else:
                    source.visit(action, scale)

    def products(self, tape: Tape) -> Products:
        if (products := self._kept.get(tape)) is None:
            products = Products(tape, self.layout.offsets)
            if any(term.source is tape for term in self.terms):
                self._kept[tape] = products
        return products

    def zeros(self, *shape: int) -> Tensor:
        with torch.inference_mode(False):
            return torch.zeros(shape, dtype=self.layout.dtype, device=self.layout.device)

    def gradient(self) -> Tensor:
        result = self.zeros(self.layout.size)
        self.visit(lambda tape, scale: self.products(tape.origin).add_gradient(result, scale))
        return result

    def times(self, vectors: Tensor) -> Tensor:
        """The product with P × k vectors, in their memory order."""
        size, count = vectors.shape
        result = self.zeros(count, size).T if vectors.T.is_contiguous() else self.zeros(size, count)
        self.visit(lambda tape, scale: self.products(tape).add_product(result, vectors, scale))
        return result

    def block(self, rows: Layout, columns: Layout) -> Tensor:
        sink = empty_block(rows, columns)
        self.fill(sink)
        return sink.matrix

    def diagonal(self) -> Tensor:
        memory.keep_temporaries_mapped()
        sink = sinks.Diagonal(self.zeros(self.layout.size), self.layout.offsets)

        def add(tape: Tape, scale: float) -> None:
            if rest := sink.parameters - add_flat_layers(tape, sink, scale):
                _assemble(Plan(tape, rest, sink.either), sink, scale, False, bar)

        with progress_bar(self.progress and not self.replays) as bar:
            self.visit(add)
        return sink.vector

    def fill(self, sink: sinks.Sink, also: Action | None = None) -> None:
        """Write the Hessian to `sink`. `also` shares this pass over the tapes."""
        memory.keep_temporaries_mapped()
        first = True

        def add(tape: Tape, scale: float) -> None:
            nonlocal first
            _assemble(Plan(tape, sink.parameters, sink.either), sink, scale, first, bar)
            first = False
            if also:
                also(tape, scale)

        with progress_bar(self.progress and not self.replays) as bar:
            self.visit(add)


def _assemble(plan: Plan, sink: sinks.Sink, scale: float, first: bool, bar: Progress) -> None:
    bar.extend(sum(job.seeds for job in plan.jobs))
    assemble(plan, sink, scale, first, bar.advance)


def empty_block(rows: Layout, columns: Layout) -> sinks.Matrix:
    with torch.inference_mode(False):
        matrix, is_zero = memory.allocate(rows.size, columns.size, rows.dtype, rows.device)
    return sinks.Matrix(matrix, rows.offsets, columns.offsets, is_zero)

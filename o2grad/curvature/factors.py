"""The exact factorisation ``H = U K Uᵀ``, in which the core `K` is often far smaller than `H`."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.derived import projected
from o2grad.backprop.tape import Tape
from o2grad.blocks.span import Span
from o2grad.curvature.layout import Layout
from o2grad.curvature.operator import Operator, empty_block
from o2grad.errors import O2Error, require_finite
from o2grad.linalg.basis import Basis, KroneckerBlock, Whole
from o2grad.linalg.tiles import length, spans
from o2grad.memory import allocation, heap
from o2grad.memory.budget import PREPARATION
from o2grad.state.modes import exact_arithmetic
from o2grad.tuning import tuning

# The core, its eigenvectors, and the workspace of LAPACK's divide and conquer.
CORES_IN_EIGH = 4
# The size of that workspace, 2 r² + 6 r + 1, must fit in a 32-bit integer.
LARGEST_CORE = 32_766
PROBES = 2


class Factors(NamedTuple):
    basis: Basis
    core: Tensor
    noise: float
    """How far `core` is from products with the Hessian, in the Frobenius norm."""

    def times(self, vectors: Tensor) -> Tensor:
        return self.basis.expand(self.core @ self.basis.project(vectors))


def find_rank(operator: Operator) -> int:
    """The size of the core, from shapes alone."""
    span = _first_span(operator)
    if not _keeps_whole(operator):
        operator.visit(lambda tape, _: span.count(tape, keep=False), PREPARATION)
    return span.rank


def has_room(rank: int, operator: Operator) -> bool:
    """Whether the eigenvectors fit, and take at most half of a budget."""
    layout = operator.layout
    return _fits(rank, layout) and 2 * _eigh_bytes(rank, layout) <= operator.budget.spare


def factorise(operator: Operator) -> Factors:
    """Refused as soon as the core is seen to be too large."""
    device, span = operator.layout.device, _first_span(operator)

    def add(tape: Tape, _: float) -> None:
        span.count(tape, keep=True)
        _require_room(span.rank, operator.layout)
        span.collect()

    if _keeps_whole(operator):
        _require_room(span.rank, operator.layout)
    else:
        operator.visit(add, PREPARATION)
    count = _eigh_bytes(span.rank, operator.layout)
    operator = operator.reserving(count, "The exact spectrum", "Use h.top(k).")
    with exact_arithmetic(device):
        basis = span.basis(operator.layout.dtype, device)
        operator, rest = _narrowed(operator, basis)
        generator = torch.Generator(device).manual_seed(0)
        probes = operator.zeros(rest.rank, PROBES).normal_(generator=generator)
        route = _from_matrix if _suits_dense(operator, rest) else _from_products
        core, images = route(operator, rest, probes)
        gap = torch.linalg.vector_norm(images - core @ probes, dtype=torch.float64)
        require_finite(gap)
        return Factors(basis, core, gap.item() / PROBES**0.5)


def _narrowed(operator: Operator, basis: Basis) -> tuple[Operator, Basis]:
    """Move each factor ``I ⊗ A`` that stands alone from the basis into its layer's patches."""
    layout = operator.layout
    alone = {b.start: b for b in basis.blocks if isinstance(b, KroneckerBlock) and b.is_lone}
    bases, entries, blocks = {}, [], []
    for entry, place in layout.spans.items():
        if entry.size and (block := alone.get(place.start)):
            bases[entry.number] = block.inputs
            entry = entry._replace(shape=torch.Size([len(block.outputs), block.spanned]))
        entries.append(entry)
    if not bases:
        return operator, basis
    saved = 0
    for old in basis.blocks:
        start = old.start - saved
        blocks.append(Whole(start, old.rank) if old.start in alone else replace(old, start=start))
        saved += old.size - blocks[-1].size
    narrow = replace(layout, entries=tuple(entries))
    return operator.derive(partial(projected, bases=bases), narrow), Basis(narrow.size, blocks)


def _suits_dense(operator: Operator, basis: Basis) -> bool:
    layout = operator.layout
    if not operator.replays and basis.rank * operator.product_cost() < tuning.dense_planning_cost:
        return False
    count = (layout.size + basis.rank) * layout.size * layout.dtype.itemsize
    gains = tuning.dense_gain * basis.rank > layout.size
    fits = operator.budget.limit is None and allocation.fits(2 * count, layout.device)
    return basis.is_identity or (gains and fits)


def _from_matrix(operator: Operator, basis: Basis, probes: Tensor) -> tuple[Tensor, Tensor]:
    sink = empty_block(operator.layout, operator.layout)
    vectors = basis.expand(probes)
    images = torch.zeros_like(vectors)
    operator.fill(sink, (images, vectors))
    core = sink.matrix if basis.is_identity else basis.project(basis.project(sink.matrix).T)
    return core, basis.project(images)


def _from_products(operator: Operator, basis: Basis, probes: Tensor) -> tuple[Tensor, Tensor]:
    heap.keep_temporaries_mapped()
    rank = basis.rank
    result = operator.zeros(rank, rank + PROBES)

    def add(tape: Tape, scale: float) -> None:
        products = operator.products(tape)
        for columns in spans(0, rank + PROBES, products.chunk):
            units = operator.zeros(rank, length(columns))
            units.diagonal(-columns.start).fill_(1)
            if (extra := min(columns.stop - rank, length(columns))) > 0:
                units[:, -extra:] = probes[:, columns.stop - rank - extra : columns.stop - rank]
            images = operator.zeros(basis.size, length(columns))
            products.add_product(images, basis.expand(units), scale)
            result[:, columns] += basis.project(images)

    operator.visit(add, results=lambda: [result])
    return result[:, :rank], result[:, rank:]


def _keeps_whole(operator: Operator) -> bool:
    """No process sees the others' inputs, so a Hessian that they share keeps every layer whole."""
    return operator.ranks.size > 1


def _first_span(operator: Operator) -> Span:
    places = {entry.number: place for entry, place in operator.layout.spans.items()}
    return Span(places, _keeps_whole(operator))


def _fits(rank: int, layout: Layout) -> bool:
    return rank <= LARGEST_CORE and allocation.fits(_eigh_bytes(rank, layout), layout.device)


def _eigh_bytes(rank: int, layout: Layout) -> int:
    return CORES_IN_EIGH * rank**2 * layout.dtype.itemsize


def _require_room(rank: int, layout: Layout) -> None:
    if _fits(rank, layout):
        return
    limit = f"more than is free on {layout.device}"
    if allocation.fits(_eigh_bytes(rank, layout), layout.device):
        limit = f"and LAPACK takes at most {LARGEST_CORE:,} rows"
    raise O2Error(
        f"The exact spectrum needs the eigenvectors of a matrix with at least {rank:,} rows. That "
        f"takes {allocation.format_bytes(_eigh_bytes(rank, layout))} of memory, {limit}. Use "
        "h.top(k) or h.density(), restrict the Hessian to fewer layers, or take a smaller "
        "batch."
    )

"""The exact factorisation ``H = U K Uᵀ``, in which the core `K` is often far smaller than `H`."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.derived import projected
from o2grad.backprop.products import Products
from o2grad.blocks.subspace import Subspace
from o2grad.curvature.dataset.ranks import AllReduce
from o2grad.curvature.operator import Operator, empty_block
from o2grad.errors import O2Error, require_finite
from o2grad.linalg.basis import Basis, KroneckerBlock, Whole
from o2grad.linalg.tiles import length, spans
from o2grad.linalg.wide import wide_norm
from o2grad.memory import allocation, heap
from o2grad.memory.budget import PREPARATION
from o2grad.memory.sizes import format_bytes
from o2grad.state.modes import exact_arithmetic
from o2grad.timing import progress
from o2grad.tuning import tuning

# The core, its eigenvectors, and the workspace of LAPACK's divide and conquer.
CORES_IN_EIGH = 4
# The size of that workspace, 2 r² + 6 r + 1, must fit in a 32-bit integer.
LARGEST_CORE = 32_766
# The random vectors by which the core's rounding error is measured.
PROBES = 2


class Factors(NamedTuple):
    """``H = U K Uᵀ``, with the P × r orthonormal `basis` ``U`` and the r × r `core` ``K``."""

    basis: Basis
    core: Tensor
    noise: float
    """How far `core` is from products with the Hessian, in the Frobenius norm."""

    def times(self, vectors: Tensor) -> Tensor:
        return self.basis.expand(self.core @ self.basis.project(vectors))


def find_rank(operator: Operator) -> int:
    """The size r of the core, from shapes alone."""
    subspace = _empty_subspace(operator)
    if not _keeps_whole(operator):
        with operator.tapes(PREPARATION) as tapes:
            for tape, _ in tapes:
                subspace.count(tape, keep=False, times=operator.repeats.get(tape, 1))
                del tape
    return subspace.rank


def has_room(rank: int, operator: Operator, dtype: torch.dtype | None = None) -> bool:
    """Whether a core's eigenvectors fit, and take at most half of a budget."""
    dtype, device = dtype or operator.layout.dtype, operator.layout.device
    return _fits(rank, dtype, device) and 2 * eigh_bytes(rank, dtype) <= operator.budget.spare


def factorise(operator: Operator) -> Factors:
    """Find the basis and the core. It raises as soon as the core is seen to be too large."""
    dtype, device = operator.layout.dtype, operator.layout.device
    subspace = _empty_subspace(operator)
    if _keeps_whole(operator):
        require_room(subspace.rank, dtype, device)
    else:
        with operator.tapes(PREPARATION) as tapes:
            for tape, _ in tapes:
                subspace.count(tape, keep=True)
                require_room(subspace.rank, dtype, device)
                subspace.collect()
                del tape
    count = eigh_bytes(subspace.rank, dtype)
    operator = operator.reserving(count, "The exact spectrum", "Use h.top(k).")
    with exact_arithmetic(device):
        basis = subspace.basis(dtype, device)
        operator, rest = _narrowed(operator, basis)
        generator = torch.Generator(device).manual_seed(0)
        probes = operator.zeros(rest.rank, PROBES).normal_(generator=generator)
        route = _from_matrix if _suits_dense(operator, rest) else _from_products
        core, images = route(operator, rest, probes)
        gap = wide_norm(images - core @ probes)
        require_finite(gap)
        return Factors(basis, core, gap.item() / PROBES**0.5)


def _narrowed(operator: Operator, basis: Basis) -> tuple[Operator, Basis]:
    """Move each lone factor ``I ⊗ A`` from the basis into its layer's inputs.

    The layer then has a narrower weight, and the rest of the read never sees the whole one.
    """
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
    """Whether a dense read gives the core sooner than products do, and has room."""
    layout = operator.layout
    if not operator.replays and basis.rank * operator.product_cost() < tuning.dense_planning_cost:
        return False
    count = (layout.size + basis.rank) * layout.size * layout.dtype.itemsize
    gains = tuning.dense_gain * basis.rank > layout.size
    fits = operator.budget.limit is None and allocation.fits(2 * count, layout.device)
    return basis.is_identity or (gains and fits)


def _from_matrix(operator: Operator, basis: Basis, probes: Tensor) -> tuple[Tensor, Tensor]:
    """The core from a dense read, and its product with the `probes` from separate products."""
    sink = empty_block(operator.layout, operator.layout, operator.pages)
    vectors = basis.expand(probes)
    images = torch.zeros_like(vectors)
    operator.fill(sink, (images, vectors))
    core = sink.matrix if basis.is_identity else basis.project(basis.project(sink.matrix).T)
    return core, basis.project(images)


def _from_products(operator: Operator, basis: Basis, probes: Tensor) -> tuple[Tensor, Tensor]:
    """The core, and its product with the `probes`, from a product with each basis vector."""
    heap.keep_temporaries_mapped()
    rank = basis.rank
    result = operator.zeros(rank, rank + PROBES)

    def add(products: Products, weight: float) -> None:
        progress.expect(products.total_cost(rank), result.dtype, result.device)
        for columns in progress.track(spans(0, rank + PROBES, products.chunk)):
            units = operator.zeros(rank, length(columns))
            units.diagonal(-columns.start).fill_(1)
            if (extra := min(columns.stop - rank, length(columns))) > 0:
                units[:, -extra:] = probes[:, columns.stop - rank - extra : columns.stop - rank]
            images = operator.zeros(basis.size, length(columns))
            products.add_product(images, basis.expand(units), weight)
            result[:, columns] += basis.project(images)

    with operator.tapes(all_reduce=AllReduce([result])) as tapes:
        for tape, weight in tapes:
            add(operator.products(tape), weight)
            del tape
    return result[:, :rank], result[:, rank:]


def _keeps_whole(operator: Operator) -> bool:
    """Whether the basis keeps every layer whole, since no rank sees the others' inputs."""
    return operator.ranks.size > 1


def _empty_subspace(operator: Operator) -> Subspace:
    places = {entry.number: place for entry, place in operator.layout.spans.items()}
    return Subspace(places, _keeps_whole(operator))


def _fits(rank: int, dtype: torch.dtype, device: torch.device) -> bool:
    return rank <= LARGEST_CORE and allocation.fits(eigh_bytes(rank, dtype), device)


def eigh_bytes(rank: int, dtype: torch.dtype) -> int:
    return CORES_IN_EIGH * rank**2 * dtype.itemsize


def require_room(rank: int, dtype: torch.dtype, device: torch.device) -> None:
    """Raise an `O2Error` unless the eigensolver can take a matrix of this size."""
    if reason := lack_of_room(rank, dtype, device):
        raise O2Error(reason)


def lack_of_room(rank: int, dtype: torch.dtype, device: torch.device) -> str:
    """Why the eigensolver cannot take a matrix of this size, with the remedy; empty if it can."""
    if _fits(rank, dtype, device):
        return ""
    limit = f"more than is free on {device}"
    if allocation.fits(eigh_bytes(rank, dtype), device):
        limit = f"and LAPACK takes at most {LARGEST_CORE:,} rows"
    return (
        f"The exact spectrum needs the eigenvectors of a matrix with at least {rank:,} rows. That "
        f"takes {format_bytes(eigh_bytes(rank, dtype))} of memory, {limit}. Use "
        "h.top(k) or h.density(), restrict the Hessian to fewer layers, or take a smaller "
        "batch."
    )

"""The exact factorisation ``H = U K Uᵀ``, in which the core `K` is often far smaller than `H`."""

from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.span import Span
from o2grad.backprop.tape import Tape, exact_arithmetic
from o2grad.curvature.layout import Layout
from o2grad.curvature.operator import Operator, empty_block
from o2grad.errors import O2Error
from o2grad.linalg import memory
from o2grad.linalg.basis import Basis
from o2grad.linalg.tiles import length, spans

# The core, its eigenvectors, and the workspace of LAPACK's divide and conquer.
CORES_IN_EIGH = 4
# The size of that workspace, 2 r² + 6 r + 1, must fit in a 32-bit integer.
LARGEST_CORE = 32_766
# A dense read costs about as much as a product with each of P divided by this many vectors.
DENSE_GAIN = 6
PROBES = 2


class TooLarge(O2Error):
    """The core's eigenvectors do not fit in memory."""


class Factors(NamedTuple):
    basis: Basis
    core: Tensor
    noise: float
    """How far `core` is from products with the Hessian, in the Frobenius norm."""

    def times(self, vectors: Tensor) -> Tensor:
        return self.basis.expand(self.core @ self.basis.project(vectors))


def find_span(operator: Operator) -> Span:
    """Refused as soon as its core is seen to be too large."""
    layout = operator.layout
    span = Span({entry.number: place for entry, place in layout.spans.items()})

    def add(tape: Tape, _: float) -> None:
        span.count(tape)
        _require_room(span.rank, layout)
        span.collect()

    operator.visit(add)
    return span


def factorise(operator: Operator, span: Span) -> Factors:
    layout = operator.layout
    with exact_arithmetic(layout.device):
        basis = span.basis(layout.dtype, layout.device)
        generator = torch.Generator(layout.device).manual_seed(0)
        probes = operator.zeros(basis.rank, PROBES).normal_(generator=generator)
        dense_bytes = (layout.size + basis.rank) * layout.size * layout.dtype.itemsize
        dense = basis.is_identity or (
            DENSE_GAIN * basis.rank > layout.size and memory.fits(2 * dense_bytes, layout.device)
        )
        core, images = (_from_matrix if dense else _from_products)(operator, basis, probes)
        gap = torch.linalg.vector_norm(images - core @ probes, dtype=torch.float64)
        return Factors(basis, core, gap.item() / PROBES**0.5)


def _from_matrix(operator: Operator, basis: Basis, probes: Tensor) -> tuple[Tensor, Tensor]:
    sink = empty_block(operator.layout, operator.layout)
    vectors = basis.expand(probes)
    images = torch.zeros_like(vectors)
    operator.fill(sink, lambda tape, s: operator.products(tape).add_product(images, vectors, s))
    core = sink.matrix if basis.is_identity else basis.project(basis.project(sink.matrix).T)
    return core, basis.project(images)


def _from_products(operator: Operator, basis: Basis, probes: Tensor) -> tuple[Tensor, Tensor]:
    memory.keep_temporaries_mapped()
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

    operator.visit(add)
    core = result[:, :rank]
    return core.add(core.T).mul_(0.5), result[:, rank:]


def _require_room(rank: int, layout: Layout) -> None:
    count = CORES_IN_EIGH * rank**2 * layout.dtype.itemsize
    if not memory.fits(count, layout.device):
        reason = f"more than is free on {layout.device}"
    elif rank > LARGEST_CORE:
        reason = f"and LAPACK takes at most {LARGEST_CORE:,} rows"
    else:
        return
    raise TooLarge(
        f"The exact spectrum needs the eigenvectors of a matrix with at least {rank:,} rows. That "
        f"takes {memory.format_bytes(count)} of memory, {reason}. Use h.top(k) or h.density(), "
        "restrict the Hessian to fewer layers, or take a smaller batch."
    )

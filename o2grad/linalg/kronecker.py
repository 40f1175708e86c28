"""Block-diagonal matrices whose blocks are Kronecker products, and their eigenvectors.

In shapes, `g` is a block's group, `r` its row and `c` its column. Vectors are the rows of a matrix.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.linalg import eigen, kernels
from o2grad.linalg.outer_sums import OuterSums

# How many of the last factors a new one is compared with, before it is decomposed.
_RECENT_FACTORS = 6

_Eigenpairs = tuple[Tensor | None, Tensor | None]


class Place(NamedTuple):
    """Some entries of a flat vector, as a strided array ``[g, r, ·, ·]``; `c` spans both dots."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def view(self, vectors: Tensor) -> Tensor:
        """These entries of each vector, as a view ``[vector, g, r, ·, ·]``."""
        outer, step = vectors.stride()
        strides = outer, *(step * stride for stride in self.strides)
        offset = vectors.storage_offset() + step * self.start
        return vectors.as_strided((len(vectors), *self.shape), strides, offset)


class Product(NamedTuple):
    """``rows ⊗ columns`` for each group of a `place`.

    A factor is ``[g, ·, ·]``, or ``[g, ·]`` if it is diagonal, or `None` for the identity.
    """

    place: Place
    rows: Tensor | None
    columns: Tensor | None

    def multiply(self, vectors: Tensor) -> None:
        """Replace this place's entries `X` of each vector by ``rows X columnsᵀ``."""
        view = self.place.view(vectors)
        x = view.flatten(3)
        if self.columns is not None:
            x = x * self.columns.unsqueeze(1) if self.columns.ndim == 2 else _times(x, self.columns)
        if self.rows is not None:
            x = x * self.rows.unsqueeze(2) if self.rows.ndim == 2 else _times(x.mT, self.rows).mT
        view.copy_(x.reshape(view.shape))


class Eigenbasis:
    """An orthogonal matrix `Q` of Kronecker `blocks`, which is the identity outside them.

    A vector's coordinates lie in the places of the entries that they come from.
    """

    def __init__(self, blocks: Sequence[Product]) -> None:
        self.blocks = [b for b in blocks if b.rows is not None or b.columns is not None]

    def project(self, vectors: Tensor) -> Tensor:
        """``Qᵀ v`` for each row `v`."""
        return multiplied([_transposed(block) for block in self.blocks], vectors)

    def expand(self, coordinates: Tensor) -> Tensor:
        """``Q c`` for each row `c`."""
        return multiplied(self.blocks, coordinates)

    def diagonal(self, values: Tensor) -> Tensor:
        """The diagonal of ``Q diag(values) Qᵀ``."""
        squares = [
            Product(place, *(q if q is None else q * q for q in qs)) for place, *qs in self.blocks
        ]
        return multiplied(squares, values[None])[0]

    def project_rows(self, parts: Mapping[int, OuterSums]) -> dict[int, OuterSums]:
        """`project` for rows in parts, each by its first entry. They stay factored if they can."""
        project = _LeftProjector()
        return {start: self._project_part(start, part, project) for start, part in parts.items()}

    def _project_part(self, start: int, rows: OuterSums, project: "_LeftProjector") -> OuterSums:
        own = [
            block._replace(place=block.place._replace(start=block.place.start - start))
            for block in self.blocks
            if start <= block.place.start < start + rows.size
        ]
        if not own:
            return rows
        place, left, right = own[0]
        channels, columns = rows.shape.channels, rows.shape.columns
        if rows.transposed:
            left, right, channels, columns = right, left, columns, channels
        is_matrix = place.shape[:2] == (1, channels) and place.strides[1] in (0, columns)
        if not (is_matrix and place.size == rows.size):
            entries = multiplied([*map(_transposed, own)], rows.entries(slice(0, rows.size)))
            return OuterSums.of_entries(entries.unflatten(0, rows.left.shape[:2]))
        return replace(
            rows,
            left=rows.left if left is None else project(rows.left, left),
            right=rows.right if right is None else _in_basis(rows.right, right),
        )


class _LeftProjector:
    """Projects left factors. It remembers the last, since a bias repeats that of its weight."""

    def __init__(self) -> None:
        self._last: tuple[Tensor, Tensor, Tensor] | None = None

    def __call__(self, left: Tensor, basis: Tensor) -> Tensor:
        if not (self._last and self._last[0] is basis and torch.equal(self._last[1], left)):
            self._last = basis, left, _in_basis(left.mT, basis).mT
        return self._last[2]


def decomposed(blocks: Iterable[Product]) -> Iterator[tuple[Product, Product]]:
    """Each block's eigenvectors, and its eigenvalues as diagonal factors."""
    # A bias repeats a factor of its weight, and attention's projections share one of theirs.
    recent = deque[tuple[Tensor, _Eigenpairs]](maxlen=_RECENT_FACTORS)

    def decompose(factor: Tensor | None) -> _Eigenpairs:
        if factor is None or factor.ndim == 2:
            return None, factor
        if factor.shape[1] == 1:
            return None, factor[:, 0]
        for earlier, found in recent:
            if torch.equal(earlier, factor):
                return found
        values, vectors = eigen.eigh(factor)
        found = vectors, values.clamp_(min=0)  # A sum of squares is negative only by rounding.
        recent.append((factor, found))
        return found

    for place, *factors in blocks:
        (rows, row_values), (columns, column_values) = map(decompose, factors)
        yield Product(place, rows, columns), Product(place, row_values, column_values)


def multiplied(blocks: Sequence[Product], vectors: Tensor) -> Tensor:
    """A copy of the `vectors` in which each block has multiplied its own entries."""
    result = vectors.clone(memory_format=torch.contiguous_format)
    for block in blocks:
        block.multiply(result)
    return result


def trace_of(factor: Tensor) -> Tensor:
    """Each group's trace of a factor."""
    return (factor if factor.ndim == 2 else factor.diagonal(0, 1, 2)).sum(1)


def _in_basis(vectors: Tensor, basis: Tensor) -> Tensor:
    """The coordinates of `vectors`, along their last axis, in the `basis` of a single group."""
    return kernels.mm(vectors.flatten(0, -2), basis[0]).view(vectors.shape)


def _times(x: Tensor, factor: Tensor) -> Tensor:
    """``x[v, g] @ factor[g]ᵀ``, as one product for each group."""
    tall = x.transpose(0, 1)
    return kernels.bmm(tall.flatten(1, 2), factor.mT).view(tall.shape).transpose(0, 1)


def _transposed(block: Product) -> Product:
    return Product(block.place, *(None if q is None else q.mT for q in block[1:]))

"""What softmax and standardisation share: they mix entries only within *fibres*.

A fibre is a set of entries that differ only along the mixed axes, such as one sample's logits.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.linalg import seed_minor
from o2grad.linalg.seed_minor import is_seed_minor
from o2grad.operations.operation import Operation, Seeded, Shape
from o2grad.tuning import tuning


class LowRank(NamedTuple):
    """The symmetric map ``v ↦ diagonal · v + Σ_i left[i] · sum(right[i] · v)`` in each fibre."""

    diagonal: Tensor
    left: Sequence[Tensor]
    right: Sequence[Tensor]


class Mixing(Operation):
    """An operation on a value of `shape` that, reshaped to `view`, is mixed along `axes`.

    Subclasses give its derivatives as formulas on seeded views. It applies them in one of three
    ways: as a matrix for each fibre if those are short, as low-rank factors in the seed-minor
    order, or as they are. `bind` keeps `delta`, and `gradient`, which is ``f'ᵀ δ``.
    """

    curved = True

    def __init__(self, shape: Shape, view: Shape, axes: tuple[int, ...]) -> None:
        self._shape, self._view = shape, view
        self._axes = tuple(axis - len(view) for axis in axes)
        self._ends = tuple(range(-len(axes), 0))
        """Where `_axes` go when the fibres are moved last, which gives the shape `_moved`."""
        kept = [size for axis, size in enumerate(view) if axis not in axes]
        self._moved = (*kept, *(view[axis] for axis in axes))
        self._width, entries = math.prod(view[axis] for axis in axes), math.prod(view)
        self._matrices_fit = (
            self._axes == (-1,) and self._width * entries <= tuning.fibre_matrix_entries
        )
        self.independent_parts = math.prod(view[: min(axes)])
        self.extra_flops = 64 * entries

    @abstractmethod
    def forward(self, tangent: Tensor) -> Tensor:
        """``f' ẋ``"""

    def transpose(self, cotangent: Tensor) -> Tensor:
        """``f'ᵀ δ̇``. By default the Jacobian is symmetric."""
        return self.forward(cotangent)

    @abstractmethod
    def hvp(self, tangent: Tensor) -> Tensor:
        """The Hessian-vector product ``(δ · f'') ẋ``."""

    def transpose_plus_hvp(self, cotangent: Tensor, tangent: Tensor) -> Tensor:
        return self.transpose(cotangent).add_(self.hvp(tangent))

    def low_rank(self) -> tuple[LowRank, LowRank] | None:
        """`forward` and `hvp` as `LowRank`, if they are. The second `left` extends the first."""
        return None

    def sum(self, values: Tensor) -> Tensor:
        """The sum over each fibre."""
        return seed_minor.add_up(values, self._axes, keepdim=True)

    def bind(self, deltas: Seeded, wanted: Sequence[bool]) -> Seeded:
        assert deltas[0] is not None
        self.delta = deltas[0].reshape(1, *self._view)
        self.gradient = self.transpose(self.delta)
        return [self.gradient.reshape(1, *self._shape)]

    def push(self, tangents: Seeded) -> Seeded:
        (tangent,) = tangents
        assert tangent is not None
        if self._uses_matrices(tangent):
            return [self._by_matrices([(tangent, self._jacobians)])]
        if is_seed_minor(tangent) and self._factors:
            return [self._by_factors([(tangent, self._factors[0])])]
        result = self.forward(seed_minor.reshape(tangent, self._view))
        return [seed_minor.reshape(result, self._shape)]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        (cotangent,), (tangent,) = cotangents, tangents
        given = [seeded for seeded in (cotangent, tangent) if seeded is not None]
        if self._uses_matrices(given[0]):
            terms = [] if cotangent is None else [(cotangent, self._jacobians.mT)]
            terms += [] if tangent is None else [(tangent, self._hessians)]
            return [self._by_matrices(terms)]
        if is_seed_minor(given[0]) and self._factors:
            pairs = zip((cotangent, tangent), self._factors, strict=True)
            return [self._by_factors([(s, factors) for s, factors in pairs if s is not None])]
        views = [seed_minor.reshape(seeded, self._view) for seeded in given]
        if len(views) == 2:
            result = self.transpose_plus_hvp(*views)
        else:
            result = self.hvp(views[0]) if cotangent is None else self.transpose(views[0])
        return [seed_minor.reshape(result, self._shape)]

    def _uses_matrices(self, seeded: Tensor) -> bool:
        limit = tuning.fibre_matrix_width * (
            tuning.fibre_matrix_seed_minor_share if is_seed_minor(seeded) else 1
        )
        return self._matrices_fit and self._width <= limit and len(seeded) > 1

    def to_columns(self, seeded: Tensor) -> Tensor:
        """A seeded value as ``[fibre, entry, seed]``."""
        if self._axes != self._ends:
            seeded = seed_minor.reshape(seeded, self._view).movedim(self._axes, self._ends)
        return seed_minor.reshape(seeded, (-1, self._width)).permute(1, 2, 0)

    def from_columns(self, columns: Tensor) -> Tensor:
        """The inverse of `to_columns`."""
        seeded = columns.permute(2, 0, 1)
        if self._axes != self._ends:
            seeded = seed_minor.reshape(seeded, self._moved).movedim(self._ends, self._axes)
        return seed_minor.reshape(seeded, self._shape)

    def _by_matrices(self, terms: list[tuple[Tensor, Tensor]]) -> Tensor:
        """The sum of seeded values, each times its matrices ``[fibre, entry, entry]``."""
        pairs = [(matrices, self.to_columns(seeded)) for seeded, matrices in terms]
        if not (seeds_innermost := is_seed_minor(terms[0][0])):
            pairs = [(columns.mT, matrices.mT) for matrices, columns in pairs]
        result = torch.bmm(*pairs[0])
        for pair in pairs[1:]:
            result.baddbmm_(*pair)
        return self.from_columns(result if seeds_innermost else result.mT)

    def _by_factors(self, terms: list[tuple[Tensor, tuple[Tensor, ...]]]) -> Tensor:
        """The sum of seed-minor values, each times its low-rank map from `_factors`."""
        seeded, (diagonal, left, right) = terms.pop()
        columns = self.to_columns(seeded)
        result, sums = columns * diagonal, torch.bmm(right, columns)
        for seeded, (diagonal, _, right) in terms:
            columns = self.to_columns(seeded)
            result.addcmul_(columns, diagonal)
            sums[:, : right.shape[1]] += torch.bmm(right, columns)
        return self.from_columns(result.baddbmm_(left, sums))

    def _units(self) -> Tensor:
        """One seed for each entry of a fibre, placed in all fibres at once."""
        identity = torch.eye(self._width, dtype=self.delta.dtype, device=self.delta.device)
        return identity.view(self._width, *[1] * (len(self._view) - 1), -1).expand(-1, *self._view)

    @cached_property
    def _jacobians(self) -> Tensor:
        return self.to_columns(self.forward(self._units())).mT.contiguous().mT

    @cached_property
    def _hessians(self) -> Tensor:
        return self.to_columns(self.hvp(self._units())).mT.contiguous().mT

    @cached_property
    def _factors(self) -> list[tuple[Tensor, ...]]:
        """Each of the `low_rank` maps as tensors for batched products, or none.

        They are the diagonal ``[fibre, entry, 1]``, the left factors ``[fibre, entry, rank]``, and
        the right ones ``[fibre, rank, entry]``.
        """

        def stacked(values: Sequence[Tensor]) -> Tensor:
            seeded = torch.cat([value.expand(1, *self._view) for value in values])
            return self.to_columns(seeded).contiguous()

        return [
            (stacked([diagonal]), stacked(left), stacked(right).mT.contiguous())
            for diagonal, left, right in self.low_rank() or ()
        ]

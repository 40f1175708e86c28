"""Batch normalisation fused with its gain, its shift and a ReLU, to save passes over memory.

No rule makes this operation. The plan of a dense read puts it in place of its parts.
"""

import weakref
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.operations.normalise import Standardise
from o2grad.operations.operation import Operation, Seeded
from o2grad.operations.scale import Scale


class _ChannelFactors(NamedTuple):
    """Tensors ``[channel, ·, ·]``, in the symbols of `BatchNorm` and `Standardise`."""

    basis: Tensor
    """The columns ``1, y, P δ``."""
    basis_t: Tensor
    """The transpose of `basis`, as `gated_t` is of `gated`."""
    gated: Tensor
    """The columns ``m, m y``."""
    gated_t: Tensor
    slope: Tensor
    """``m w r``, the diagonal of the Jacobian."""
    curvature: Tensor
    """The diagonal of the curvature."""
    of_gated: Tensor
    """The number ``-w r / entries``, which scales the Jacobian's low-rank part."""
    of_basis: Tensor
    """The 3 × 3 matrix `M` in the curvature's low-rank part ``basis M basisᵀ``."""


class BatchNorm(Operation):
    """``m (w y + b)``, where `y` is the standardised input and `m` the slope of the `gates`.

    The gates are pointwise operations without curvature, such as ReLU and dropout. In each channel,
    every derivative is a diagonal plus a matrix of rank three at most.

    The first input is the value to standardise. The second stands for the gain and shift: it is the
    *line* ``w y + b`` at ``y = 1`` and at ``y = 0``, with the shape ``[2, channel]``.
    """

    COPIES = 11
    """How many tensors of its input's size it keeps, for the plan's budget."""
    couples_samples = True

    def __init__(self, standardise: Standardise, scale: Scale, gates: Sequence[Operation]) -> None:
        self._standardise, self._scale, self._gates = standardise, scale, gates
        self.curved, self.extra_flops = standardise.curved, standardise.extra_flops
        self._latest: tuple[weakref.ref[Tensor], Tensor] | None = None
        """The latest tangent, with its `_moments`."""

    def push(self, tangents: Seeded) -> Seeded:
        (tangent, line), factors = tangents, self._factors
        if tangent is None:
            assert line is not None
            return [self._combine([], factors.gated, _coefficients(line))]
        columns = self._standardise.to_columns(tangent)
        sums = self._moments(tangent, columns)[:, :2] * factors.of_gated
        if line is not None:
            sums += _coefficients(line)
        return [self._combine([(columns, factors.slope)], factors.gated, sums)]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        (cotangent,), (tangent, line), factors = cotangents, tangents, self._factors
        seeds = next(len(seeded) for seeded in (cotangent, *tangents) if seeded is not None)
        sums = factors.basis.new_zeros(len(factors.basis), 3, seeds)
        by_line = sums.new_zeros(len(sums), 2, seeds)
        # `sums` gathers the coefficients of the basis, and `by_line` the cotangents of b and w.
        terms = []
        if cotangent is not None:
            terms.append((self._standardise.to_columns(cotangent), factors.slope))
            by_line = torch.bmm(factors.gated_t, terms[-1][0])
            sums[:, :2] = by_line * factors.of_gated
        if tangent is not None:
            terms.append((self._standardise.to_columns(tangent), factors.curvature))
            moments = self._moments(tangent, terms[-1][0])
            sums.baddbmm_(factors.of_basis, moments)
            by_line[:, 1] += moments[:, 2]
        if line is not None:
            sums[:, 2] += _coefficients(line)[:, 1]
        # The transpose of `_coefficients`.
        shift, gain = by_line.unbind(1)
        results = [None, torch.stack([gain, shift - gain]).permute(2, 0, 1)]
        if wanted[0]:
            results[0] = self._combine(terms, factors.basis, sums)
        return results

    def _moments(self, tangent: Tensor, columns: Tensor) -> Tensor:
        """``basisᵀ @ columns`` for a tangent, which its push and its pull both need."""
        if self._latest is None or self._latest[0]() is not tangent:
            self._latest = weakref.ref(tangent), torch.bmm(self._factors.basis_t, columns)
        return self._latest[1]

    def _combine(self, terms: list[tuple[Tensor, Tensor]], basis: Tensor, sums: Tensor) -> Tensor:
        """The entrywise products of the `terms`, plus ``basis @ sums``."""
        if not terms:
            return self._standardise.from_columns(torch.bmm(basis, sums))
        result = torch.mul(*terms[0])
        for term in terms[1:]:
            result.addcmul_(*term)
        return self._standardise.from_columns(result.baddbmm_(basis, sums))

    @cached_property
    def _factors(self) -> _ChannelFactors:
        standardise, delta = self._standardise, self._scale.delta
        gate: Tensor | None = torch.ones_like(delta)
        for operation in self._gates:
            (gate,) = operation.push([gate])
        assert gate is not None
        y, m = standardise.to_columns(standardise.y[None]), standardise.to_columns(gate)
        p_delta = standardise.to_columns(
            standardise.forward(delta.reshape(1, *standardise.y.shape))
        )
        gain, r, stretch = (
            v.reshape(-1, 1, 1) for v in (self._scale.weight, standardise.r, standardise.stretch)
        )
        basis = torch.cat([torch.ones_like(y), y, p_delta], 2).contiguous()
        gated = (basis[..., :2] * m).contiguous()
        mean, zero = -r / y.shape[1], torch.zeros_like(r)
        of_basis = torch.cat([stretch, zero, zero, zero, stretch, gain, zero, gain, zero], 1)
        return _ChannelFactors(
            *(basis, basis.mT.contiguous(), gated, gated.mT.contiguous()),
            *(m * gain * r, r * stretch, mean * gain, (mean * of_basis).view(-1, 3, 3)),
        )


def _coefficients(line: Tensor) -> Tensor:
    """The tangents of `b` and `w` as ``[channel, 2, seed]``, from that of the line."""
    at_one, at_zero = line.permute(1, 2, 0)
    return torch.stack([at_zero, at_one - at_zero], 1)

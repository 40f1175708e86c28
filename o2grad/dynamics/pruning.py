"""Directions to remove from a gradient, and which parameters their rows belong to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from o2grad.capture.record import wrapped_nets
from o2grad.curvature.arguments import describe
from o2grad.curvature.factors import Factors
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.spectrum import Spectrum, decompose, without_noise
from o2grad.errors import O2Error
from o2grad.linalg.basis import Basis, Whole
from o2grad.linalg.eigen import all_finite
from o2grad.state.snapshot import trainable


class Pruning(NamedTuple):
    """The orthonormal directions ``V = basis @ coordinates``, with rows from `parameters`."""

    parameters: list[Tensor]
    basis: Basis
    coordinates: Tensor
    share: float

    def remove(self, vectors: Tensor, replacement: Tensor | float = 0.0) -> None:
        """``vectors += V (replacement − share · Vᵀ vectors)``, in the dtype of `vectors`."""
        basis, coordinates = self.basis.to(vectors.dtype), self.coordinates.to(vectors)
        weights = replacement - self.share * (coordinates.T @ basis.project(vectors))
        basis.add_expanded(vectors, coordinates @ weights)


def identity(size: int) -> Basis:
    return Basis(size, [Whole(0, size)])


def spectrum_of(hessian: Any, dtype: torch.dtype | None = None) -> Spectrum:
    """Of a `Hessian`, a `Spectrum`, or a matrix that is at best as precise as `dtype`."""
    if isinstance(hessian, Hessian):
        return hessian.eigh()
    if isinstance(hessian, Spectrum):
        return hessian
    square = isinstance(hessian, Tensor) and hessian.ndim == 2 and len(set(hessian.shape)) == 1
    if not (square and hessian.is_floating_point() and hessian.numel()):
        raise O2Error(
            f"Expected a Hessian, a Spectrum or a square matrix, not {describe(hessian)}. Pass "
            "model.hessian()."
        )
    matrix = hessian.detach().to_dense()
    if dtype is not None and torch.float32.itemsize <= dtype.itemsize < matrix.dtype.itemsize:
        matrix = matrix.to(dtype)
    slack = torch.finfo(matrix.dtype).eps ** 0.5 * matrix.abs().max()
    if not all_finite(matrix) or (matrix - matrix.T).abs().max() > slack:
        raise O2Error(
            "The matrix is not symmetric, or has NaN or infinite entries, so it is no Hessian. "
            "Pass model.hessian() or model.get_hessian()."
        )
    return without_noise(decompose(Factors(identity(len(matrix)), matrix, 0.0)))


def in_model_order(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Parameter groups may list parameters in another order than a Hessian's rows have."""
    wanted = set(map(id, parameters))
    orders = [[p for p in named.values() if id(p) in wanted] for named in _models(parameters)]
    return next((order for order in orders if len(order) == len(wanted)), list(parameters))


def matched(hessian: Hessian, parameters: Sequence[Tensor]) -> tuple[Hessian, list[Tensor]]:
    """The part of `hessian` that is by some of `parameters`, and those in its order."""
    entries, wanted = hessian._layout.entries, set(map(id, parameters))
    for named in _models(parameters):
        if all(e.name in named and named[e.name].shape == e.shape for e in entries):
            names = [entry.name for entry in entries if id(named[entry.name]) in wanted]
            if names:
                part = hessian if len(names) == len(entries) else hessian.restrict(*names)
                return part, [named[name] for name in names]
    if [entry.shape for entry in entries] != [parameter.shape for parameter in parameters]:
        raise O2Error(
            f"{hessian} is not by this optimizer's parameters. Take it from the O2Model that has "
            "them."
        )
    return hessian, list(parameters)


def _models(parameters: Sequence[Tensor]) -> list[dict[str, Tensor]]:
    """The trainable parameters of each `O2Model` that has any of these, the closest match first."""
    wanted = set(map(id, parameters))
    models = [trainable(net) for net in list(wrapped_nets)]
    related = [named for named in models if not wanted.isdisjoint(map(id, named.values()))]
    return sorted(related, key=lambda named: len(wanted ^ set(map(id, named.values()))))

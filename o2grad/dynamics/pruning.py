"""Directions to remove from a gradient, and which parameters their rows belong to."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from o2grad.capture.record import wrapped_nets
from o2grad.curvature.hessian import Hessian
from o2grad.errors import O2Error
from o2grad.linalg.basis import Basis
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

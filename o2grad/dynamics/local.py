"""The growth of perturbations in a single step of SGD."""

import torch
from torch import Tensor

from o2grad.curvature.arguments import finite
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.spectrum import Spectrum
from o2grad.dynamics.pruning import spectrum_of


def local_exponents(hessian: Hessian | Spectrum | Tensor, lr: float) -> Tensor:
    """``log |1 − lr λ|`` for all P eigenvalues, descending, in float64. Chaotic ones are positive.

    >>> local_exponents(torch.diag(torch.tensor([-1.0, 0.0, 1.0])), 0.5).exp().tolist()
    [1.5, 1.0, 0.5]
    """
    rate, spectrum = finite(lr, "lr", 0), spectrum_of(hessian)
    change = -rate * spectrum.values.double()
    logs = torch.where(change > -1, change, -2 - change).log1p()
    return torch.cat([logs, logs.new_zeros(spectrum.nullity)]).sort(descending=True).values

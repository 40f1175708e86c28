"""Stochastic Lanczos quadrature (Ubaru, Chen and Saad, 2017)."""

import torch
from torch import Tensor

from o2grad.linalg import eigen
from o2grad.linalg.krylov import Times, inverse, lanczos_step, norms
from o2grad.linalg.wide import widened
from o2grad.timing import progress


def gauss_rules(times: Times, probes: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The Gauss quadrature of the spectral measure of each row of `probes`, from `steps` products.

    It returns nodes and weights, both ``[probe, step]``. Lanczos vectors that lose orthogonality
    only repeat a node and share its weight, so there is no reorthogonalisation.
    """
    vector = probes * inverse(norms(probes))
    previous, beta = torch.zeros_like(vector), vector.new_zeros(len(vector), 1)
    alphas, betas = [], []
    for _ in progress.track(range(steps)):
        alpha, beta, following = lanczos_step(times, vector, previous, beta)
        previous, vector = vector, following
        alphas.append(alpha)
        betas.append(beta)
    beside = widened(torch.cat(betas, 1)[:, :-1]).diag_embed(1)
    nodes, vectors = eigen.eigh(widened(torch.cat(alphas, 1)).diag_embed() + beside + beside.mT)
    return nodes.to(probes), vectors[:, 0].square().to(probes)

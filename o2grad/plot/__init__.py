"""Plots of Hessians, spectra and training dynamics.

Each takes a matplotlib `Axes` as `ax`, or makes one, and returns it. They need matplotlib, which
the ``plot`` extra installs.
"""

from o2grad.plot.curvature import density, hessian, spectrum, traces
from o2grad.plot.dynamics import (
    distance_fit,
    exponent_history,
    exponents,
    local_exponents,
    subspace_similarity,
    twin_distances,
)
from o2grad.plot.training import landscape, monitor

__all__ = [
    "density",
    "distance_fit",
    "exponent_history",
    "exponents",
    "hessian",
    "landscape",
    "local_exponents",
    "monitor",
    "spectrum",
    "subspace_similarity",
    "traces",
    "twin_distances",
]

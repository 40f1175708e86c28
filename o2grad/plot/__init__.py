"""Plots, with matplotlib as an optional extra. Each takes an `Axes` and returns it."""

from o2grad.plot.curvature import density, hessian, spectrum

__all__ = [
    "density",
    "hessian",
    "spectrum",
]

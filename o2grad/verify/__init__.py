"""Comparing a Hessian with finite differences, which finds what no rule can."""

from o2grad.verify.comparison import check

__all__ = ["check"]

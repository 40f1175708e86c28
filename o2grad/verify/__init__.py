"""`check`, which compares a Hessian with finite differences to find faults in the user's code."""

from o2grad.verify.comparison import check

__all__ = ["check"]

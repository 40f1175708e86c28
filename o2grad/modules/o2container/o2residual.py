"""The path from which the paper's O2Grad imports `Residual`."""

from o2grad.modules.containers import Residual

__all__ = ["Residual"]

"""The path from which the paper's O2Grad imports `Reshape`."""

from o2grad.modules.containers import Reshape

__all__ = ["Reshape"]

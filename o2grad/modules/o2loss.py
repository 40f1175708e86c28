"""The path from which the paper's O2Grad imports `O2Loss`."""

from o2grad.capture.loss import O2Loss

__all__ = ["O2Loss"]

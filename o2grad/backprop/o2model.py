"""The path from which the paper's O2Grad imports `O2Model`."""

from o2grad.model import O2Model

__all__ = ["O2Model"]

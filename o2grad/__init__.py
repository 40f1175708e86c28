"""Exact Hessians of PyTorch models by second-order backpropagation.

The public interface is what this package and its subpackages list in `__all__`.
"""

from o2grad import plot
from o2grad.backprop import o2model  # noqa: F401 (the paper's path)
from o2grad.capture.loss import O2Loss
from o2grad.checkpointing.module import recompute
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.spectrum import Spectrum
from o2grad.dynamics import CGD, Lyapunov, game_jacobian
from o2grad.errors import O2Error
from o2grad.linalg import twin_matmul
from o2grad.model import O2Model
from o2grad.modules.containers import Reshape, Residual
from o2grad.modules.custom import O2Module
from o2grad.modules.o2layer import o2reshape  # noqa: F401 (the paper's path)
from o2grad.verify import check

__version__ = "0.1.0"
__all__ = [
    "CGD",
    "Hessian",
    "Lyapunov",
    "O2Error",
    "O2Loss",
    "O2Model",
    "O2Module",
    "Reshape",
    "Residual",
    "Spectrum",
    "check",
    "game_jacobian",
    "plot",
    "recompute",
    "twin_matmul",
]

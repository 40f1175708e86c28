"""Exact Hessians of PyTorch models, by second-order backpropagation.

Wrap a net in an `O2Model`, compute the loss with its criterion, call ``backward()``, and read:

>>> import torch
>>> from torch import nn
>>> net = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))
>>> model = O2Model(net, nn.CrossEntropyLoss())
>>> x, y = torch.randn(8, 4), torch.randint(3, (8,))
>>> model.criterion(model(x), y).backward()
>>> h = model.hessian()  # It computes only what is asked of it.
>>> h.to_dense().shape, h.block("2").shape, h.eigvalsh().shape
(torch.Size([43, 43]), torch.Size([18, 18]), torch.Size([43]))

Each of these has its own ``help()``:

    O2Model            Wraps a net, and gives the Hessian of its last backward or over a dataset.
    Hessian            The matrix, blocks, diagonal, products, eigenvalues and linear solves.
    Spectrum           All eigenpairs, and functions of the Hessian.
    SampleGradients    Each sample's gradient: norms, inner products and weighted sums.
    Kronecker          The approximations KFAC and EKFAC.
    Posterior          The Laplace approximation: evidence, predictive variances and samples.
    influence          How much each training sample affects a loss.
    check              Compares a model's Hessian with finite differences.
    recompute          Makes a module store fewer activations, at second order too.
    GaussNewton        The Levenberg-Marquardt optimizer, as for a physics-informed net.
    Monitor            The sharpness during training, beside the optimizer's stability threshold.
    Lyapunov           The Lyapunov exponents of a training run.
    TangentMap         The derivative of a whole run, and its top exponents at any size.
    CGD                SGD without the gradient's chaotic components.
    game_jacobian      The Jacobian of several players' gradients, as in a GAN.
    dynamics           More on training as a dynamical system.
    plot               Plots of Hessians, spectra and exponents.
    Residual, Reshape  Modules for writing a net as one `nn.Sequential`.
    O2Module           Makes the Hessian of a custom layer fast.
    O2Loss             The type of ``model.criterion``.
    twin_matmul        The product ``Aᵀ B C``.
    O2Error            Every error that is raised on purpose.

The public interface is what `__all__` lists here, and in `dynamics`, `plot` and `linalg`.
"""

from o2grad import plot
from o2grad.backprop import o2model  # noqa: F401 (the paper's path)
from o2grad.capture.loss import O2Loss
from o2grad.checkpointing.module import recompute
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.kronecker import Kronecker
from o2grad.curvature.sample_gradients import SampleGradients
from o2grad.curvature.spectrum import Spectrum
from o2grad.dynamics import CGD, Lyapunov, Monitor, TangentMap, game_jacobian
from o2grad.errors import O2Error
from o2grad.inference.gauss_newton import GaussNewton
from o2grad.inference.influence import influence
from o2grad.inference.posterior import Posterior
from o2grad.linalg import twin_matmul
from o2grad.model import O2Model
from o2grad.modules.containers import Reshape, Residual
from o2grad.modules.custom import O2Module
from o2grad.modules.o2layer import o2reshape  # noqa: F401 (the paper's path)
from o2grad.verify import check

__version__ = "0.2.0"
__all__ = [
    "CGD",
    "GaussNewton",
    "Hessian",
    "Kronecker",
    "Lyapunov",
    "Monitor",
    "O2Error",
    "O2Loss",
    "O2Model",
    "O2Module",
    "Posterior",
    "Reshape",
    "Residual",
    "SampleGradients",
    "Spectrum",
    "TangentMap",
    "check",
    "game_jacobian",
    "influence",
    "plot",
    "recompute",
    "twin_matmul",
]

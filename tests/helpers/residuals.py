"""Losses that differentiate the net, and have several groups of samples."""

import torch
from torch import nn

from tests.helpers.jacobians import jacobian


def field(width=8, outputs=1):
    """A net on the plane."""
    first, second = nn.Linear(2, width), nn.Linear(width, width)
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), nn.Linear(width, outputs))


def slope(values, x):
    return torch.autograd.grad(values.sum(), x, create_graph=True)[0]


def laplacian(values, x):
    first = slope(values, x)
    return sum(slope(first[:, i], x)[:, i] for i in range(2))


def heat(model, inside):
    """The residual of ``Δu = u − sin x``, with a column for each output."""
    x = inside.clone().requires_grad_()
    return torch.stack([laplacian(u, x) - u + x[:, 0].sin() for u in model(x).unbind(1)], 1)


def mean_square(model, residuals):
    return model.criterion(residuals, torch.zeros_like(residuals))


def least_squares(net, *weighted):
    """The Gauss-Newton matrix and the gradient of ``Σ weight · mean(r²)``, from Jacobians."""
    parameters = [p for p in net.parameters() if p.requires_grad]
    residuals = torch.cat([(2 * w / r.numel()) ** 0.5 * r.flatten() for w, r in weighted])
    rows = jacobian(residuals, parameters)
    return rows.T @ rows, rows.T @ residuals.detach()

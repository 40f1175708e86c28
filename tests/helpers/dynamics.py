"""Small systems, and the Jacobian of a whole training run by central differences."""

import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from o2grad import O2Model


class Point(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = nn.Parameter(torch.as_tensor(value).clone())


def quadratic(values, at_rest=False):
    """A model, its loss, and the eigenvectors of a constant Hessian with these eigenvalues."""
    vectors = torch.linalg.qr(torch.randn(len(values), len(values))).Q.to(values)
    matrix = vectors * values @ vectors.T
    model = O2Model(Point(torch.zeros_like(values) if at_rest else torch.randn_like(values)))
    x = model.module.value
    return model, lambda: (x * (matrix @ x)).sum() / 2, vectors


def descend(model, optimizer, loss, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model.watch(loss()).backward()
        optimizer.step()


def classifier(activation=nn.Tanh, widths=(2, 3, 2)):
    torch.manual_seed(1)
    first, hidden, last = widths
    net = nn.Sequential(nn.Linear(first, hidden), activation(), nn.Linear(hidden, last))
    return O2Model(net, nn.CrossEntropyLoss())


def loss_at(model, step):
    generator = torch.Generator(torch.get_default_device()).manual_seed(step)
    first, *_, last = model.module
    x = torch.randn(5, first.in_features, generator=generator).to(first.weight)
    return model.criterion(model(x), torch.randint(last.out_features, (5,), generator=generator))


def train(model, optimizer, steps=range(6)):
    for step in steps:
        optimizer.zero_grad()
        loss_at(model, step).backward()
        optimizer.step()


def position(models):
    return parameters_to_vector(nn.ModuleList(models).parameters()).detach()


def run_jacobian(build, loop, step=1e-6):
    """`build()` gives lists of models and optimizers, and `loop` trains them."""

    def end(shift):
        models, optimizers = build()
        parameters = list(nn.ModuleList(models).parameters())
        for p, part in zip(parameters, shift.split([p.numel() for p in parameters]), strict=True):
            p.data += part.view_as(p)
        for model in models:
            model.disable_o2backprop()
        loop(*models, *optimizers)
        return position(models)

    shifts = step * torch.eye(len(position(build()[0])))
    return torch.stack([end(shift) - end(-shift) for shift in shifts], 1) / (2 * step)


def tangent_map(run):
    gains = (run.exponents() * run.steps).exp()
    return run.directions("now") * gains @ run.directions("start").T

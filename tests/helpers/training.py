"""A small model with its reference Hessian, for the tests of training habits."""

import torch
import torch.nn.functional as F
from torch import nn

from o2grad import O2Model
from tests.helpers.oracle import loop_hessian
from tests.helpers.zoo import mlp


def setting(dtype=torch.float64):
    net = mlp(nn.LayerNorm(4), nn.Tanh())
    x, y = torch.randn(6, 3), torch.randn(6, 2)
    expected = loop_hessian(lambda: F.mse_loss(net(x), y), net)
    return O2Model(net, nn.MSELoss()).to(dtype), x.to(dtype), y.to(dtype), expected


def new_scaler(**options):
    return torch.amp.GradScaler(torch.get_default_device().type, **options)

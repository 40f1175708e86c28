"""Losses that differentiate the net by its input, and so call each weight many times."""

import pytest
import torch
from torch import nn

from o2grad import O2Model
from tests.helpers.oracle import assert_every_read_exact, assert_exact, loop_hessian
from tests.helpers.tapes import generic_parameters, plan_of
from tests.helpers.zoo import shake


def laplacian(net, points):
    x = points.clone().requires_grad_()
    (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    return sum(
        torch.autograd.grad(slope[:, i].sum(), x, create_graph=True)[0][:, i] for i in range(2)
    )


def physics_informed(width, combine):
    layers = nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, width), nn.Sigmoid(), nn.Linear(width, 1)
    inside, edge = torch.randn(4, 2), torch.randn(3, 2)

    def loss(net):
        return combine(torch.cat([laplacian(net, inside) + 1, net(edge)[:, 0]]))

    return shake(nn.Sequential(*layers)), loss


COMBINATIONS = {
    "apart": lambda residuals: residuals.square().mean(),
    "one link between the batches": lambda r: r.square().mean() + r[0] * r[-1],
}


@pytest.mark.parametrize("name", COMBINATIONS)
def test_every_route_is_exact(name, every_strategy):
    turn = list(COMBINATIONS).index(name)
    net, loss = physics_informed(2 + turn, COMBINATIONS[name])
    expected, model = loop_hessian(lambda: loss(net), net), O2Model(net)
    model.watch(loss(model)).backward()
    for _ in every_strategy(turn=turn, tile_entries=200):
        assert_every_read_exact(model, expected)
        assert_exact(model.hessian().block("0", "2"), expected[:9, 9 : 9 + 4 * (2 + turn)])
    assert not generic_parameters(loss(net), net)


def test_each_batch_is_seeded_per_sample(tune):
    tune(output_seeds=True, unlinking_factor=0)
    net, loss = physics_informed(3, COMBINATIONS["apart"])
    assert {row.samples.number for row in plan_of(loss(net), net).block_rows} == {3, 4}

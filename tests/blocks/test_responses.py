"""Block rows that share one sweep."""

import pytest
import torch
from torch import nn

from o2grad import O2Model
from o2grad.backprop.sweep import Sweep
from tests.helpers.oracle import assert_exact, loop_hessian
from tests.helpers.zoo import shake


class Branches(nn.Module):
    """The seeds of one branch do not reach the other's output."""

    def __init__(self):
        super().__init__()
        self.left, self.right, self.head = nn.Linear(3, 4), nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.left(x).tanh() * self.right(x).sigmoid())


def chain():
    hidden = (layer for _ in range(4) for layer in (nn.Linear(3, 3), nn.Tanh()))
    return nn.Sequential(*hidden, nn.LayerNorm(3), nn.Linear(3, 2))


@pytest.mark.parametrize("output_seeds", [False, True])
@pytest.mark.parametrize(("build", "sweeps"), [(chain, 1), (Branches, 2)])
def test_rows_ride_along_where_a_sweep_covers_them(build, sweeps, output_seeds, tune, monkeypatch):
    tune(output_seeds=output_seeds, curvature_seeds=False, seed_minor_least_seeds=10**9)
    net, x = shake(build()), torch.randn(5, 3)
    expected, model = loop_hessian(lambda: net(x).square().sum(), net), O2Model(net)
    model.watch(model(x).square().sum()).backward()
    h, run, counted = model.hessian(), Sweep.run, []

    def counting(sweep, *values, **options):
        counted.append("seeds_innermost" in options)  # The independence probe does not pass it.
        return run(sweep, *values, **options)

    monkeypatch.setattr(Sweep, "run", counting)
    assert_exact(h.to_dense(), expected)
    assert sum(counted) == sweeps

"""The estimators, on systems whose exponents are known."""

import math
import warnings

import mpmath
import pytest
import torch

from o2grad import Lyapunov, O2Model
from o2grad.dynamics import graded
from o2grad.dynamics.estimators import GrowthRates, WholeMap
from o2grad.dynamics.updates import THETA
from tests.helpers.dynamics import Point, descend, quadratic


def test_quadratic_far_beyond_the_range_of_float64():
    values = torch.linspace(-0.02, 1.9, 30)
    model, loss, vectors = quadratic(values, at_rest=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    run = Lyapunov(model, optimizer, k="all")
    descend(model, optimizer, loss, 300)
    torch.testing.assert_close(run.exponents(), (1 - 0.5 * values).log(), rtol=0, atol=1e-10)
    for at in ("now", "start"):
        torch.testing.assert_close((run.directions(at).T @ vectors).abs(), torch.eye(30))


def test_a_training_loop_that_overflows_and_underflows_float64():
    """Directions grow and shrink by up to e⁸⁰⁰, where float64 ends at e⁷¹⁰."""
    exact = torch.tensor([2, 1.8, 1, 1e-3, -1e-3, -0.05, -1, -2])
    model, loss, _ = quadratic(2 * (1 - exact.exp()), at_rest=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    whole, rates = (Lyapunov(model, optimizer, k=k) for k in ("all", 2))
    descend(model, optimizer, loss, 400)
    torch.testing.assert_close(whole.exponents(), exact, rtol=0, atol=1e-12)
    # The random start only adds a constant to the growth, so the second half is free of it.
    second_half = 2 * rates.exponents() - dict(rates.history)[200]
    torch.testing.assert_close(second_half, exact[:2], rtol=0, atol=1e-12)


def test_both_estimators_hold_up_over_20000_steps():
    """Stretching in a frame that turns at every step. The estimators are fed the maps directly."""
    logs = torch.cat([torch.tensor([3e-3, 1e-3, 0, 0, 0]), -torch.logspace(-5, -1, 55)])
    frames = torch.linalg.qr(torch.randn(7, 60, 60)).Q
    maps = frames.roll(-1, 0) * logs.exp() @ frames.mT
    whole = WholeMap(None, torch.randn(60, 2))
    rates = GrowthRates(torch.linalg.qr(torch.randn(60, 3)).Q)
    for step in range(20_000):
        for estimator in (whole, rates):
            theta = estimator.blocks[THETA]
            theta.copy_(maps[step % 7] @ theta)
            estimator.renormalise([])
    torch.testing.assert_close(whole.growth().logs, 20_000 * logs, rtol=0, atol=1e-6)
    torch.testing.assert_close(whole.growth().start[:, 5:].abs(), frames[0, :, 5:].abs())
    torch.testing.assert_close(rates.growth().logs, 20_000 * logs[:3], rtol=0, atol=math.log(60))


def test_logistic_map():
    model = O2Model(Point([0.3]))
    x = model.module.value
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    runs = [Lyapunov(model, optimizer, k=k) for k in (1, "all")]
    slopes = []
    for _ in range(60):
        slopes.append(4 - 8 * x.detach())
        descend(model, optimizer, lambda: (4 / 3 * x**3 - 1.5 * x**2).sum(), 1)
    expected = torch.cat(slopes).abs().log().mean().item()
    assert expected == pytest.approx(math.log(2), abs=0.05)
    assert [run.exponents().item() for run in runs] == pytest.approx([expected] * 2, abs=1e-10)


@pytest.mark.parametrize("k", [2, "all"])
def test_henon_map(k):
    players = [O2Model(Point([0.1])), O2Model(Point([0.1]))]
    x, y = (player.module.value for player in players)
    optimizers = [torch.optim.SGD([p], lr=1) for p in (x, y)]
    run = Lyapunov(players, optimizers, k=k, directions=torch.eye(2))
    along_orbit = torch.eye(2)
    for _ in range(60):
        along_orbit = torch.tensor([[-2.8 * x.item(), 1], [0.3, 0]]) @ along_orbit
        x.grad = y.grad = None
        players[0].watch((x**2 / 2 - x + 1.4 / 3 * x**3 - x * y).sum()).backward(inputs=[x])
        players[1].watch((y**2 / 2 - 0.3 * x * y).sum()).backward(inputs=[y])
        for optimizer in optimizers:
            optimizer.step()
    growth = torch.linalg.matrix_norm(along_orbit, 2) if k == "all" else along_orbit[:, 0].norm()
    assert run.exponents()[0].item() == pytest.approx(growth.log().item() / 60, abs=1e-10)
    assert run.exponents().tolist() == pytest.approx([0.42, -1.62], abs=0.1)
    assert run.exponents().sum().item() == pytest.approx(math.log(0.3), abs=1e-9)


@pytest.mark.parametrize("k", [2, "all"])
def test_descent_ascent_on_a_product(k):
    players = [O2Model(Point([1.0])), O2Model(Point([0.5]))]
    theta, psi = (player.module.value for player in players)
    optimizers = [torch.optim.SGD([theta], lr=0.3), torch.optim.SGD([psi], lr=0.3, maximize=True)]
    run = Lyapunov(players, optimizers, k=k)
    for _ in range(50):
        theta.grad = psi.grad = None
        players[0].watch((theta * psi).sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert run.exponents().tolist() == pytest.approx([math.log(1.09) / 2] * 2, abs=1e-12)


@pytest.mark.parametrize("k", [4, "all"])
def test_an_annihilated_direction_is_marked(k):
    model, loss, _ = quadratic(torch.tensor([-1.0, 0.1, 0.2, 2.0]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    run = Lyapunov(model, optimizer, k=k)
    descend(model, optimizer, loss, 30)
    assert run.exponents().isnan().tolist() == [False, False, False, True]
    expected = torch.tensor([1.5, 0.95, 0.9]).log()
    torch.testing.assert_close(run.exponents()[:3], expected, rtol=0, atol=3 * run.bias + 1e-7)
    assert run.directions("start").isfinite().all()


def test_float32_training_resolves_a_float64_range():
    values = torch.linspace(0.0, 1.0, 150)
    model, loss, _ = quadratic(values.float())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    run = Lyapunov(model, optimizer, k="all")
    descend(model, optimizer, loss, 80)
    torch.testing.assert_close(run.exponents(), (1 - 0.5 * values).log(), rtol=0, atol=1e-6)


def test_the_bias_is_stated_and_warned_of_while_it_dominates():
    model, loss, _ = quadratic(torch.tensor([-0.5] + [0.0] * 99), at_rest=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = Lyapunov(model, optimizer, k=1)
    descend(model, optimizer, loss, 10)
    assert run.bias == pytest.approx(math.log(100) / 20)
    with pytest.warns(RuntimeWarning, match="bias"):
        assert run.exponents() < math.log(1.05) / 2
    descend(model, optimizer, loss, 290)
    with warnings.catch_warnings(action="error"):
        assert run.exponents().item() == pytest.approx(math.log(1.05), abs=2 * run.bias)


def test_graded_svd_of_factors_that_do_not_commute():
    size, scales, right = 12, torch.zeros(12), torch.eye(12)
    z = torch.eye(size)
    with mpmath.workdps(200):
        exact = mpmath.eye(size)
        for _ in range(60):
            factor = torch.randn(size, size)
            exact = mpmath.matrix(factor.tolist()) * exact
            found = graded.qr(factor @ z, scales, right)
            z, scales, right = found.q, found.scales, found.right
        u, values, v = mpmath.svd_r(exact)
        logs = torch.tensor([float(mpmath.log(value)) for value in values])
    u, v = (torch.tensor([[float(x) for x in row] for row in m.tolist()]) for m in (u, v.T))
    result = graded.svd(z, scales, right)
    assert logs[0] - logs[-1] > 72
    torch.testing.assert_close(result.logs, logs, rtol=0, atol=1e-8)
    torch.testing.assert_close((result.left.T @ u) * (result.right.T @ v), torch.eye(size))

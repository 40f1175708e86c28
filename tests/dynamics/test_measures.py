"""Local exponents, perturbations, subspaces, the twins' fit, and their plots."""

import math
from functools import partial

import pytest
import torch
from matplotlib.figure import Figure

from o2grad import Lyapunov, O2Error, dynamics, plot
from tests.helpers.dynamics import descend, quadratic

VALUES = [-2.0, -1.0, 0.0, 0.0, 1.0, 5.0]


def finished(values=VALUES, k="all"):
    model, loss, vectors = quadratic(torch.tensor(values))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = Lyapunov(model, optimizer, k=k)
    descend(model, optimizer, loss, 8)
    return run, model.hessian(), vectors


def test_local_exponents():
    hessian = finished([-2.0, 0.0, 5.0, 15.0, 40.0])[1]
    expected = torch.tensor([3, 1.2, 1, 0.5, 0.5]).log()
    for form in (hessian, hessian.eigh(), hessian.to_dense()):
        torch.testing.assert_close(dynamics.local_exponents(form, 0.1), expected)


def test_each_perturbation_lies_in_its_subspace():
    run, _, vectors = finished()
    supports = [[0], [0, 1], [5], [4, 5], [0, 1, 2, 3, 4, 5]]
    for kind, support in zip(dynamics.PERTURBATIONS, supports, strict=True):
        first, again = (
            dynamics.perturbation(kind, run, 0.3, generator=torch.Generator().manual_seed(5))
            for _ in range(2)
        )
        assert torch.equal(first, again) and first.norm().item() == pytest.approx(0.3)
        assert ((vectors.T @ first).abs() > 1e-9).nonzero().flatten().tolist() == support


def test_perturbations_that_do_not_exist():
    for kind, run, message in [
        ("randn_chaos", finished([0.0, 1.0])[0], "no positive"),
        ("max_chaos", finished(k=2)[0], "k='all'"),
        ("chaos", None, "Unknown"),
    ]:
        with pytest.raises(O2Error, match=message):
            dynamics.perturbation(kind, run)


def test_subspace_similarity():
    v, w = torch.randn(400, 30), torch.randn(400, 80)
    assert dynamics.subspace_similarity(v, w) == pytest.approx(80 / 400, rel=0.1)
    assert dynamics.subspace_similarity(v @ torch.randn(30, 4), v) == pytest.approx(1)
    slanted = torch.tensor([3.0, 4.0])
    assert dynamics.subspace_similarity(slanted, torch.eye(2)[0]) == pytest.approx(0.36)
    for bad in (v[:, :0], v[1:], v.T, torch.cat([v, v], 1)):
        with pytest.raises(O2Error):
            dynamics.subspace_similarity(w, bad)


def test_fit_of_the_distance():
    steps = torch.arange(40_000.0)
    distances = (0.01 + 3e-6 * steps + 2e-10 * steps**2).sqrt()
    fit = dynamics.fit_distance(steps, distances, 0.1)
    assert fit == pytest.approx((0.1, 3e-6, 2e-10, 1), rel=1e-9)
    torch.testing.assert_close(fit(steps), distances)
    assert dynamics.fit_distance(steps, 1 + (steps / 2000).sin(), 0.1).r_squared < 0.1
    for bad in (([0, 1], [1, 2]), ([1, 2], [1]), ([1, 2], [1, math.nan])):
        with pytest.raises(O2Error):
            dynamics.fit_distance(*bad, 0.1)


def test_plots_show_the_numbers():
    run, hessian, vectors = finished([-2.0, 1.0, 10.0])
    axes = iter(Figure().subplots(2, 3).flat)
    ax = plot.exponents(run, ax=next(axes))
    assert ax.lines[-1].get_ydata()[:2] == pytest.approx([math.log(1.2), math.log(0.9)])
    assert ax.get_legend().texts[0].get_text() == "1 unresolved"
    ax = plot.local_exponents(hessian, 0.05, label="$a^$", ax=next(axes))
    assert ax.lines[-1].get_ydata()[0] == pytest.approx(math.log(1.1))
    ax = plot.exponent_history(finished(k=1)[0], ax=next(axes))
    assert list(ax.lines[-1].get_xdata()) == list(range(1, 9)) and len(ax.collections) == 1
    ax = plot.twin_distances({"_$a^$": [1, 2, 4]}, ax=next(axes))
    assert list(ax.lines[0].get_ydata()) == [1, 2, 4] and len(ax.get_legend().texts) == 1
    fit = dynamics.DistanceFit(1, 2, 1, 1)
    ax = plot.distance_fit([1, 2], [2.1, 2.9], fit, ax=next(axes))
    assert list(ax.lines[1].get_ydata()) == [2, 3]
    ax = plot.subspace_similarity({"$a^$": vectors[:, :2], "b": vectors[:, 1:]}, ax=next(axes))
    assert ax.images[0].get_array()[0, 1] == pytest.approx(0.5)
    ax.figure.draw_without_rendering()


@pytest.mark.parametrize("burn_in", [0, 3])
def test_the_history_shows_the_whole_bias_band(burn_in):
    model, loss, _ = quadratic(torch.linspace(0, 1, 30))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run = Lyapunov(model, optimizer, k=1, burn_in=burn_in)
    descend(model, optimizer, loss, burn_in + 1)
    first = run.bias
    descend(model, optimizer, loss, 4)
    ax = plot.exponent_history(run, ax=Figure().subplots())
    assert ax.collections[0].get_paths()[0].vertices[:, 1].min() == pytest.approx(-first)
    assert ax.get_ylim()[0] <= -first
    descend(model, optimizer, loss, 10)
    ax = plot.exponent_history(run, ax=Figure().subplots())
    assert ax.get_ylim()[0] <= -first
    if not burn_in:
        assert ax.get_yscale() == "symlog"  # Or else the band would flatten the curve.
    for bad in (partial(plot.exponent_history, run, 0), partial(plot.exponent_history, model)):
        with pytest.raises(O2Error, match="Pass"):
            bad()
    for draw in (plot.exponents, plot.monitor):
        with pytest.raises(O2Error, match="This plot needs"):
            draw(model)

"""The pictures show the right numbers."""

import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import nn

from o2grad import O2Error, O2Model, plot
from o2grad.curvature.iterative import Density
from tests.helpers.oracle import watched

pytestmark = pytest.mark.cpu

NAMES = [r"costs $\nonsense$", "_head"]


@pytest.fixture
def case():
    layers = [(NAMES[0], nn.Linear(6, 5)), ("tanh", nn.Tanh()), (NAMES[1], nn.Linear(5, 3))]
    net, x = nn.Sequential(OrderedDict(layers)), torch.randn(2, 6)
    model, expected = watched(net, nn.CrossEntropyLoss(), x, torch.tensor([0, 2]))
    return model.hessian(), expected.numpy()


def drawn(draw, *arguments, **options):
    ax = Figure().subplots()
    assert draw(*arguments, ax=ax, **options) is ax
    ax.figure.draw_without_rendering()
    return ax


def labels(ax):
    return [label.get_text().replace(r"\$", "$") for label in ax.get_xticklabels()]


def non_zero(matrix):
    values = np.linalg.eigvalsh(matrix)
    return values[abs(values) > 1e-13]


def test_hessian(case):
    hessian, expected = case
    ax = drawn(plot.hessian, hessian)
    np.testing.assert_allclose(ax.images[0].get_array(), expected, atol=1e-12)
    assert labels(ax) == NAMES and list(ax.get_yticks()) == [17.5, 44]


def test_a_pixel_of_a_large_hessian_shows_its_largest_entry():
    model, x = O2Model(nn.Linear(40, 20)), torch.randn(3, 40)
    hessian = model.hessian(model(x).sum(1).sin().sum())
    # 820 rows make pixels of 2 × 2 entries.
    pixels = hessian.to_dense().view(410, 2, 410, 2).transpose(1, 2).flatten(2)
    expected = pixels.gather(2, pixels.abs().argmax(2, keepdim=True))[..., 0]
    np.testing.assert_allclose(drawn(plot.hessian, hessian).images[0].get_array(), expected.numpy())


def test_spectrum(case):
    hessian, expected = case
    for source in (hessian, hessian.eigh(), hessian.eigvalsh()):
        ax = drawn(plot.spectrum, source)
        np.testing.assert_allclose(ax.lines[0].get_ydata(), non_zero(expected), atol=1e-12)
        assert ax.get_yscale() == "symlog"
    ax = drawn(plot.spectrum, hessian, by_layer=True)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), non_zero(expected[35:, 35:]), atol=1e-12)
    assert labels(ax) == NAMES


def test_density(case):
    ax = drawn(plot.density, case[0])
    grid, curve = ax.lines[0].get_data()
    assert curve.sum() * (grid[1] - grid[0]) == pytest.approx(1, abs=1e-6)
    assert "estimate" in ax.get_ylabel()
    nodes, weights = torch.tensor([[0, 0.5, 1]]), torch.tensor([[0.999, 1e-15, 0.001]])
    ax = drawn(plot.density, Density(nodes.repeat(2, 1), weights.repeat(2, 1) / 2))
    assert 1e-4 < ax.get_ylim()[0] < 1e-2  # Below the last peak, and far above the ghost.


def test_traces(case):
    hessian, expected = case
    ax = drawn(plot.traces, hessian.traces())
    exact = [np.trace(expected[:35, :35]), np.trace(expected[35:, 35:])]
    np.testing.assert_allclose(ax.lines[0].get_xdata().astype(float), exact)
    assert [label.get_text().replace(r"\$", "$") for label in ax.get_yticklabels()] == NAMES
    assert ax.get_xlabel() == "trace"
    ax = drawn(plot.traces, hessian)
    ends = [(value - error, value + error) for value, error in hessian.traces(32).values()]
    np.testing.assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], ends)
    assert "estimate" in ax.get_xlabel()


@pytest.mark.parametrize(
    ("values", "scale"),
    [((1, 3), "linear"), ((1e-3, 10), "log"), ((-1e-3, 10), "symlog"), ((0, 0.1, 10), "symlog")],
)
def test_no_trace_is_off_the_axis(values, scale):
    ax = drawn(plot.traces, {str(value): (value, abs(value) / 2) for value in values})
    low, high = ax.get_xlim()
    assert ax.get_xscale() == scale
    assert all(low < value - abs(value) / 2 <= value + abs(value) / 2 < high for value in values)


@pytest.mark.parametrize("bad", [{}, {"a": 1.0}, {"a": (np.nan, 0)}, {"a": (1, -1)}, {0: (1, 0)}])
def test_bad_traces(bad):
    with pytest.raises(O2Error, match="Pass a Hessian"):
        plot.traces(bad)


@pytest.mark.parametrize("draw", [plot.hessian, plot.spectrum, plot.density, plot.traces])
def test_a_zero_hessian_and_bad_arguments(draw, case):
    assert drawn(draw, 0 * case[0]).has_data()
    with pytest.raises(O2Error, match="Pass"):
        draw(torch.eye(3))
    with pytest.raises(O2Error, match="Axes"):
        draw(case[0], Figure())


def test_matplotlib_is_optional(monkeypatch):
    """The test of the wheel imports the package without it."""
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(O2Error, match="needs matplotlib"):
        plot.spectrum(torch.ones(3))


def test_a_narrow_bandwidth_shows_each_peak(case):
    estimate = case[0].density(5, 2)
    x, y = drawn(plot.density, estimate, bandwidth=1e-7).lines[0].get_data()
    assert np.interp(estimate.nodes.max(), x, y) > 1e3
    with pytest.raises(O2Error, match="above zero"):
        plot.density(estimate, bandwidth=0)


def test_monitor():
    entry = {"sharpness": 3.0, "sharpness_residual": 0.1, "threshold": 4.0}
    ax = drawn(plot.monitor, [entry | {"step": 0}, {"step": 1, "loss": 1}, entry | {"step": 5}])
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[0, 3], [5, 3]], [[0, 4], [5, 4]]]


def test_landscape(monkeypatch):
    model, x = O2Model(nn.Linear(2, 1, bias=False), nn.MSELoss()), torch.tensor([[2.0, 0], [0, 1]])
    y, before, grids = model(x).detach(), model.module.weight.clone(), []
    contourf = Axes.contourf
    monkeypatch.setattr(Axes, "contourf", lambda *a, **k: grids.append(a[3]) or contourf(*a, **k))
    ax = drawn(plot.landscape, model, (x, y), points=3)
    assert np.allclose(grids[0], [[2.5, 0.5, 2.5], [2, 0, 2], [2.5, 0.5, 2.5]])
    assert "λ = 4" in ax.get_xlabel() and torch.equal(model.module.weight, before)

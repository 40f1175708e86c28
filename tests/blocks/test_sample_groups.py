"""Frames of losses that differentiate the net, and whose groups of samples differ in number."""

import pytest
import torch
from torch import nn

from o2grad import O2Error, O2Model
from o2grad.blocks import independence
from o2grad.linalg import eigen, outer_sums
from tests.helpers.jacobians import hessian_by, jacobian
from tests.helpers.oracle import assert_exact, assert_spectrum_exact, loop_hessian
from tests.helpers.residuals import field, heat, least_squares, mean_square, slope

INSIDE, EDGE = 7, 3


@pytest.fixture(autouse=True)
def forced(tune):
    tune(curvature_seeds=True)


def samples_and_seeds(hessian):
    bands = hessian.eigh()._basis.bands
    return sorted(tuple(next(iter(band.values())).shape[:2]) for band in bands)


def apart(model, inside, edge):
    return [(1, heat(model, inside)), (3, model(edge) - 1)]


def concatenated(model, inside, edge):
    return [(1, torch.cat([heat(model, inside), 3 * model(edge)]) - 1)]


def sliced(model, inside, edge):
    x = torch.cat([inside, edge]).requires_grad_()
    u = model(x)
    return [(1, slope(u, x)[:INSIDE, 0]), (3, u[INSIDE:] - 1)]


def masked(model, inside, edge):
    u, is_edge = model(torch.cat([inside, edge])), torch.arange(INSIDE + EDGE) >= INSIDE
    return [(1, u[~is_edge] - 2), (3, u[is_edge] - 1)]


@pytest.mark.parametrize(
    ("residuals", "bands"),
    [
        (apart, [(EDGE, 1), (INSIDE, 1)]),
        (concatenated, [(EDGE, 1), (INSIDE, 1)]),
        (sliced, [(INSIDE + EDGE, 1)]),
        (masked, [(INSIDE + EDGE, 1)]),
    ],
)
def test_each_group_takes_one_pass(residuals, bands):
    model = O2Model(field(5), nn.MSELoss())
    terms = residuals(model, torch.randn(INSIDE, 2), torch.randn(EDGE, 2))
    part = model.hessian(sum(w * mean_square(model, r) for w, r in terms)).gauss_newton()
    assert_spectrum_exact(part, least_squares(model, *terms)[0])
    assert samples_and_seeds(part) == bands


@pytest.mark.parametrize(
    "criterion",
    [
        lambda a, b: (a.square().sum() + b.square().sum()).sqrt(),
        lambda a, b: a.square().sum() + b.square().sum() + a[0, 0] * b[2, 0],
        lambda a, b: torch.cat([a, b]).logsumexp(0).sum(),
    ],
)
def test_groups_that_the_loss_couples_stay_together(criterion):
    model = O2Model(field(4), criterion)
    outputs = model(torch.randn(INSIDE, 2)), model(torch.randn(EDGE, 2))
    leaves = [output.detach().requires_grad_() for output in outputs]
    rows = jacobian(torch.cat(outputs), list(model.parameters()))
    part = model.hessian(model.criterion(*outputs)).gauss_newton()
    assert_spectrum_exact(part, rows.T @ hessian_by(criterion(*leaves), leaves) @ rows)


def test_a_group_whose_samples_interact_leaves_the_other_apart():
    model = O2Model(field(5), nn.MSELoss())
    edge = model(torch.randn(EDGE, 2))
    terms = (1, heat(model, torch.randn(INSIDE, 2))), (1, edge.cumsum(0))
    part = model.hessian(sum(mean_square(model, r) for _, r in terms)).gauss_newton()
    assert_spectrum_exact(part, least_squares(model, *terms)[0])
    assert samples_and_seeds(part) == [(1, EDGE), (INSIDE, 1)]


def test_the_hessian_itself_has_groups_too():
    model = O2Model(nn.Sequential(nn.Linear(4, 9), nn.ReLU(), nn.Linear(9, 2)))
    first, second = torch.randn(5, 4), torch.randn(3, 4)

    def loss():
        return model(first).sin().sum() + model(second).logsumexp(1).mean()

    own = model.hessian(loss()).by_layer()["0"]
    assert_spectrum_exact(own, loop_hessian(loss, model)[:45, :45])
    assert samples_and_seeds(own) == [(3, 1), (5, 2)]


@pytest.mark.parametrize("route", ["entries", "pairing", "carrying"])
@pytest.mark.parametrize("outputs", [1, 2])
def test_a_weight_that_is_also_used_transposed_keeps_its_factors(outputs, route, tune, monkeypatch):
    monkeypatch.setattr(outer_sums, "_cost_by_entries", lambda _: 0 if route == "entries" else 1e30)
    if route != "entries":
        monkeypatch.setattr(outer_sums, f"_cost_of_{route}", lambda _: 0)
    tune(tile_entries=4000, chunk_tensor_bytes=1)
    net = field(24, outputs).requires_grad_(False)
    net[2].weight.requires_grad_()
    model, x = O2Model(net, nn.MSELoss()), torch.randn(INSIDE, 2, requires_grad=True)
    u = model(x)
    terms = (1, u + slope(u[:, 0], x)[:, :outputs]), (1, model(torch.randn(EDGE, 2)))
    part = model.hessian(sum(mean_square(model, r) for _, r in terms)).gauss_newton()
    assert_spectrum_exact(part, expected := least_squares(net, *terms)[0])
    spectrum = part.eigh()
    shapes = sorted(band[0].shape[:5] for band in spectrum._basis.bands)
    assert shapes == [(EDGE, outputs, 24, 1, 24), (INSIDE, outputs, 24, 1 + outputs, 24)]
    assert spectrum.tolerance < 1e-13 * expected.norm()


def test_the_operations_of_a_laplacian_prove_that_its_samples_are_apart(monkeypatch):
    model, probed, codes = O2Model(field(5), nn.MSELoss()), [], independence._codes
    monkeypatch.setattr(independence, "_codes", lambda *a: probed.append(a) or codes(*a))
    model.hessian(mean_square(model, heat(model, torch.randn(INSIDE, 2)))).gauss_newton().eigh()
    assert len(probed) <= 1  # The criterion's.


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_damped_solve_needs_no_eigenvectors_and_one_gram_matrix(dtype, monkeypatch):
    model = O2Model(field(12).to(dtype), nn.MSELoss())
    terms = apart(model, torch.randn(INSIDE, 2, dtype=dtype), torch.randn(EDGE, 2, dtype=dtype))
    part = model.hessian(sum(w * mean_square(model, r) for w, r in terms)).gauss_newton()
    matrix, b = least_squares(model, *terms)[0].double(), torch.randn(part.shape[0], 2)
    part.solve(b, 1)
    monkeypatch.setattr(eigen, "eigh", None)
    monkeypatch.setattr("o2grad.linalg.frame.Frame.lower_gram", None)
    for damping in (10, 1e-2):
        found = part.solve(b, damping)
        assert found.dtype == dtype
        expected = torch.linalg.solve(matrix + damping * torch.eye(len(matrix)), b)
        assert_exact(found.double(), expected, 1e-10 if dtype == torch.float64 else 1e-4)
    monkeypatch.undo()
    with pytest.raises(O2Error, match="singular"):
        part.solve(b, 1e-18)

"""`GaussNewton`, against steps from explicit Jacobians."""

import copy
import io
import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from o2grad import GaussNewton, O2Error, O2Model
from o2grad.linalg.damped import DampedSystem
from o2grad.memory import allocation
from tests.helpers import zoo
from tests.helpers.jacobians import hessian_by, jacobian
from tests.helpers.oracle import assert_exact, flat
from tests.helpers.residuals import field, heat, least_squares, mean_square

MSE = nn.MSELoss()
NOT_STRICTLY_CONVEX = ("constant_gradient", "dice_loss")
STORED = Path(__file__).parents[1] / "stored"


def vector(net):
    return torch.cat([p.detach().flatten() for p in net.parameters() if p.requires_grad])


def damped(matrix, gradient, damping):
    return torch.linalg.solve(matrix + damping * torch.eye(len(matrix)), gradient)


def change(model, closure, damping):
    """How far one step moves the parameters back."""
    before = vector(model)
    GaussNewton(model, damping).step(closure)
    return before - vector(model)


def regression(net=None, samples=12):
    model, x = O2Model(net or field(4), MSE), torch.randn(samples, 2)
    return model, lambda: model.criterion(model(x), x[:, :1].sin())


@pytest.fixture
def unknowns(monkeypatch):
    """The size of each system that has been set up."""
    sizes, make = [], DampedSystem.__init__

    def counting(self, matrix, *frame):
        sizes.append(len(matrix))
        make(self, matrix, *frame)

    monkeypatch.setattr(DampedSystem, "__init__", counting)
    return sizes


@pytest.mark.parametrize("options", [{}, {"memopt": True}, {"memory_budget": "20MB"}])
@pytest.mark.parametrize(("width", "outputs", "size"), [(20, 1, 23), (6, 2, 46), (2, 1, 15)])
def test_a_physics_informed_step_solves_the_smaller_system(width, outputs, size, options, unknowns):
    model = O2Model(field(width, outputs), MSE, **options)
    inside, edge = torch.randn(17, 2), torch.randn(6, 2)

    def terms():
        return (1, heat(model, inside)), (5, model(edge) - 1)

    expected = damped(*least_squares(model, *terms()), 2)
    found = change(model, lambda: sum(w * mean_square(model, r) for w, r in terms()), 2)
    assert_exact(found, expected)
    assert unknowns == [size]


@pytest.mark.parametrize("name", [name for name in zoo.SOUND if name not in NOT_STRICTLY_CONVEX])
def test_zoo(name):
    net, criterion, inputs, target = zoo.CASES[name]()
    model = O2Model(net, criterion)

    def closure():
        return model.criterion(model(*copy.deepcopy(inputs)), target)

    # `tests/curvature` compares this matrix with Jacobians, for the same nets.
    state = copy.deepcopy(net.state_dict())
    torch.manual_seed(0)
    part = model.hessian(closure()).gauss_newton()
    matrix, gradient = part @ torch.eye(part.shape[0]), part.gradient
    net.load_state_dict(state)
    torch.manual_seed(0)
    damping = 30 * (matrix.norm() + gradient.norm()).item()
    assert_exact(change(model, closure, damping), damped(matrix, gradient, damping), 1e-9)


CRITERIA = {
    "cross-entropy": lambda o, y: F.cross_entropy(o, y.argmax(1), label_smoothing=0.1),
    "logistic": lambda o, y: F.binary_cross_entropy_with_logits(o, y.sigmoid()),
    "poisson": lambda o, y: F.poisson_nll_loss(o, y.abs()),
    "huber": lambda o, y: F.huber_loss(o, y, delta=0.5),
    "linear": F.l1_loss,
    "coupled": lambda o, y: F.mse_loss(o, y).sqrt(),
}


@pytest.mark.parametrize("samples", [5, 40])
@pytest.mark.parametrize("name", CRITERIA)
def test_any_convex_criterion_with_a_penalty_beside_it(name, samples):
    model = O2Model(field(4, 3), criterion := CRITERIA[name])
    x, y, parameters = torch.randn(samples, 2), torch.randn(samples, 3), list(model.parameters())

    def closure():
        return model.criterion(model(x), y) + 0.1 * sum(p.square().sum() for p in parameters)

    leaf, rows = model(x).detach().requires_grad_(), jacobian(model(x), parameters)
    matrix = rows.T @ hessian_by(criterion(leaf, y), [leaf]) @ rows
    gradient = flat(torch.autograd.grad(closure(), parameters), parameters)
    assert_exact(change(model, closure, 1), damped(matrix, gradient, 1))


@pytest.mark.parametrize("samples", [6, 80])
def test_frozen_pruned_normalised_and_bare_parameters(samples):
    net = field(5)
    net[0].bias.requires_grad_(False)
    prune.random_unstructured(net[2], "weight", 0.3)
    parametrizations.weight_norm(net[4])
    net.viscosity, net.unused = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.ones(2))
    model, inside, edge = O2Model(net, MSE), torch.randn(samples, 2), torch.randn(4, 2)

    def terms():
        return (1, net.viscosity.exp() * heat(model, inside)), (1, model(edge)), (1, net.viscosity)

    expected, frozen = damped(*least_squares(net, *terms()), 1), net[0].bias.clone()
    assert_exact(change(model, lambda: sum(mean_square(model, r) for _, r in terms()), 1), expected)
    assert torch.equal(net[0].bias, frozen)


@pytest.mark.parametrize("width", [3, 12])
def test_float32(width):
    model, x = O2Model(field(width).float(), MSE), torch.randn(30, 2).float()
    twin = copy.deepcopy(model.module).double()
    expected = damped(*least_squares(twin, (1, twin(x.double()) - 0.3)), 1e-2)
    found = change(model, lambda: mean_square(model, model(x) - 0.3), 1e-2)
    assert_exact(found.double(), expected, 1e-4)


def test_float32_with_a_damping_below_its_rounding():
    x = torch.randn(50, 3).float()
    x[:, 2] = x[:, 1] + 1e-4 * x[:, 2]
    model = O2Model(nn.Linear(3, 1).float(), MSE)
    twin, y = copy.deepcopy(model.module).double(), 100 * (x[:, 2:] - x[:, 1:2]) / 1e-4
    expected = damped(*least_squares(twin, (1, twin(x.double()) - y)), 1e-9)
    assert_exact(change(model, lambda: model.criterion(model(x), y), 1e-9).double(), expected, 1e-2)


def test_a_tiny_damping_keeps_the_digits_of_the_step():
    model, x, y = O2Model(nn.Linear(30, 1), MSE), torch.randn(10, 30), torch.randn(10, 1)
    expected = torch.linalg.pinv(F.pad(x, (0, 1), value=1)) @ (model(x) - y).detach()
    assert_exact(change(model, lambda: model.criterion(model(x), y), 1e-9), expected[:, 0], 1e-4)


def test_it_solves_a_differential_equation_and_then_rests():
    model = O2Model(nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)), MSE)
    t = torch.linspace(0, 1, 20).unsqueeze(1).requires_grad_()

    def closure():
        (rate,) = torch.autograd.grad((u := model(t)).sum(), t, create_graph=True)
        return model.criterion(rate, -u) + model.criterion(model(t[:1]), torch.ones(1, 1))

    optimizer = GaussNewton(model)
    losses = [optimizer.step(closure).item() for _ in range(30)]
    assert losses == sorted(losses, reverse=True)
    assert (model(t) - (-t).exp()).abs().max() < 1e-4


@pytest.mark.parametrize("noise", [0, 1])
def test_at_a_minimum_nothing_moves_and_the_damping_stays_usable(noise):
    model, x = O2Model(nn.Linear(2, 1), MSE), torch.randn(9, 2)
    y, optimizer = x[:, :1] + noise * torch.randn(9, 1), GaussNewton(model)
    for _ in range(30):
        optimizer.step(lambda: model.criterion(model(x), y))
    assert_exact(vector(model), torch.linalg.lstsq(F.pad(x, (0, 1), value=1), y)[0][:, 0], 1e-7)
    assert 0 < optimizer.param_groups[0]["damping"] < 1


def test_a_damping_too_large_to_move_comes_down():
    model, closure = regression()
    optimizer, first = GaussNewton(model, 1e18), closure()
    for _ in range(10):
        optimizer.step(closure)
    assert closure() < first


def test_a_step_that_raises_the_loss_is_tried_again_with_more_damping(unknowns):
    model, x = O2Model(nn.Linear(1, 1, bias=False), MSE), torch.ones(1, 1)
    nn.init.constant_(model.module.weight, 3)
    tried = []

    def closure():
        tried.append(model.module.weight.item())
        return mean_square(model, model(x).atan())

    optimizer = GaussNewton(model, 1e-4)
    assert optimizer.step(closure).item() == pytest.approx(math.atan(3) ** 2)
    steps = [0.2 * math.atan(3) / (0.02 + 1e-4 * factor) for factor in (1, 2, 8, 64, 1024)]
    assert tried == pytest.approx([3, 3, *(3 - step for step in steps)])
    assert model.module.weight.item() == tried[-1]
    assert unknowns == [1]
    assert optimizer.param_groups[0]["damping"] == pytest.approx(1e-4 * 1024 / 3)


def test_a_trial_that_is_not_finite_is_rejected():
    model, x = O2Model(nn.Linear(1, 1, bias=False), MSE), torch.ones(1, 1)
    nn.init.constant_(model.module.weight, 9)
    GaussNewton(model).step(lambda: mean_square(model, model(x).log()))
    assert 1 / 9 < model.module.weight.item() < 9


@pytest.mark.parametrize("samples", [6, 60])
def test_a_criterion_that_is_not_convex_still_goes_down(samples):
    model = O2Model(field(3), lambda o, y: (o - y).square().log1p().mean())
    x, y, optimizer = torch.randn(samples, 2), 3 * torch.randn(samples, 1), GaussNewton(model)
    losses = [optimizer.step(lambda: model.criterion(model(x), y)).item() for _ in range(5)]
    assert losses == sorted(set(losses), reverse=True)


STYLES = {
    "as for LBFGS": lambda optimizer, loss: (optimizer.zero_grad(), loss.backward(), loss)[-1],
    "no zero_grad": lambda _, loss: (loss.backward(), loss)[-1],
    "zeros kept": lambda optimizer, loss: (optimizer.zero_grad(False), loss.backward(), loss)[-1],
    "detached": lambda _, loss: (loss.backward(), loss.detach())[-1],
    "a number": lambda _, loss: (loss.backward(), loss.item())[-1],
}


@pytest.mark.parametrize("style", STYLES)
def test_closures_that_call_backward(style):
    model, inside = O2Model(field(4), MSE), torch.randn(9, 2)
    matrix, gradient = least_squares(model, (2, heat(model, inside)))
    before, optimizer = vector(model), GaussNewton(model, 1)

    def closure():
        return STYLES[style](optimizer, 2 * mean_square(model, heat(model, inside)))

    expected = 2 * heat(model, inside).square().mean().item()
    with torch.no_grad():
        assert float(optimizer.step(closure)) == pytest.approx(expected)
    assert_exact(before - vector(model), damped(matrix, gradient, 1))
    assert_exact(torch.cat([p.grad.flatten() for p in model.parameters()]), gradient)
    with pytest.raises(O2Error, match="only tried"):
        model.hessian()
    assert float(optimizer.step(closure)) < expected


@pytest.mark.parametrize("samples", [8, 70])
def test_trials_see_the_same_masks_and_points_and_leave_no_trace(samples):
    net = nn.Sequential(nn.Linear(2, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Tanh())
    net.append(nn.Linear(5, 2))
    twin, model, generator = copy.deepcopy(net), O2Model(net, MSE), torch.Generator()

    def residuals(model):
        x = torch.randn(samples, 2, generator=generator, device="cpu").to(net[0].weight)
        return model(x) - x.sin()

    torch.manual_seed(1), generator.manual_seed(1)
    expected = damped(*least_squares(twin, (1, residuals(twin))), 3)
    draws = torch.rand(3), generator.get_state()
    torch.manual_seed(1), generator.manual_seed(1)
    assert_exact(change(model, lambda: mean_square(model, residuals(model)), 3), expected)
    assert all(map(torch.equal, net.buffers(), twin.buffers()))
    assert all(map(torch.equal, draws, (torch.rand(3), generator.get_state())))
    assert all(p.grad is None for p in net.parameters())


@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_trial_that_raises_changes_nothing(failure):
    model, loss = regression()
    before, optimizer = vector(model), GaussNewton(model)

    def closure():
        if not torch.equal(vector(model), before):
            raise failure
        return loss()

    with pytest.raises(failure):
        optimizer.step(closure)
    assert torch.equal(vector(model), before)
    assert optimizer.state_dict() == GaussNewton(model).state_dict()


def test_lazy_layers():
    model, closure = regression(nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.Linear(4, 1)))
    assert GaussNewton(model).step(closure) > closure()


def test_a_run_resumes_exactly():
    model, x = O2Model(field(4), MSE), torch.randn(12, 2)

    def run(model, optimizer):
        for _ in range(3):
            optimizer.step(lambda: model.criterion(model(x), x[:, :1].sin()))
        return vector(model)

    run(model, optimizer := GaussNewton(model))
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed = GaussNewton(fresh := O2Model(field(4), MSE), 50)
    fresh.load_state_dict(weights), resumed.load_state_dict(state)
    copies, expected = copy.deepcopy((model, optimizer)), run(model, optimizer)
    assert torch.equal(run(fresh, resumed), expected)
    assert torch.equal(run(*copies), expected)
    assert resumed.state_dict() == optimizer.state_dict()


def test_stored_states():
    model = O2Model(field(4), MSE)
    state = json.loads((STORED / "gauss-newton-v1.json").read_text())
    (optimizer := GaussNewton(model)).load_state_dict(state)
    (group,) = state["param_groups"]
    for wrong, message in [
        ({"param_groups": [group | {"version": 2}]}, "version 2"),
        ({"param_groups": [group | {"damping": -1}]}, "above zero"),
        ({"param_groups": [group | {"params": [0]}]}, "for 1 parameters"),
        (torch.optim.Adam(model.parameters()).state_dict(), "not the state"),
        (model.state_dict(), "not the state"),
    ]:
        with pytest.raises(O2Error, match=message):
            optimizer.load_state_dict(wrong)
    assert (optimizer.param_groups[0]["damping"], optimizer.param_groups[0]["steps"]) == (0.25, 7)


def test_bad_arguments():
    model, closure = regression()
    for wrong in (model.parameters(), model.module):
        with pytest.raises(O2Error, match=r"GaussNewton\(O2Model"):
            GaussNewton(wrong)
    with pytest.raises(O2Error, match="no parameters"):
        GaussNewton(O2Model(nn.Tanh()))
    for damping in (0, -1, math.nan, math.inf, "1", None):
        with pytest.raises(O2Error, match="damping cannot be"):
            GaussNewton(model, damping)
    optimizer = GaussNewton(model)
    with pytest.raises(O2Error, match="one group"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    model.module[4] = nn.Linear(4, 1)
    with pytest.raises(O2Error, match=r"'4\.weight' came into"):
        optimizer.step(closure)


def test_bad_closures():
    model, loss = regression()
    before, batches = vector(model), iter(torch.randn(2, 5, 2))

    def accumulating(result):
        total = 0
        for _ in range(2):
            (part := loss()).backward()
            total = total + result(part)
        return total

    def plain():
        (part := model.module(torch.ones(2)).sum()).backward()
        return part

    for closure, message in [
        (None, "needs a function"),
        (loss(), "needs a function"),
        (lambda: loss().backward(), "return loss"),
        (lambda: loss().item(), "without item"),
        (lambda: loss() * torch.ones(2), "needs a scalar"),
        (lambda: loss() * math.nan, "not finite"),
        (lambda: mean_square(model, model(next(batches))), "outside the closure"),
        (lambda: accumulating(lambda part: part), "Add up all"),
        (lambda: accumulating(torch.Tensor.item), "Add up all"),
        (plain, r"model\.criterion"),
    ]:
        with pytest.raises(O2Error, match=message):
            GaussNewton(model).step(closure)
    assert torch.equal(vector(model), before)


def test_the_error_for_a_watched_loss_shows_a_remedy_that_works():
    net, inside = field(4), torch.randn(9, 2)
    scope = {"O2Model": O2Model, "nn": nn, "torch": torch, "net": net, "model": O2Model(net)}
    code = "model.watch(r.square().mean())", "O2Model(net, nn.MSELoss())"
    watched = eval(code[0], scope | {"r": heat(scope["model"], inside)})
    with pytest.raises(O2Error) as caught:
        scope["model"].hessian(watched).gauss_newton()
    assert all(each in str(caught.value) for each in code)
    model = scope["model"] = eval(code[1], scope)
    remedy = str(caught.value).partition(" write ")[2].partition(". ")[0]
    loss = eval(remedy, scope | {"r": (residuals := heat(model, inside))})
    assert_exact(loss, watched)
    found = model.hessian(loss).gauss_newton().to_dense()
    assert_exact(found, least_squares(net, (1, residuals))[0])


@pytest.mark.parametrize(("samples", "side"), [(3000, "residual"), (9000, "parameter")])
def test_a_system_that_does_not_fit_is_refused_before_the_work(samples, side, monkeypatch):
    monkeypatch.setattr(allocation, "free_bytes", lambda device: 2**27)
    model, closure = regression(field(64), samples)
    with pytest.raises(O2Error, match=f"one for each {side}.*fewer samples"):
        GaussNewton(model).step(closure)


def test_a_budget_that_is_too_small_is_named():
    model, x = O2Model(field(32), MSE, memory_budget="2MB"), torch.randn(500, 2)
    with pytest.raises(O2Error, match="memory_budget of at least"):
        GaussNewton(model).step(lambda: mean_square(model, model(x)))

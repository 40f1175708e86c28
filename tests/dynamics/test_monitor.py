import copy
import io
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, AdamW, RMSprop

from o2grad import Monitor, O2Error, O2Model
from o2grad.curvature.operator import Operator
from o2grad.dynamics.stability import threshold
from tests.helpers.oracle import loop_hessian


def problem(*middle):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 3))
    return O2Model(net, nn.CrossEntropyLoss()), torch.randn(6, 8, 3), torch.randint(3, (6, 8))


def sharpness(loss, model):
    return torch.linalg.eigvalsh(loop_hessian(loss, model))[-1].item()


def train(model, optimizer, inputs, labels):
    for x, y in zip(inputs, labels, strict=True):
        optimizer.zero_grad(set_to_none=False)
        for pair in zip(x.chunk(2), y.chunk(2), strict=True):
            (model.criterion(model(pair[0]), pair[1]) / 2).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()


@pytest.mark.parametrize("fixed", [False, True])
def test_each_entry_against_the_dense_hessian(fixed):
    model, inputs, labels = problem()
    optimizer, logged = Adam(model.parameters(), 0.05), []
    batches = [(inputs[0], labels[0])] if fixed else None
    options = {"top": 2, "traces": True, "batches": batches, "log": logged.append, "tol": 1e-6}
    monitor = Monitor(model, optimizer, every=2, **options)
    for step, pair in enumerate(zip(inputs, labels, strict=True)):
        x, y = batches[0] if fixed else pair
        expected = loop_hessian(lambda x=x, y=y: F.cross_entropy(model(x), y), model)
        train(model, optimizer, inputs[step : step + 1], labels[step : step + 1])
        entry, values = monitor.history[-1], torch.linalg.eigvalsh(expected).tolist()
        if step % 2 == 0:
            squares = torch.cat([s["exp_avg_sq"].flatten() for s in optimizer.state.values()])
            root = ((squares / (1 - 0.999 ** (step + 1))).sqrt() + 1e-8).sqrt()
            scaled = torch.linalg.eigvalsh(expected / root.outer(root))[-1].item()
            assert [entry["sharpness"], entry["eigenvalue_2"]] == pytest.approx(values[:-3:-1])
            assert entry["preconditioned_sharpness"] == pytest.approx(scaled)
            assert entry["sharpness_residual"] <= 1e-6 * values[-1]
            assert entry["trace/0"] == pytest.approx(expected[:16, :16].trace().item())
            assert entry["threshold"] == pytest.approx(38 / 0.05)
    assert [entry["step"] for entry in logged] == [0, 2, 4] and logged == monitor.history


@pytest.mark.cpu
@pytest.mark.parametrize("fixed", [False, True])
def test_training_is_the_same_and_resumes(fixed):
    def start(monitored):
        model, inputs, labels = problem(nn.BatchNorm1d(4), nn.Dropout())
        optimizer, batches = (
            SGD(model.parameters(), 0.3),
            [(inputs[0], labels[0])] if fixed else None,
        )
        monitor = monitored and Monitor(model, optimizer, traces=2, batches=batches)
        return model, optimizer, monitor, inputs, labels

    plain, optimizer, _, inputs, labels = start(False)
    train(plain, optimizer, inputs, labels)
    model, optimizer, whole, *_ = start(True)
    train(model, optimizer, inputs[:3], labels[:3])
    torch.save(
        (whole.state_dict(), model.state_dict(), torch.get_rng_state()), file := io.BytesIO()
    )
    train(model, optimizer, inputs[3:], labels[3:])
    assert all(map(torch.equal, model.state_dict().values(), plain.state_dict().values()))

    model, optimizer, resumed, *_ = start(True)
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(states[0])
    model.load_state_dict(states[1])
    torch.set_rng_state(states[2])
    train(model, optimizer, inputs[3:], labels[3:])
    assert resumed.history == whole.history


@pytest.mark.parametrize("every", [1, 20])
def test_an_eigenvalue_that_overtakes_from_another_subspace_is_found(every):
    model = O2Model(nn.Linear(500, 1, bias=False))
    optimizer, curvature = SGD(model.parameters(), 0), torch.linspace(0, 0.7, 500)
    curvature[-2:] = torch.tensor([0.8, 1.0])
    monitor = Monitor(model, optimizer, every=every)
    for step in range(101):
        curvature[0] = step / 60
        optimizer.zero_grad()
        model.watch((curvature * model.module.weight.square()).sum() / 2).backward()
        optimizer.step()
    for entry in monitor.history:
        assert entry["sharpness"] == pytest.approx(max(1, entry["step"] / 60), rel=0.01)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
def test_a_cluster_is_followed_to_one_percent_with_few_products(activation, monkeypatch):
    # Ten classes give nine eigenvalues that lie close together, and change places.
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(6, 8), activation(), nn.Linear(8, 10))
    model, x, y = O2Model(net, F.cross_entropy), 0.3 * torch.randn(200, 6), torch.arange(200) % 10
    optimizer, times, products = SGD(model.parameters(), 0.5), Operator.times, []
    monitor = Monitor(model, optimizer)
    monkeypatch.setattr(Operator, "times", lambda h, v: products.append(v.shape[1]) or times(h, v))
    for step in range(41):
        optimizer.zero_grad()
        model.criterion(model(x), y).backward()
        exact = torch.linalg.eigvalsh(model.get_hessian())[-1].item()
        optimizer.step()
        assert monitor.history[-1]["sharpness"] == pytest.approx(exact, rel=0.01)
        if not step:
            products.clear()
    assert 40 < sum(products) < 3 * 40


def test_a_guard_that_rises_ever_faster_is_there_when_it_overtakes():
    model = O2Model(nn.Linear(50, 1, bias=False))
    optimizer, curvature = SGD(model.parameters(), 0), torch.linspace(0, 0.05, 50)
    curvature[0], monitor = 1, Monitor(model, optimizer)
    for step in range(24):
        curvature[1] = 0.1 * 1.13**step
        optimizer.zero_grad()
        model.watch((curvature * model.module.weight.square()).sum() / 2).backward()
        optimizer.step()
        assert monitor.history[-1]["sharpness"] == pytest.approx(curvature.max().item(), rel=0.01)


def test_a_minibatch_that_uses_other_rows_of_an_embedding():
    torch.manual_seed(0)
    model = O2Model(nn.Embedding(12, 3), F.cross_entropy)
    optimizer = SGD(model.parameters(), 0.05)
    monitor = Monitor(model, optimizer)
    for x, y in zip(torch.randint(12, (8, 6)), torch.randint(3, (8, 6)), strict=True):
        expected = sharpness(lambda x=x, y=y: F.cross_entropy(model(x), y), model)
        optimizer.zero_grad()
        model.criterion(model(x), y).backward()
        optimizer.step()
        assert monitor.history[-1]["sharpness"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: SGD(p, 0.1),
        lambda p: SGD(p, 0.1, momentum=0.5, dampening=0.2, weight_decay=2),
        lambda p: SGD(p, 0.1, momentum=0.5, nesterov=True),
        lambda p: Adam(p, 0.1, (0.5, 0.9), eps=1),
        lambda p: AdamW(p, 0.1, (0.5, 0.9), eps=1, weight_decay=2),
        lambda p: RMSprop(p, 0.1, eps=1, momentum=0.3),
    ],
)
def test_the_threshold_is_where_a_quadratic_becomes_unstable(make):
    # So close to the minimum, a denominator is its epsilon of one.
    optimizer = make([p := torch.full((2,), 1e-40, requires_grad=True)])
    curvature = threshold(optimizer) * torch.tensor([0.98, 1.02])
    sizes = []
    for _ in range(200):
        p.grad = curvature * p.detach()
        optimizer.step()
        sizes.append(p.detach().abs())
    assert (sizes[-1] > sizes[100]).tolist() == [False, True]


def test_a_game_a_closure_and_a_writer():
    (first, inputs, labels), (second, *_) = problem(), problem()
    optimizer, written = SGD(second.module[2].parameters(), 0.1), []
    writer = SimpleNamespace(add_scalar=lambda *scalar: written.append(scalar))
    expected = sharpness(lambda: F.cross_entropy(second(inputs[0]), labels[0]), second.module[2])

    def closure():
        optimizer.zero_grad()
        second.criterion(second(inputs[0]), labels[0]).backward()

    with Monitor(second, optimizer, log=writer, tol=1e-6):
        second.criterion(second(first(inputs[1])), labels[1]).backward()  # Its gradient is zeroed.
        optimizer.step(closure)
    optimizer.step(closure)
    assert written[0] == ("sharpness", pytest.approx(expected), 0) and len(written) == 3


@pytest.mark.parametrize("fixed", [False, True])
def test_a_run_that_diverges_goes_on(fixed):
    model, x = O2Model(nn.Linear(2, 1), nn.MSELoss()), torch.randn(4, 2)
    optimizer = SGD(model.parameters(), 1e60)
    monitor = Monitor(model, optimizer, batches=[(x, x[:, :1])] * 2 if fixed else None)
    for _ in range(8):
        optimizer.zero_grad()
        model.criterion(model(x), x[:, :1]).backward()
        optimizer.step()
    assert monitor.history[0]["sharpness"] > 0 and math.isnan(monitor.history[-1]["sharpness"])
    assert monitor.history[0].keys() == monitor.history[-1].keys()


def test_bad_input():
    model, inputs, labels = problem()
    optimizer = SGD(model.parameters(), 0.1)
    for arguments, options, message in [
        ((model.module, optimizer), {}, "needs an O2Model"),
        ((copy.deepcopy(model), optimizer), {}, "none of the model's parameters"),
        ((model, optimizer), {"top": 32}, "from 1 to 31"),
        ((model, optimizer), {"traces": 1}, "at least 2"),
        ((model, optimizer), {"log": "runs/"}, "wandb.log"),
        ((model, optimizer), {"batches": iter([])}, "runs only once"),
    ]:
        with pytest.raises(O2Error, match=message):
            Monitor(*arguments, **options)
    optimizer.step()  # None of those is still attached.
    monitor = Monitor(model, optimizer)
    with pytest.raises(O2Error, match="not a whole Monitor state"):
        monitor.load_state_dict(monitor.state_dict() | {"version": 2})
    F.cross_entropy(model(inputs[0]), labels[0]).backward()
    with pytest.raises(O2Error, match="no watched backward"):
        optimizer.step()


def test_the_first_of_a_steps_closure_calls_counts():
    model, inputs, labels = problem()
    x, y, optimizer = inputs[0], labels[0], torch.optim.LBFGS(model.parameters(), max_iter=3)
    monitor = Monitor(model, optimizer, tol=1e-6)

    def closure():
        optimizer.zero_grad()
        for pair in zip(x.chunk(2), y.chunk(2), strict=True):
            (model.criterion(model(pair[0]), pair[1]) / 2).backward()
        return F.cross_entropy(model(x), y).detach()

    for _ in range(2):
        expected = sharpness(lambda: F.cross_entropy(model(x), y), model)
        optimizer.step(closure)
        assert monitor.history[-1]["sharpness"] == pytest.approx(expected)


def test_a_subclass_that_calls_its_parents_step_counts_once():
    class Subclass(SGD):
        def step(self):
            super().step()

    model, inputs, labels = problem()
    SGD(model.parameters())  # From now on, the parent's step runs the hooks too.
    monitor = Monitor(model, optimizer := Subclass(model.parameters(), 0), tol=1e-6)
    train(model, optimizer, inputs[:2], labels[:2])
    expected = sharpness(lambda: F.cross_entropy(model(inputs[1]), labels[1]), model)
    assert [entry["step"] for entry in monitor.history] == [0, 1]
    assert monitor.history[1]["sharpness"] == pytest.approx(expected)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_gradients_that_are_zero_and_those_that_are_zeroed(set_to_none):
    model = O2Model(nn.Linear(1, 1, bias=False))
    weight, optimizer = nn.init.zeros_(model.module.weight), SGD(model.parameters(), 0.1)
    monitor = Monitor(model, optimizer)

    def backward(*curvatures):
        for curvature in curvatures:
            model.watch(curvature * weight.square().sum() / 2).backward()

    optimizer.step()
    backward(1)
    optimizer.zero_grad(set_to_none)
    optimizer.step()
    backward(2)
    optimizer.zero_grad(set_to_none)
    backward(4, 8)
    optimizer.step()
    assert [(entry["step"], entry["sharpness"]) for entry in monitor.history] == [(2, 12)]


@pytest.mark.parametrize("flags", [(True, True), (True, False)])
def test_groups_that_maximize(flags):
    model, inputs, labels = problem()
    groups = [model.module[0].parameters(), model.module[2].parameters()]
    optimizer = SGD([{"params": p, "maximize": m} for p, m in zip(groups, flags, strict=True)])
    sign, monitor = -1 if all(flags) else 1, Monitor(model, optimizer, tol=1e-6)
    expected = sharpness(lambda: sign * F.cross_entropy(model(inputs[0]), labels[0]), model)
    train(model, optimizer, inputs[:1], labels[:1])
    assert monitor.history[0]["sharpness"] == pytest.approx(expected)
    assert ("threshold" in monitor.history[0]) == all(flags)


@pytest.mark.cpu
@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_that_cancels_the_first_step_and_a_schedule(fused):
    model, inputs, labels = problem()
    model, x, y = model.float(), inputs[0].float(), labels[0]
    optimizer, scaler = Adam(model.parameters(), 0.1, fused=fused), torch.amp.GradScaler("cpu")
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)
    monitor = Monitor(model, optimizer, tol=1e-4)
    expected = sharpness(lambda: F.cross_entropy(model(x), y), model)
    for overflow in (math.inf, 0):
        optimizer.zero_grad()
        scaler.scale(model.criterion(model(x), y)).backward()
        model.module[0].bias.grad += overflow
        scaler.step(optimizer)
        scaler.update()
    *cancelled, last = monitor.history
    assert [last["sharpness"], last["threshold"]] == pytest.approx([expected, 38 / 0.05], rel=1e-4)
    assert not any("preconditioned_sharpness" in entry for entry in cancelled)

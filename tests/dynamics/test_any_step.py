"""Every optimizer of PyTorch's, clipping and the burn-in, against finite differences of runs."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from o2grad import Lyapunov, O2Error, O2Model
from tests.helpers.dynamics import (
    Point,
    classifier,
    descend,
    loss_at,
    position,
    quadratic,
    run_jacobian,
    tangent_map,
    train,
)
from tests.helpers.oracle import assert_exact


def assert_followed(build, step, steps=4, tolerance=1e-6, **clip):
    """`step(*models, *optimizers, t)` trains what `build()` gives."""

    def loop(*parts):
        for t in range(steps):
            step(*parts, t)

    expected = run_jacobian(build, loop)
    models, optimizers = build()
    with Lyapunov(models, optimizers, k="all", **clip) as run:
        loop(*models, *optimizers)
    assert_exact(tangent_map(run), expected, tolerance)


def plain_step(model, *rest, change=lambda model: None):
    *optimizers, t = rest
    model.zero_grad()
    loss_at(model, t).backward()
    change(model)
    for optimizer in optimizers:
        optimizer.step()


def single(make, activation=nn.Tanh):
    def build():
        model = classifier(activation)
        if activation is nn.ReLU:
            model.module[0].bias.data[0] = -50
        return [model], [make(model.parameters())]

    return build


def muon_and_adamw(**options):
    model = classifier()
    parameters = list(model.parameters())
    return [model], [optim.Muon(parameters[::2], 0.05, **options), optim.AdamW(parameters[1::2])]


OPTIMIZERS = {
    "Adadelta": {"lr": 20, "weight_decay": 0.1},
    "Adafactor": {"lr": torch.tensor(0.25, dtype=torch.float64), "weight_decay": 0.1, "d": 1.01},
    "Adagrad": {"lr": 0.2, "lr_decay": 0.1, "initial_accumulator_value": 0.01, "fused": True},
    "Adamax": {"lr": 0.1, "betas": (0.5, 0.7), "maximize": True},
    "ASGD": {"lr": 0.5, "lambd": 0.1, "t0": 1, "foreach": True},
    "NAdam": {"lr": torch.tensor(0.125), "weight_decay": 0.1, "decoupled_weight_decay": True},
    "RAdam": {"lr": 0.3, "weight_decay": 0.1},
    "RMSprop": {"lr": 0.02, "momentum": 0.5, "centered": True, "weight_decay": 0.1},
    "Rprop": {"lr": 0.1},
}


def test_no_optimizer_is_left_out():
    kinds = {name for name in optim.__all__ if isinstance(getattr(optim, name), type)}
    elsewhere = {"Optimizer", "LBFGS", "SGD", "Adam", "AdamW", "Muon", "SparseAdam"}
    assert kinds == elsewhere | set(OPTIMIZERS)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer(name):
    steps = 7 if name == "RAdam" else 4  # It adapts its rates only from the sixth step on.
    assert_followed(single(partial(getattr(optim, name), **OPTIMIZERS[name])), plain_step, steps)


@pytest.mark.parametrize("kind", [optim.RMSprop, optim.Adafactor])
def test_a_dead_unit(kind):
    assert_followed(single(kind, nn.ReLU), plain_step, 3)


@pytest.mark.parametrize("kind", [optim.ASGD, optim.NAdam, optim.Adafactor])
def test_a_parameter_without_axes(kind):
    def build():
        model = O2Model(Point(0.7))
        return [model], [kind(model.parameters(), lr=0.2)]

    def step(model, optimizer, t):
        descend(model, optimizer, lambda: (model.module.value - t).cosh(), 1)

    assert_followed(build, step)


def test_sparse_adam():
    def build():
        torch.manual_seed(0)
        model = O2Model(nn.Embedding(3, 2, sparse=True))
        return [model], [optim.SparseAdam(model.parameters(), lr=0.1, eps=1e-2)]

    def step(model, optimizer, t):
        descend(model, optimizer, lambda: model(torch.tensor([0, t % 3])).prod().sin(), 1)

    assert_followed(build, step)


def test_muon_is_followed_as_if_it_did_not_round(monkeypatch):
    def first_step():
        (model,), optimizers = muon_and_adamw()
        with Lyapunov(model, optimizers, k="all") as run:
            plain_step(model, *optimizers, 0)
        return tangent_map(run)

    rounded = first_step()
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor.clone())
    assert_exact(rounded, first_step())
    assert_followed(muon_and_adamw, plain_step, 3)


def test_adafactor_keeps_the_epsilon_of_float32():
    def growth(dtype, eps):
        model = O2Model(Point(torch.tensor([1.0, 2.0], dtype=dtype)))
        optimizer = optim.Adafactor(model.parameters(), lr=0.1, eps=(eps, 1e-3))
        with Lyapunov(model, optimizer, k="all") as run:
            descend(model, optimizer, lambda: 1e-8 * model.module.value.square().sum(), 1)
        return tangent_map(run)

    expected = growth(torch.float64, torch.finfo(torch.float32).eps)
    assert_exact(growth(torch.float32, None), expected, 1e-6)


def by_norm(model):
    clip_grad_norm_(model.parameters(), 0.3)


def by_value(model):
    clip_grad_value_(model.parameters(), 0.15)


MOMENTUM = single(partial(optim.SGD, lr=0.8, momentum=0.5))
CLIPS = {
    "norm": (by_norm, {"clip_norm": 0.3}),
    "value": (by_value, {"clip_value": 0.15}),
    "both": (lambda m: (by_value(m), by_norm(m)), {"clip_norm": 0.3, "clip_value": 0.15}),
}


@pytest.mark.parametrize("name", CLIPS)
def test_clipping(name):
    change, declared = CLIPS[name]
    assert_followed(MOMENTUM, partial(plain_step, change=change), **declared)
    for wrong in ({}, {key: 0.99 * limit for key, limit in declared.items()}):
        (model,), (optimizer,) = MOMENTUM()
        with Lyapunov(model, optimizer, k=1, **wrong), pytest.raises(O2Error, match="clip_"):
            plain_step(model, optimizer, 0, change=change)


def test_a_declared_clip_that_is_left_out_is_refused():
    (model,), (optimizer,) = MOMENTUM()
    before = position([model])
    Lyapunov(model, optimizer, k=1, clip_norm=0.01)
    with pytest.raises(O2Error, match="after clip_norm"):
        train(model, optimizer)
    assert torch.equal(position([model]), before)


@pytest.mark.parametrize("jointly", [True, False])
def test_two_optimizers_clip_one_model(jointly):
    def build():
        model = classifier()
        return [model], [optim.SGD(layer.parameters(), lr=0.8) for layer in model.module[::2]]

    change = by_norm if jointly else lambda model: by_norm(model.module[2])
    declared = 0.3 if jointly else [None, 0.3]
    assert_followed(build, partial(plain_step, change=change), clip_norm=declared)


def test_clipping_in_float32():
    def exponents(dtype):
        model = classifier().to(dtype)
        optimizer = optim.SGD(model.parameters(), lr=0.8)
        with Lyapunov(model, optimizer, k="all", clip_norm=0.3) as run:
            for t in range(4):
                plain_step(model, optimizer, t, change=by_norm)
        return run.exponents()

    assert_exact(exponents(torch.float32), exponents(torch.float64), 1e-5)


@pytest.mark.parametrize("k", [2, "all"])
def test_burn_in_removes_the_bias(k):
    values = torch.cat([torch.tensor([-3.0, -1.0]), torch.zeros(60)])
    model, loss, vectors = quadratic(values, at_rest=True)
    optimizer = optim.SGD(model.parameters(), lr=0.5)
    run = Lyapunov(model, optimizer, k=k, burn_in=30, every=1)
    descend(model, optimizer, loss, 30)
    assert run.history == []
    with pytest.raises(O2Error, match="within burn_in=30"):
        run.exponents()
    descend(model, optimizer, loss, 3)
    assert [step for step, _ in run.history] == [31, 32, 33] and run.bias < 0.02
    for _, exponents in run.history:
        assert_exact(exponents[:2], torch.tensor([2.5, 1.5]).log(), 1e-8)
    assert_exact((run.directions("start")[:, :2].T @ vectors[:, :2]).abs(), torch.eye(2), 1e-4)


def test_a_burn_in_that_is_too_short_leaves_the_warning():
    model, loss, _ = quadratic(torch.cat([torch.tensor([-0.1]), torch.zeros(60)]))
    optimizer = optim.SGD(model.parameters(), lr=0.5)
    run = Lyapunov(model, optimizer, k=1, burn_in=1)
    descend(model, optimizer, loss, 4)
    with pytest.warns(RuntimeWarning, match="TangentMap") as caught:
        run.exponents()
    assert "all" not in str(caught[0].message)


def test_burn_in_keeps_the_tangents_of_the_optimizers_state():
    start = torch.randn(17, 1)

    def log_growth(steps, burn_in):
        (model,), (optimizer,) = MOMENTUM()
        with Lyapunov(model, optimizer, k=1, directions=start, burn_in=burn_in) as run:
            train(model, optimizer, range(steps))
        return run.exponents() * (steps - burn_in)

    assert_exact(log_growth(6, 2), log_growth(6, 0) - log_growth(2, 0))

"""`TangentMap` against finite differences of whole runs, closed forms and plain loops."""

import copy
import math
import random
import re
import weakref
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from o2grad import CGD, Lyapunov, Monitor, O2Error, O2Model, TangentMap
from o2grad.dynamics import perturbation, recording
from tests.dynamics import test_lyapunov_tangents as loops
from tests.dynamics.test_any_step import muon_and_adamw, plain_step, single
from tests.helpers.dynamics import (
    Point,
    classifier,
    descend,
    loss_at,
    position,
    quadratic,
    run_jacobian,
    tangent_map,
)
from tests.helpers.oracle import assert_exact


def assert_is(Y, expected, tolerance=1e-6):
    units = torch.eye(len(expected))
    assert_exact(Y @ units, expected, tolerance)
    assert_exact(units @ Y, expected, tolerance)


def least_budget(make):
    """The budget that the refusal of a smaller one names. `make` takes `memory_budget`."""
    with pytest.raises(O2Error, match="at least") as refusal:
        make(memory_budget=1)
    return int(re.search(r"\((\d+) bytes", str(refusal.value))[1])


def clip(model):
    clip_grad_norm_(model.parameters(), 0.3)
    clip_grad_value_(model.parameters(), 0.1)


BUILDS = {name: loops.single(make) for name, make in loops.OPTIMIZERS.items()} | {
    "rmsprop": single(partial(optim.RMSprop, momentum=0.5, centered=True)),
    "adafactor": single(partial(optim.Adafactor, lr=0.2)),
    "muon": muon_and_adamw,
}


@pytest.mark.parametrize("name", BUILDS)
def test_both_products_agree_with_the_whole_map(name):
    """Other tests compare that with finite differences."""
    (model,), optimizers = BUILDS[name]()
    whole = Lyapunov(model, optimizers, k="all")

    def step(t):
        if t == 2 and name in ("amsgrad", "momentum", "rmsprop", "adafactor"):
            optimizers[0].state.clear()
        plain_step(model, *optimizers, t)

    assert_is(TangentMap(model, optimizers, step, 4), tangent_map(whole), 1e-9)


@pytest.mark.parametrize(
    "loop", [loops.together, loops.in_turn, loops.two_critic_steps_that_leak_into_the_generator]
)
def test_games(loop):
    players, optimizers = loops.gan(loops.OPTIMIZERS["momentum"])()
    whole = Lyapunov(players, optimizers, k="all")

    def step(t):
        nn.ModuleList(players).zero_grad()
        loop(*players, *optimizers)

    Y = TangentMap(players, optimizers, step, 1)
    assert_is(Y, expected := tangent_map(whole), 1e-9)
    assert_exact(Y.exponents(2, tol=1e-6), torch.linalg.svdvals(expected)[:2].log(), 1e-8)


def test_clipping_over_two_optimizers():
    def build():
        model = classifier()
        return [model], [optim.SGD(layer.parameters(), lr=0.8) for layer in model.module[::2]]

    expected = run_jacobian(
        build, lambda *parts: [plain_step(*parts, t, change=clip) for t in (0, 1)]
    )
    (model,), optimizers = build()
    step = partial(plain_step, model, *optimizers, change=clip)
    assert_is(TangentMap(model, optimizers, step, 2, clip_norm=0.3, clip_value=0.1), expected)


def noisy_run():
    """A run with buffers, a scheduler, and every kind of random generator."""
    torch.manual_seed(3), random.seed(3), np.random.seed(3)
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.2), nn.Tanh())
    model = O2Model(net, nn.MSELoss())
    optimizer = optim.Adam(model.parameters(), lr=0.05, eps=1e-2)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    own = np.random.default_rng(0)

    def step(t):
        x = torch.randn(6, 2) + random.random() + np.random.rand() + own.random()
        model.criterion(model(x), x.sin()).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        scheduler.step()

    def state():
        draws = torch.rand(()).item(), random.random(), np.random.rand(), own.random()
        tensors = model.state_dict(), optimizer.state_dict()["state"]
        return copy.deepcopy(
            (tensors, draws, scheduler.last_epoch, optimizer.param_groups[0]["lr"])
        )

    return model, optimizer, step, state


def test_checkpoints_change_no_result_and_leave_what_one_run_would(monkeypatch):
    steps = 24
    model, optimizer, step, _ = noisy_run()
    v = torch.randn(10, 2, generator=torch.Generator(torch.get_default_device()).manual_seed(0))
    kept = TangentMap(model, optimizer, step, steps)
    forward, back = kept @ v, v.T @ kept
    least = least_budget(partial(TangentMap, *noisy_run()[:3], steps))
    *_, step, state = noisy_run()
    for t in range(steps + 1):
        step(t)
    expected = state()

    alive, peaks = weakref.WeakSet(), []

    class Counted(recording.Checkpoint):
        def __init__(self, stateful):
            super().__init__(stateful)
            alive.add(self)
            peaks.append(sum(checkpoint.nbytes() for checkpoint in alive))

    monkeypatch.setattr(recording, "Checkpoint", Counted)
    for spare in (1, 1.5):
        alive.clear(), peaks.clear()
        model, optimizer, step, state = noisy_run()
        Y = TangentMap(model, optimizer, step, steps, memory_budget=spare * least)
        assert Y._run._checkpoints and not kept._run._checkpoints
        step(steps)  # Training may go on.
        with torch.no_grad():
            assert torch.equal(Y @ v, forward) and torch.equal(v.T @ Y, back)
        torch.testing.assert_close(state(), expected, rtol=0, atol=0)
        assert max(peaks) <= spare * least
        with pytest.raises(O2Error, match="repeated steps"):
            model.hessian()


class Trainer(nn.Module):
    """A step with its own log, averages and scheduler, which adds a group on the way."""

    def __init__(self):
        super().__init__()
        self.model = classifier()
        self.optimizer = optim.SGD(self.model.module[0].parameters(), lr=0.1)
        self.configs = [{"scheduler": optim.lr_scheduler.ReduceLROnPlateau(self.optimizer)}]
        self.averages = [parameter.detach().clone() for parameter in self.parameters()]
        self.log, self.total, self.seen = defaultdict(list), torch.zeros(()), 0
        self.unused = [nn.LazyLinear(1), nn.Linear(1, 1, device="meta")]

    def forward(self, t):
        if t == 1:
            self.optimizer.add_param_group({"params": self.model.module[2].parameters()})
        plain_step(self.model, self.optimizer, t)
        self.configs[0]["scheduler"].step(t)
        for average, parameter in zip(self.averages, self.parameters(), strict=True):
            average.data.lerp_(parameter.detach(), 0.1)
        self.log["step"].append(t)
        self.total += 1
        self.seen += 1

    def state(self):
        epoch = self.configs[0]["scheduler"].last_epoch
        return self.averages, self.log, self.total, self.seen, epoch


def test_a_repeat_leaves_no_trace_in_what_the_step_reaches():
    plain, followed = Trainer(), Trainer()
    for t in range(3):
        plain(t)
    TangentMap(followed.model, followed.optimizer, followed, 3)
    torch.testing.assert_close(followed.state(), plain.state(), rtol=0, atol=0)


def test_the_gradient_of_a_final_loss_by_the_initial_parameters():
    def final_loss(shift, follow=False):
        model, optimizer, step, _ = noisy_run()
        nn.utils.vector_to_parameters(position([model]) + shift, model.parameters())
        Y = TangentMap(model, optimizer, step, 5) if follow else [step(t) for t in range(5)]
        loss = nn.utils.parameters_to_vector(model.parameters()).sin().sum()
        return position([model]).cos() @ Y if follow else loss

    u = torch.randn(10)
    slope = (final_loss(1e-6 * u) - final_loss(-1e-6 * u)) / 2e-6
    assert_exact(final_loss(0, follow=True) @ u, slope.detach(), 1e-6)


def at_rest(values, steps, dtype=torch.float64):
    """The map of SGD on a quadratic, whose steps multiply by `values`, and its directions."""
    model, loss, vectors = quadratic((1 - torch.as_tensor(values)).to(dtype), at_rest=True)
    optimizer = optim.SGD(model.parameters(), lr=1)
    return TangentMap(
        model, optimizer, lambda t: descend(model, optimizer, loss, 1), steps
    ), vectors


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_slight_growth_among_many_neutral_directions(dtype):
    values = torch.cat([torch.tensor([1.3, 1.1, 1.09]), torch.ones(300), torch.rand(40)])
    Y, vectors = at_rest(values, 3, dtype)
    torch.testing.assert_close(Y.exponents(3), values[:3].log(), rtol=1e-3, atol=0)
    for at in ("now", "start"):
        assert_exact((Y.directions(at).T @ vectors[:, :3].double()).abs(), torch.eye(3), 0.05)


def test_slight_growth_does_not_hide_behind_the_neutral_directions():
    factors = torch.cat([torch.tensor([1.01]), torch.rand(4), torch.ones(10_000)])
    model = O2Model(Point(torch.zeros_like(factors)))
    optimizer, x = optim.SGD(model.parameters(), lr=1), model.module.value
    step = lambda t: descend(model, optimizer, lambda: (1 - factors) @ x.square() / 2, 1)  # noqa: E731
    assert_exact(TangentMap(model, optimizer, step, 1).exponents(1), factors[:1].log(), 1e-4)


def test_a_dense_spectrum_needs_restarts():
    values = torch.linspace(2, 1, 60)
    assert_exact(at_rest(values, 1)[0].exponents(1, tol=1e-6), values[:1].log(), 1e-9)


def test_growth_past_the_range_of_float64():
    values = torch.tensor([1e9, 1e5, 1.02, 1.01, 1, 1, 0.9, 0.5])
    Y, vectors = at_rest(values, 36)
    torch.testing.assert_close(Y.exponents(4, tol=1e-4), values[:4].log(), rtol=1e-4, atol=0)
    assert_exact((Y.directions("start").T @ vectors[:, :4]).abs(), torch.eye(4), 1e-3)
    with pytest.raises(O2Error, match="range of float64"):
        Y @ vectors[:, 0]
    assert (Y @ (1e-200 * vectors[:, 0]) / 1e124).norm() == pytest.approx(1)


def test_graded_exponents_of_steps_that_do_not_commute():
    model = O2Model(Point(torch.zeros(5)))
    optimizer = optim.SGD(model.parameters(), lr=1, momentum=0.3)
    matrices, x = 20 * torch.randn(25, 5, 5) * torch.logspace(0, -4, 5), model.module.value
    whole = Lyapunov(model, optimizer, k="all")
    step = lambda t: descend(model, optimizer, lambda: x @ matrices[t] @ x, 1)  # noqa: E731
    Y = TangentMap(model, optimizer, step, 25)
    assert_exact(Y.exponents(3), whole.exponents()[:3], 1e-6)
    assert 25 * (whole.exponents()[0] - whole.exponents()[2]) > 40
    for at in ("now", "start"):
        assert_exact((Y.directions(at).T @ whole.directions(at)[:, :3]).abs(), torch.eye(3), 1e-3)


def test_shrinking_and_lost_directions():
    Y, _ = at_rest([1e-3, 1e-9, 0], 2)
    exponents = Y.exponents(3)
    assert_exact(exponents[:2], torch.tensor([1e-3, 1e-9]).log(), 1e-6)
    assert math.isnan(exponents[2])
    assert_exact(Y.directions().T @ Y.directions(), torch.eye(3))


def test_cgd_with_checkpoints():
    def make(**options):
        model = classifier()
        optimizer = CGD(model.parameters(), lr=0.5, k=2, prune_k="rand")
        whole = Lyapunov(model, optimizer, k="all")

        def step(t):
            optimizer.zero_grad()
            loss_at(model, t).backward()
            optimizer.step(hessian=model.hessian())

        return TangentMap(model, optimizer, step, 10, **options), whole

    Y, whole = make(memory_budget=least_budget(make))
    assert Y._run._checkpoints
    assert_is(Y, tangent_map(whole), 1e-9)
    assert whole.steps == 10


def test_sparse_gradients_and_momenta_are_rewound():
    def make(**options):
        torch.manual_seed(0)
        model = O2Model(nn.Embedding(3, 2, sparse=True))
        optimizer = optim.SGD(model.parameters(), lr=0.3, momentum=0.5)

        def step(t):
            descend(model, optimizer, lambda: model(torch.tensor([0, t % 3])).prod().sin(), 1)

        return TangentMap(model, optimizer, step, 20, **options)

    Y = make(memory_budget=least_budget(make))
    assert Y._run._checkpoints
    assert torch.equal(torch.ones(6) @ Y, torch.ones(6) @ make())


def test_a_monitor_sees_each_step_once():
    model = classifier()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    monitor = Monitor(model, optimizer)
    TangentMap(model, optimizer, partial(plain_step, model, optimizer), 2)
    plain_step(model, optimizer, 2)
    assert [entry["step"] for entry in monitor.history] == [0, 1, 2]


def test_a_twin_starts_along_the_top_direction():
    Y, vectors = at_rest([3.0, 1, 0.5], 2)
    assert (perturbation("max_chaos", Y, 0.1) @ vectors[:, 0]).abs() == pytest.approx(0.1)
    with pytest.raises(O2Error, match="few thousand"):
        perturbation("max_convergence", Y)


def following(function, steps=3, **options):
    """The map of ``function(model, optimizer, t)``."""
    model = classifier()
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    return TangentMap(model, optimizer, partial(function, model, optimizer), steps, **options)


@pytest.mark.parametrize("length", [3, 10])
def test_a_step_that_does_not_repeat_is_refused(length):
    batches = iter(range(length))
    with pytest.raises(O2Error, match="not from an iterator"):
        following(lambda model, optimizer, t: plain_step(model, optimizer, next(batches)))


def test_a_value_that_one_step_hands_to_the_next_is_refused():
    """Rewinding it would hide how it depends on the parameters."""
    target = [1.0]

    def step(model, optimizer, t):
        descend(model, optimizer, lambda: target[0] * loss_at(model, t), 1)
        target[0] = loss_at(model, t).item()

    with pytest.raises(O2Error, match="does not repeat"):
        following(step)


def test_a_later_step_that_changes_is_refused_and_undone():
    batches = list(range(30))
    make = partial(following, lambda model, sgd, t: plain_step(model, sgd, batches[t]), 30)
    Y = make(memory_budget=least_budget(make))
    end, batches[-2] = position([Y._model]), 0
    with pytest.raises(O2Error, match=r"step\(28\) does not repeat"):
        torch.ones(17) @ Y
    assert torch.equal(position([Y._model]), end)


def test_bad_arguments_and_steps():
    def clamped(model, optimizer, t):
        plain_step(model, optimizer, t)
        model.module[0].weight.data.clamp_(-0.01, 0.01)

    Y = following(plain_step)
    assert Y.shape == (17, 17) and repr(Y) == "TangentMap(17 × 17, 3 steps)"
    assert (torch.ones(17) @ Y).shape == (17,) and not (Y @ torch.zeros(17, 2)).any()
    calls = {
        "steps cannot": partial(following, plain_step, 0),
        "memory_budget must": partial(following, plain_step, memory_budget="much"),
        "must be a function": partial(TangentMap, Y._model, optim.SGD(Y._model.parameters()), 3, 3),
        "stepped none": partial(following, lambda *_: None),
        "weight clipping": partial(following, clamped, 1),
        "declare it": partial(following, partial(plain_step, change=clip)),
        "exponents.k. first": Y.directions,
        "Unknown at": partial(Y.directions, "end"),
        "from 1 to 17": partial(Y.exponents, 18),
        "tol cannot": partial(Y.exponents, 1, tol=0),
        "Y @ v needs": lambda: Y @ torch.ones(3),
        "do not settle": partial(at_rest(torch.linspace(2, 1, 40), 1)[0].exponents, 1, tol=1e-30),
    }
    for message, call in calls.items():
        with pytest.raises(O2Error, match=message):
            call()

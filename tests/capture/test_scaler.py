"""A `GradScaler`'s factor is left out of a read, any other counts, and a doubt is refused."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from o2grad import Lyapunov, O2Error
from tests.helpers.oracle import assert_exact, loop_hessian
from tests.helpers.training import new_scaler, setting


def plain_loss(model, x, y):
    return F.mse_loss(model(x), y)


SCALINGS = {
    "scaled": lambda s, m, x, y: s.scale(m.criterion(m(x), y)),
    "divided first": lambda s, m, x, y: s.scale(m.criterion(m(x), y) * 4 / 4),
    "in a list": lambda s, m, x, y: sum(s.scale([m.criterion(m(x), y) / 2 for _ in range(2)])),
    "watched later": lambda s, m, x, y: m.watch(s.scale(plain_loss(m, x, y))),
    "reduced later": lambda s, m, x, y: m.watch(s.scale((m(x) - y).square()).mean().double()),
    "half watched": lambda s, m, x, y: (
        (s.scale(m.criterion(m(x), y)) + s.scale(plain_loss(m, x, y))) / 2
    ),
    "watched much later": lambda s, m, x, y: m.watch(s.scale(2 * plain_loss(m, x, y)) / 2),
}


@pytest.mark.parametrize("start", [2.0**16, 1000.0])
@pytest.mark.parametrize("name", SCALINGS)
def test_a_scaler_does_not_scale_the_hessian(name, start):
    (model, x, y, _), scaler = (
        setting(torch.float32),
        new_scaler(init_scale=start, growth_interval=1),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        twin = copy.deepcopy(model.module).double()
        expected = loop_hessian(lambda: F.mse_loss(twin(x.double()), y.double()), twin)  # noqa: B023
        optimizer.zero_grad()
        (loss := SCALINGS[name](scaler, model, x, y)).backward()
        scaler.step(optimizer)
        scaler.update()
        for hessian in (model.hessian(), model.hessian(loss)):
            assert_exact(hessian.to_dense(), expected, 1e-5)
            assert_exact(
                hessian.gradient, hessian.flatten(p.grad for p in model.parameters()), 1e-5
            )
    assert scaler.get_scale() == 4 * start


def test_the_hessian_of_a_scaled_loss_that_nobody_watches():
    model, x, y, expected = setting()
    scaler = new_scaler()
    assert_exact(model.hessian(scaler.scale(plain_loss(model, x, y))).to_dense(), expected)


def test_a_copy_of_the_scale_is_refused():
    (model, x, y, _), scaler = setting(torch.float32), new_scaler()
    model.watch(scaler.scale([plain_loss(model, x, y)])[0]).backward()
    with pytest.raises(O2Error, match="GradScaler"):
        model.get_hessian()
    model.criterion(model(x), y).backward(scaler.scale(x.new_ones(())))
    with pytest.raises(O2Error, match="GradScaler"):
        model.get_hessian()


def test_a_factor_of_the_users_own_counts():
    model, x, y, expected = setting()
    factor = torch.tensor(2.0**13, dtype=torch.float32)
    for loss in (
        model.criterion(model(x), y) * factor,
        model.watch(plain_loss(model, x, y) * factor),
    ):
        loss.backward()
        assert_exact(model.get_hessian(), 2**13 * expected)


def test_lyapunov_does_not_follow_a_scaler():
    (model, x, y, _), scaler = setting(torch.float32), new_scaler()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    lyapunov = Lyapunov(model, optimizer, k=2)
    scaler.scale(model.criterion(model(x), y)).backward()
    with pytest.raises(O2Error, match="rescale"):
        scaler.step(optimizer)
    lyapunov.close()


@pytest.mark.parametrize("name", [*SCALINGS, "by a count"])
def test_a_step_searches_no_heap(name):
    (model, x, y, expected), scaler = setting(torch.float32), new_scaler()
    with mock.patch("gc.get_referrers", side_effect=AssertionError):
        if name in SCALINGS:
            SCALINGS[name](scaler, model, x, y).backward()
        else:
            (model.criterion(model(x), y) * x.new_ones(8).sum()).backward()
    assert_exact(model.get_hessian(), expected * (1 if name in SCALINGS else 8), 1e-5)


@pytest.mark.parametrize("factor", [0.25, torch.tensor(0.25, dtype=torch.float32)])
def test_no_name_makes_code_a_scaler(factor):
    model, x, y, expected = setting()
    script = "def scale(self): return loss * factor\nscale(None).backward()"
    variables = {"loss": model.criterion(model(x), y), "factor": factor}
    exec(compile(script, "grad_scaler.py", "exec"), variables)
    assert_exact(model.get_hessian(), expected / 4)


def step_with_a_scaler_that_then_dies(name, model, x, y, updates, **options):
    scaler, optimizer = new_scaler(**options), torch.optim.SGD(model.parameters(), lr=0)
    SCALINGS[name](scaler, model, x, y).backward()
    if updates:
        scaler.step(optimizer)
        scaler.update()
    reference = weakref.ref(scaler)
    del scaler
    if reference():
        gc.collect()
    assert reference() is None


@pytest.mark.parametrize("start", [2.0**16, 0.3])
@pytest.mark.parametrize("name", ["scaled", "in a list"])
def test_a_scaler_of_a_watched_loss_need_not_outlive_the_step(name, start):
    model, x, y, expected = setting(torch.float32)
    step_with_a_scaler_that_then_dies(name, model, x, y, updates=True, init_scale=start)
    assert_exact(model.get_hessian(), expected, 1e-5)


@pytest.mark.parametrize(("start", "updates"), [(2.0**16, False), (1024.0, False), (1000.0, True)])
def test_the_factor_of_a_scaler_that_is_gone_is_refused(start, updates):
    model, x, y, _ = setting(torch.float32)
    step_with_a_scaler_that_then_dies("watched later", model, x, y, updates, init_scale=start)
    with pytest.raises(O2Error, match="GradScaler"):
        model.get_hessian()


def test_the_factor_of_a_scaler_that_is_gone_is_refused_while_the_graph_holds_it():
    model, x, y, _ = setting(torch.float32)
    loss = model.watch(new_scaler().scale(plain_loss(model, x, y)))
    with pytest.raises(O2Error, match="GradScaler"):
        model.hessian(loss)
    loss.backward(retain_graph=True)
    with pytest.raises(O2Error, match="GradScaler"):
        model.get_hessian()


def test_a_copy_of_the_scale_is_refused_after_an_update_too():
    (model, x, y, _), scaler = setting(torch.float32), new_scaler(growth_interval=1)
    model.watch(scaler.scale([plain_loss(model, x, y)])[0]).backward()
    scaler.step(torch.optim.SGD(model.parameters(), lr=0.1))
    scaler.update()
    with pytest.raises(O2Error, match="GradScaler"):
        model.get_hessian()


def test_a_count_that_was_summed_in_place_counts():
    model, x, y, expected = setting()
    count = x.new_zeros((), dtype=torch.float32).add_(5).add_(7)
    (model.criterion(model(x), y) * count).backward()
    assert_exact(model.get_hessian(), 12 * expected)


def test_a_buffer_that_was_set_in_place_counts():
    model, x, y, expected = setting()
    model.register_buffer("beta", x.new_ones((), dtype=torch.float32).add_(3))
    loss = model.watch(plain_loss(model, x, y) * model.beta)
    assert_exact(model.hessian(loss).to_dense(), 4 * expected)
    loss.backward()
    assert_exact(model.get_hessian(), 4 * expected)

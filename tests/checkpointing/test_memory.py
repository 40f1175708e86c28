"""What `recompute` saves, in bytes that operators allocate. `benchmarks/` has the real peaks."""

import gc
import re

import pytest
import torch
from torch import nn

from o2grad import O2Error, O2Model, recompute
from tests.helpers.recomputed import (
    AllocationCounter,
    cell_loop,
    densenet,
    loss_of,
    peak_of,
    repeated,
    stack,
    tapped,
    transformer,
)

pytestmark = pytest.mark.cpu

# Each with the factors that it must save at first and at second order.
DEEP = {
    "mlp": lambda: (stack(64, 8), torch.randn(256, 8), 4, 3.5),
    "functional": lambda: (repeated(lambda h: h.sin() * h.cos(), 16), torch.randn(256, 4), 3, 2),
    "densenet": lambda: (densenet(12), torch.randn(8, 2, 8, 8), 2, 1.5),
    "transformer": lambda: (transformer(6, 8), torch.randn(16, 16, 8), 2.5, 2),
    "cell loop": lambda: (cell_loop(8, every_step=False), torch.randn(25, 64, 2), 3, 2),
    "outputs": lambda: (nn.Sequential(stack(48, 8), tapped(2, 8)), torch.randn(256, 8), 2.5, 2),
}


@pytest.fixture(autouse=True)
def only_reference_counts():
    gc.disable()
    yield
    gc.enable()


def train(net, x):
    return lambda: loss_of(net(x)).backward()


def product(net, x):
    def step():
        parameters = list(net.parameters())
        gradient = torch.autograd.grad(loss_of(net(x)), parameters, create_graph=True)
        torch.autograd.grad(gradient, parameters, [p.detach() for p in parameters])

    return step


@pytest.mark.parametrize("name", DEEP)
def test_both_orders_save(name):
    net, x, first, second = DEEP[name]()
    lean = recompute(net, x)
    assert first * peak_of(train(lean, x)) < peak_of(train(net, x))
    assert second * peak_of(product(lean, x)) < peak_of(product(net, x))


@pytest.mark.parametrize("family", [nn.LSTM, nn.GRU])
def test_recurrent_layers_save_along_time(family):
    net, x = family(2, 8, batch_first=True), torch.randn(32, 64, 2)

    def last_step(module):
        return lambda: module(x)[0][:, -1].sum().backward()

    assert 3 * peak_of(last_step(recompute(net, x))) < peak_of(last_step(net))


@pytest.mark.parametrize("name", ["mlp", "transformer", "densenet"])
def test_budgets_hold_and_more_room_means_less_work(name):
    net, x, *_ = DEEP[name]()
    with pytest.raises(O2Error, match="least that would do") as refusal:
        recompute(net, x, budget="1 kB")
    least = int(re.search(r"is (\d+) bytes", str(refusal.value))[1])
    train(net, x)()
    calls = []
    for budget in (least, 2 * least, 100 * least):
        lean = recompute(net, x, budget=budget)
        with AllocationCounter() as counter:
            lean(x).sum().backward()
        assert counter.peak <= budget
        calls.append(len(counter.calls))
    with AllocationCounter() as counter:
        net(x).sum().backward()
    assert calls[0] > calls[1] > calls[2] == len(counter.calls)
    assert "Nothing is recomputed" in lean.explain()


def test_it_plans_again_when_the_mode_changes():
    net, x = stack(40, 8, nn.Tanh, nn.Dropout).eval(), torch.randn(256, 8)
    lean, expected = recompute(net, x), recompute(net.train(), x)
    assert 3 * peak_of(train(lean, x)) < peak_of(train(net, x))
    assert lean.explain() == expected.explain()


def test_nothing_is_left_after_a_step():
    net, x, *_ = DEEP["mlp"]()
    lean = recompute(net, x)
    train(lean, x)()
    with AllocationCounter() as counter:
        (output := lean(x)).sum().backward()
        assert counter.now < 1.1 * output.nbytes
        del output
        lean(x)
        product(lean, x)()
        assert counter.now == 0


def test_an_unread_watched_step_saves_and_its_record_can_be_dropped():
    net, x, *_ = DEEP["mlp"]()
    train(net, x)()
    model = O2Model(recompute(net, x))
    with AllocationCounter() as counter:
        model.watch(loss_of(output := model(x))).backward()
        model.clear_cache()
    assert 2 * counter.peak < peak_of(train(net, x))
    assert counter.now < 1.1 * output.nbytes

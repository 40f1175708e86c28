"""The reads that make their own forward pass all treat a model and a batch alike."""

import random
import threading
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from o2grad import O2Model, check
from tests.helpers import zoo
from tests.helpers.oracle import assert_exact, loop_hessian, watched

MSE = nn.MSELoss()
READS = {
    "from_input": lambda model, x, y: model.get_hessian_from_input(x, y),
    "budgeted": lambda model, x, y: model.get_hessian_from_input(x, y),
    "per_batch": lambda model, x, y: model.get_hessian_from_input(x, y, per_batch=True),
    "hessian_over": lambda model, x, y: model.hessian_over([(x, y)]).to_dense(),
}
WHOLE = [name for name in READS if name != "per_batch"]


def read(name, net, criterion, x, y):
    model = O2Model(net, criterion, memory_budget="1GB" if name == "budgeted" else None)
    return READS[name](model, x, y)


def slope(output, x):
    return torch.autograd.grad(output.sum(), x, create_graph=True)[0]


class Noisy(nn.Module):
    """Adds noise from a generator of its own, and from Python's, to the input of `function`."""

    def __init__(self, function):
        super().__init__()
        self.function, self.generator = function, torch.Generator("cpu").manual_seed(1)

    def forward(self, x, *others):
        noise = torch.randn(x.shape, generator=self.generator, device="cpu").to(x)
        return self.function(x + noise + random.random(), *others)


@pytest.mark.parametrize("name", WHOLE)
def test_every_generator_stays(name):
    net, criterion, x, y = Noisy(zoo.mlp()), Noisy(MSE), torch.randn(6, 3), torch.randn(6, 2)
    found = read(name, net, criterion, x, y)
    assert_exact(found, loop_hessian(lambda: criterion(net(x), y), net))


@pytest.mark.parametrize("name", READS)
def test_the_input_and_the_target_stay(name):
    net, x = nn.Sequential(nn.ReLU(inplace=True), zoo.mlp(out=3)), torch.randn(6, 3)
    given, expected = x.clone(), loop_hessian(lambda: MSE(net(x.clone()), x), net)
    found = read(name, net, lambda out, y: y.sub_(out).square().mean(), given, given)
    assert_exact(found, expected)
    assert torch.equal(given, x)


def test_from_input_makes_one_forward_pass():
    net, passes = nn.Bilinear(2, 3, 2), []
    net.register_forward_hook(lambda *_: passes.append(0))
    a, b, y = torch.randn(5, 2), torch.randn(5, 3), torch.randn(5, 2)
    expected = loop_hessian(lambda: MSE(net(a, b), y), net)
    for inputs in ((a, b), {"input2": b, "input1": a}):
        passes.clear()
        assert_exact(O2Model(net, MSE).get_hessian_from_input(inputs, y), expected)
        assert len(passes) == 1


@pytest.mark.parametrize("name", READS)
def test_a_list_is_one_argument(name):
    net = zoo.Net(lambda m, parts: m.body(parts[0] * parts[1]), body=zoo.mlp())
    x, y = [torch.randn(6, 3), torch.randn(6, 3)], torch.randn(6, 2)
    assert_exact(read(name, net, MSE, x, y), loop_hessian(lambda: MSE(net(x), y), net))


@dataclass
class Box:
    value: torch.Tensor


def test_tensors_in_dataclasses_are_split_and_weighted():
    net = zoo.Net(lambda m, box: Box(m.body(box.value)), body=zoo.mlp())
    x, y = torch.randn(7, 3), torch.randn(7, 2)
    found = read("per_batch", net, lambda out, y: 2 * MSE(out.value, y.value), Box(x), Box(y))
    assert_exact(found, loop_hessian(lambda: 2 * MSE(net.body(x), y), net))


@pytest.mark.parametrize("name", WHOLE)
@pytest.mark.parametrize("tracked_by", ["the user", "the net"])
def test_a_criterion_that_differentiates_by_its_target(name, tracked_by):
    def criterion(output, x):
        return slope(output, x).square().mean()

    net = zoo.Net(lambda m, x: m.body(x.requires_grad_()), body=zoo.mlp())
    x = torch.randn(6, 3, requires_grad=tracked_by == "the user")
    found = read(name, net, criterion, x, x)
    assert x.requires_grad == (tracked_by == "the user")
    assert_exact(found, loop_hessian(lambda: criterion(net(x), x), net))


@pytest.mark.parametrize("name", WHOLE)
def test_a_criterion_that_holds_the_input(name):
    def criterion(output, y):
        return (slope(output, x) - y).square().mean()

    net, x, y = zoo.mlp(), torch.randn(6, 3, requires_grad=True), torch.randn(6, 3)
    assert_exact(read(name, net, criterion, x, y), loop_hessian(lambda: criterion(net(x), y), net))


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("make", [lambda codes: codes, torch.sin], ids=["a parameter", "a graph"])
def test_an_input_that_depends_on_the_parameters(name, make):
    net = zoo.Net(lambda m, x: m.body(x), body=zoo.mlp(), codes=nn.Parameter(torch.randn(6, 3)))
    y = torch.randn(6, 2)
    expected = loop_hessian(lambda: MSE(net(make(net.codes)), y), net)
    assert_exact(read(name, net, MSE, make(net.codes), y), expected)


class Doubling(O2Model):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("name", ["from_input", "hessian_over"])
def test_a_subclass_and_its_hooks_take_part(name):
    net, x, y = zoo.mlp(), torch.randn(6, 3), torch.randn(6, 2)
    model = Doubling(net, MSE)
    model.register_forward_hook(lambda module, inputs, output: output.sin())
    assert_exact(READS[name](model, x, y), loop_hessian(lambda: MSE((2 * net(x)).sin(), y), net))


def test_a_disabled_model_is_readable_in_its_own_pass_and_in_no_other_thread():
    def step():
        kinds.append(type(model.watch(torch.ones((), requires_grad=True).exp())))

    def elsewhere(*_):
        thread = threading.Thread(target=step)
        thread.start()
        thread.join()

    # A derivative of LayerNorm within the forward pass needs that pass to be made readable.
    net, criterion, (x,), y = zoo.CASES["input_derivative_layernorm"]()
    model, kinds = O2Model(net, criterion), []
    expected = model.get_hessian_from_input(x, y)
    model.disable_o2backprop()
    net.register_forward_hook(elsewhere)
    assert_exact(model.get_hessian_from_input(x, y), expected)
    check(model, x, y)
    assert set(kinds) == {torch.Tensor}


def test_from_input_undoes_what_the_forward_pass_does_to_parameters():
    table = nn.Embedding(4, 3, max_norm=0.1)
    before = table.weight.detach().clone()
    O2Model(table, nn.MSELoss()).get_hessian_from_input(torch.arange(4), torch.ones(4, 3))
    assert torch.equal(table.weight, before)


def test_a_dictionary_whose_key_is_the_name_of_the_first_argument():
    class Takes(nn.Linear):
        def forward(self, x, scale=1.0):
            return scale * super().forward(x["x"]).sin()

    net, batch, y = Takes(3, 2), {"x": torch.randn(4, 3)}, torch.randn(4, 2)
    model, expected = watched(net, nn.MSELoss(), batch, y)
    assert_exact(model.get_hessian_from_input(batch, y), expected)


def test_a_mapping_still_goes_whole_to_a_net_that_takes_one():
    class Whole(nn.Linear):
        def forward(self, x):
            return super().forward(x["x"])

    net, x, y = Whole(2, 1), {"x": torch.randn(3, 2)}, torch.randn(3, 1)
    expected = loop_hessian(lambda: F.mse_loss(net(x), y), net)
    assert_exact(O2Model(net, F.mse_loss).hessian_over([(x, y)]).to_dense(), expected)


class ReadOnly(dict):
    def __setitem__(self, key, value):
        raise TypeError("read-only")


def tagged(x):
    x.gain = 3
    return x


INPUTS = {
    "packed": (lambda x: nn.utils.rnn.pack_sequence([x]), lambda packed: packed.data),
    "with an attribute": (tagged, lambda x: x * getattr(x, "gain", 1)),
    "read-only": (lambda x: ReadOnly(features=x), lambda batch: batch["features"]),
}


@pytest.mark.parametrize("form", INPUTS)
@pytest.mark.parametrize("name", ["from_input", "hessian_over"])
def test_the_net_gets_its_input_in_the_form_that_it_was_given(name, form):
    wrap, unwrap = INPUTS[form]
    net = zoo.Net(lambda m, x: m.body(unwrap(x)), body=zoo.mlp(nn.Tanh()))
    x, y = wrap(torch.randn(5, 3)), torch.randn(5, 2)
    assert_exact(read(name, net, MSE, x, y), loop_hessian(lambda: MSE(net(x), y), net))


def test_a_criterion_that_differentiates_by_a_part_of_the_input():
    def criterion(output, t):
        return torch.autograd.grad(output.sum(), t, create_graph=True)[0].square().mean()

    net, t = zoo.mlp(nn.Tanh()), torch.randn(5, 1, requires_grad=True)
    x = torch.cat([t, torch.randn(5, 2)], 1)
    expected = loop_hessian(lambda: criterion(net(x), t), net)
    assert_exact(read("from_input", net, criterion, x, t), expected)


def test_a_hook_on_the_criterion_takes_part():
    x, y = torch.randn(5, 3), torch.randn(5, 2)
    model, expected = watched(zoo.mlp(nn.Tanh()), MSE, x, y)
    model.criterion.register_forward_hook(lambda _, __, loss: 3 * loss)
    assert_exact(model.get_hessian_from_input(x, y), 3 * expected)

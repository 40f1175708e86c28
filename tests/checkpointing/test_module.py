"""A recomputed module stands in for the user's, and leaves it as it was."""

import copy
import io
import pickle
import random

import pytest
import torch
from torch import nn

from o2grad import O2Error, O2Model, recompute
from o2grad.checkpointing import seam
from o2grad.state.rng import RandomState
from tests.helpers.recomputed import MODELS, Net, linears, loss_of, stack


@pytest.fixture
def net():
    return stack(8, 4, lambda: nn.BatchNorm1d(4), nn.Tanh)


@pytest.fixture
def x():
    return torch.randn(40, 4)


def saved(module):
    torch.save(module, file := io.BytesIO())
    return file.getvalue()


def gradients(module, x):
    return torch.autograd.grad(loss_of(module(x)), list(module.parameters()))


def test_names_and_state_are_the_originals(net, x):
    net.gain = nn.Parameter(torch.ones(1))
    lean = recompute(net, x)
    assert lean.module is net
    assert lean[0] is net[0]
    lean.apply((visited := []).append)
    assert visited[-1] is net
    assert list(lean.named_parameters()) == list(net.named_parameters())
    assert [name for name, _ in lean.named_modules()] == [name for name, _ in net.named_modules()]
    state = {name: value + 1 for name, value in net.state_dict().items()}
    lean.load_state_dict(state)
    torch.testing.assert_close(net.state_dict(), state)
    outer = nn.Sequential(lean)
    outer.load_state_dict({f"0.{name}": value - 1 for name, value in state.items()})
    torch.testing.assert_close(outer.state_dict()["0.gain"], torch.ones(1))


def test_modes_and_attributes_are_shared(net, x):
    lean = recompute(net, x)
    assert nn.Sequential(lean).eval()[0] is lean
    assert not (lean.training or net.training or net[1].training)
    net.train()
    lean.temperature = 2
    assert (lean.training, net.temperature) == (True, 2)
    del lean.temperature
    assert not hasattr(lean, "temperature")


def test_the_example_leaves_no_trace(x):
    def run(m, x):
        m.calls += 1
        m.noise.append(random.random())
        m.last = m.body(x.mul_(2)) * torch.rand(4, generator=m.generator)
        return m.last

    body, generator = (
        MODELS["dropout and batch norm"]()[0],
        torch.Generator(torch.get_default_device()),
    )
    net = Net(run, body=body, calls=0, noise=[], generator=generator)

    def state():
        return copy.deepcopy([net.state_dict(), x, generator.get_state(), torch.get_rng_state()])

    before, seed = state(), random.getstate()
    recompute(net, x)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert (net.calls, net.noise, hasattr(net, "last"), random.getstate()) == (0, [], False, seed)
    assert all(parameter.grad is None for parameter in net.parameters())


def test_the_example_leaves_no_trace_outside_the_module(x):
    total, generator, shared = (
        torch.zeros(4),
        torch.Generator(torch.get_default_device()),
        nn.BatchNorm1d(4),
    )

    def run(m, x):
        total[:2].add_(1)
        total.mul_(3)
        m.seen.resize_(len(x)).fill_(1)
        return m.body(shared(x)) * torch.rand(4, generator=generator)

    net = Net(run, body=stack(8, 4))
    net.register_buffer("seen", torch.zeros(1))

    def state():
        return copy.deepcopy([total, generator.get_state(), shared.state_dict(), net.seen])

    before = state()
    recompute(net, x)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: torch.load(io.BytesIO(saved(m)), weights_only=False)],
    ids=["deepcopy", "save"],
)
def test_copies_are_independent_and_carry_no_cache(net, x, duplicate):
    lean = recompute(net, x)
    size = len(saved(lean))
    pending = lean.float()(x.float()), lean.double()(x)
    assert len(saved(lean)) == size
    del pending
    twin, expected = duplicate(lean), gradients(net, x)
    nn.init.zeros_(net[0].weight)
    assert twin.explain() == lean.explain()
    assert twin[0] is twin.module[0] is not net[0]
    torch.testing.assert_close(gradients(twin, x), expected)
    assert b"o2grad" not in pickle.dumps(lean.module)


def test_casts_reach_the_original():
    net, x = nn.GRU(2, 3).float(), torch.randn(30, 4, 2)
    lean = recompute(net, x.float()).double()
    assert net.weight_hh_l0.dtype == torch.float64
    torch.testing.assert_close(gradients(lean, x), gradients(net, x))


def test_it_says_when_it_can_save_nothing(x):
    for net in (nn.Linear(4, 4), nn.Identity(), stack(8, 4).requires_grad_(False)):
        with pytest.warns(UserWarning, match="can save nothing"):
            lean = recompute(net, x)
        assert "can save nothing" in lean.explain()
        assert torch.equal(lean(x), net(x))


def test_bad_arguments(net, x):
    with pytest.raises(O2Error, match=r"nn\.Module instance"):
        recompute(torch.tanh, x)
    with pytest.raises(O2Error, match="budget must be"):
        recompute(net, x, budget="plenty")
    with pytest.raises(O2Error, match="fails on the example, with TypeError"):
        recompute(net)
    with pytest.raises(O2Error, match="lazy parameters"):
        recompute(nn.LazyLinear(3), x)


@pytest.mark.parametrize("victim", ["input", "bias", "activation"])
def test_an_overwritten_tensor_is_refused(x, victim):
    def run(m, x):
        for layer in m.layers:
            x = layer(x + 1).tanh()
            x = x.add_(1) if m.spoil and layer is m.layers[1] else x
        return x

    lean = recompute(net := Net(run, layers=linears(12, 4), spoil=victim == "activation"), x)
    loss = loss_of(lean(x))
    with torch.no_grad():
        {"input": x, "bias": net.layers[0].bias}.get(victim, loss.clone()).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("watched", [False, True])
def test_a_second_backward_needs_a_retained_graph(net, x, watched):
    expected = gradients(net, x)[0]
    model = O2Model(recompute(net, x))
    output = model(x)
    for retain in (True, False):
        (model.watch(loss_of(output)) if watched else loss_of(output)).backward(retain_graph=retain)
    torch.testing.assert_close(net[0].weight.grad, 2 * expected)
    with pytest.raises(RuntimeError, match="a second time"):
        loss_of(output).backward()


def test_the_generator_of_every_device_is_rewound(monkeypatch):
    devices = [torch.device("cuda", index) for index in (0, 1)]
    states = dict(zip(devices, "ab", strict=True))
    monkeypatch.setattr(torch.cuda, "get_rng_state", states.get)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda s, device: states.update({device: s}))
    before = RandomState.of_operator(([devices[0]], {"device": devices[1]}))
    states.update(zip(devices, "cd", strict=True))
    with before.rewound():
        assert list(states.values()) == ["a", "b"]
    assert list(states.values()) == ["c", "d"]


class Ending(nn.Module):
    def __init__(self, end):
        super().__init__()
        self.body, self.head, self.end = stack(8, 4), nn.Linear(4, 4), end
        self.average = torch.ones(4)

    def forward(self, x):
        return self.end(self, self.head(self.body(x)))


@pytest.mark.parametrize(
    "end",
    [lambda _, h: (h, h[:, :2]), lambda _, h: (h[:, :2], h), lambda _, h: (h[:, :2], h[:, :3])],
)
def test_outputs_that_alias_each_other_still_do(end):
    net, x, found = Ending(end), torch.randn(16, 4), []
    for module in (net, recompute(net, x)):
        first, second = module(x)
        loss = first.mul_(2).sin().sum() + second.sin().sum()
        found.append(torch.autograd.grad(loss, list(net.parameters())))
    torch.testing.assert_close(*found)


def test_a_hooked_tensor_that_the_output_views_gets_its_gradient():
    net, x, kept = Ending(lambda _, h: h.flatten()), torch.randn(16, 4), []
    lean = recompute(net, x)
    net.head.register_forward_hook(lambda module, inputs, output: kept.append(output))
    output = lean(x)
    assert torch.equal(torch.autograd.grad(output.sum(), kept)[0], torch.ones(16, 4))


@pytest.mark.parametrize("keep", [lambda output: output, list], ids=["the tuple", "its tensors"])
def test_outputs_that_a_hook_keeps_are_the_ones_returned(keep):
    net, x, kept = Ending(lambda _, h: (h.sin(), h.cos())), torch.randn(16, 4), []
    lean = recompute(net, x)
    net.register_forward_hook(lambda module, inputs, output: kept.append(keep(output)))
    first, second = lean(x)
    found = torch.autograd.grad((first * second).sum(), kept[0])
    torch.testing.assert_close(found, (second, first))


@pytest.mark.parametrize("last", [torch.sin, torch.t], ids=["own memory", "a view"])
def test_an_output_that_is_returned_twice_is_chained_and_stays_one_tensor(last):
    net, x = Ending(lambda _, h: {"a": (y := last(h)), "b": [y, 3]}), torch.randn(16, 4)
    output = recompute(net, x)(x)
    assert output["a"] is output["b"][0] and output["b"][1] == 3
    assert seam.is_segment(output["a"].grad_fn)


def test_two_passes_that_update_a_plain_attribute():
    def centre(net, h):
        net.average.data.mul_(0.5).add_(h.detach().mean(0))
        return (h - net.average).sin().square().tanh()

    net, x, found = Ending(centre), torch.randn(16, 4), []
    lean = recompute(net, x)
    for module in (net, lean):
        net.average.fill_(1)
        found.append(torch.autograd.grad((module(x) * module(-x)).sum(), list(net.parameters())))
    torch.testing.assert_close(*found)
    assert lean and len(recompute(net.body, x)) == len(net.body)

"""`check` finds hidden faults, names them, and raises no false alarm."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from o2grad import O2Error, O2Model, check, recompute
from tests.helpers.oracle import assert_exact, watched
from tests.helpers.zoo import Net, mlp, sandwich


class Stale(torch.autograd.Function):
    """``h + size * h²``, whose backward drops the curvature."""

    @staticmethod
    def forward(ctx, h, size):
        ctx.slope = 1 + 2 * size * h
        return h + size * h * h

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.slope, None


class Sound(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h**3

    @staticmethod
    def backward(ctx, upstream):
        return upstream * 3 * ctx.saved_tensors[0] ** 2


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, upstream):
        return -upstream


def data(dtype=torch.float64, rows=6):
    return torch.randn(rows, 3, dtype=dtype), torch.randn(rows, 2, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("size", [1, 1e-3])
def test_names_the_function_among_sound_ones(size, dtype):
    parts = {
        "first": nn.Linear(3, 4),
        "sound": Net(lambda _, h: Sound.apply(h)),
        "second": nn.Linear(4, 4),
        "culprit": Net(lambda _, h: Stale.apply(h, size)),
        "relu": nn.ReLU(),
        "drop": nn.Dropout(0.2),
        "third": nn.Linear(4, 4),
        "later": Net(lambda _, h: Sound.apply(h)),
        "last": nn.Linear(4, 2),
    }
    net = nn.Sequential()
    for name, part in parts.items():
        net.add_module(name, part)
    message = "layers 'first', 'second'. Suspect the Function Stale in the layer 'culprit'"
    with pytest.raises(O2Error, match=message):
        check(O2Model(net, nn.MSELoss()).to(dtype), *data(dtype))


def test_a_fault_in_the_criterion():
    model = O2Model(mlp(), lambda out, y: Stale.apply(out - y, 1).sum())
    with pytest.raises(O2Error, match=r"Function Stale, after .* layer '2'"):
        check(model, *data())


def test_a_backward_that_is_not_the_gradient():
    model = O2Model(mlp(), lambda out, y: Reversed.apply(F.mse_loss(out, y)))
    with pytest.raises(O2Error, match=r"The gradient differs.*layers '0', '2'.*Function Reversed"):
        check(model, *data())


def test_a_detached_value():
    model = O2Model(sandwich(lambda h: h / h.detach().std()), nn.MSELoss())
    with pytest.raises(O2Error, match=r"layers '0', '2'.*detach\(\)"):
        check(model, *data())


class Stubborn(nn.Module):
    """Cannot run in float64."""

    def forward(self, h):
        if h.dtype != torch.float32:
            raise TypeError("float32 only")
        return h.tanh()


def test_a_model_that_insists_on_float32():
    check(O2Model(mlp(Stubborn()), nn.MSELoss()).float(), *data(torch.float32))
    faulty = mlp(Stubborn(), Net(lambda _, h: Stale.apply(h, 3)))
    with pytest.raises(O2Error, match="Stale"):
        check(O2Model(faulty, nn.MSELoss()).float(), *data(torch.float32))


def zeroed(net, *layers):
    for layer in layers:
        for parameter in net[layer].parameters():
            parameter.data.zero_()
    return net


def deep_relu():
    hidden = [part for _ in range(4) for part in (nn.Linear(64, 64), nn.ReLU(inplace=True))]
    return nn.Sequential(nn.Linear(3, 64), nn.ReLU(), *hidden, nn.Linear(64, 2))


def with_table(table):
    return Net(lambda m, x: m.body(x * m.table(torch.arange(len(x)) % 4)), body=mlp(), table=table)


def renormalised(net):
    net(torch.randn(4, 3))
    return net


WEIGHTS = torch.linspace(1, 2, 4, dtype=torch.float32)
SOUND = {
    "all on a kink": lambda: zeroed(mlp(nn.ReLU()), 0),
    "all zero": lambda: zeroed(mlp(nn.ReLU()), 0, 2),
    "curvature jumps": lambda: zeroed(sandwich(lambda h: F.elu(h) + h.relu().square()), 0),
    "ties": lambda: zeroed(sandwich(lambda h: h.amax(1, keepdim=True) + h), 0),
    "many kinks": deep_relu,
    "dead": lambda: sandwich(lambda h: (h - 100).relu()),
    "saturated": lambda: sandwich(lambda h: (300 * h).tanh()),
    "bias before BatchNorm": lambda: mlp(nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.5)),
    "Python's generator": lambda: sandwich(lambda h: h.sin() * random.random()),
    "casts to float32": lambda: sandwich(lambda h: h.float().softmax(1, torch.float32).to(h.dtype)),
    "float32 constant": lambda: sandwich(
        lambda h: (h @ WEIGHTS.to(h.device).diag().type_as(h)).sin()
    ),
    "a detach that cancels": lambda: sandwich(lambda h: (h - h.detach().max()).softmax(1)),
    "works on its input": lambda: nn.Sequential(nn.LeakyReLU(0.5, inplace=True), mlp()),
    "max_norm": lambda: with_table(nn.Embedding(4, 3, max_norm=1.0)),
    "on max_norm": lambda: renormalised(with_table(nn.Embedding(4, 3, max_norm=1.0))),
    "padding row": lambda: with_table(nn.Embedding(4, 3, 1)),
    "lazy": lambda: mlp(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Tanh()),
    "recomputed": lambda: recompute(mlp(*[nn.Tanh() for _ in range(16)]), torch.randn(200, 3)),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("name", SOUND)
def test_no_false_alarm(name, dtype):
    torch.set_default_dtype(dtype)
    for seed in range(2):
        assert check(O2Model(SOUND[name](), nn.MSELoss()), *data(dtype, 200), seed=seed) is None


def test_no_false_alarm_at_a_minimum():
    net, (x, _) = mlp(), data()
    assert check(O2Model(net, nn.MSELoss()), x, net(x).detach()) is None


def test_what_it_cannot_confirm_is_not_passed_in_silence():
    model = O2Model(mlp(Stubborn(), Net(lambda _, h: h + (1e5 * h).sin().abs())), nn.MSELoss())
    with pytest.warns(UserWarning, match="kept it from confirming the layer"):
        check(model.float(), *data(torch.float32))


def test_passes_that_differ_are_refused():
    generator = torch.Generator(torch.get_default_device())
    net = sandwich(lambda h: h * torch.rand(4, generator=generator))
    with pytest.raises(O2Error, match="different losses"):
        check(O2Model(net, nn.MSELoss()), *data())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_leaves_everything_as_it_was(mode):
    net, (x, y) = mlp(nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh()), data()
    model, expected = watched(net, nn.MSELoss(), x, y)
    parameters = list(net.parameters())
    before = copy.deepcopy([net.state_dict(), [p.grad for p in parameters], torch.get_rng_state()])
    with mode():
        check(model, x.clone(), y)
    assert all(old is new for old, new in zip(parameters, net.parameters(), strict=True))
    after = [net.state_dict(), [p.grad for p in parameters], torch.get_rng_state()]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert_exact(model.get_hessian(), expected)


def remembering(m, x):
    output = m.body(x) + getattr(m, "memory", 0)
    m.memory = output.detach()
    return output


def test_shared_modules_and_plain_attributes_are_put_back():
    torch.set_default_dtype(torch.float32)
    shared, (x, y) = nn.Linear(4, 4), data(torch.float32)
    net = Net(remembering, body=mlp(shared, nn.Tanh(), shared), alias=shared)
    parameters = list(net.parameters())
    check(O2Model(net, nn.MSELoss()), x, y)
    assert all(old is new for old, new in zip(parameters, net.parameters(), strict=True))
    assert net(x).dtype == torch.float32


def test_a_criterion_with_its_own_references_to_the_parameters():
    weight = (net := mlp())[0].weight
    model = O2Model(net, lambda out, y: F.mse_loss(out, y) + Stale.apply(weight, 1).sum())
    before = weight.detach().clone()
    with pytest.raises(O2Error, match=r"layer '0'\. Suspect the Function Stale"):
        check(model, *data())
    assert torch.equal(weight, before)


def test_a_criterion_that_differentiates_by_the_input():
    def residual(u, x):
        return torch.autograd.grad(u.sum(), x, create_graph=True)[0].square().mean()

    x = data(torch.float32)[0].requires_grad_()
    assert check(O2Model(mlp(nn.LayerNorm(4), nn.Tanh()), residual).float(), x, x) is None


def test_bad_arguments():
    with pytest.raises(O2Error, match=r"O2Model\(net, criterion\)"):
        check(mlp(), *data())
    with pytest.raises(O2Error, match="directions"):
        check(O2Model(mlp(), nn.MSELoss()), *data(), directions=0)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_scripted_layer_gets_its_parameters_back():
    net = nn.Sequential(torch.jit.script(nn.Linear(3, 4)), nn.Tanh(), nn.Linear(4, 2)).float()
    before = list(net.parameters())
    check(O2Model(net, nn.MSELoss()), *data(torch.float32))
    assert list(map(id, net.parameters())) == list(map(id, before))


def test_a_gradient_scaled_by_frequency_is_refused():
    net = with_table(nn.Embedding(4, 3, 1, scale_grad_by_freq=True))
    with pytest.raises(O2Error, match="scale_grad_by_freq to False"):
        check(O2Model(net, nn.MSELoss()), *data(torch.float64, 200))

"""Losses that differentiate the network, through the layers whose fused derivatives are wrong."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from o2grad import O2Error, O2Model, recompute
from tests.helpers import zoo
from tests.helpers.oracle import assert_every_read_exact, assert_exact, flat, loop_hessian
from tests.helpers.zoo import Net, mlp, shake

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")


def standardised(x, axes, epsilon):
    centred = x - x.mean(axes, keepdim=True)
    return centred / (centred.square().mean(axes, keepdim=True) + epsilon).sqrt()


def affine(layer, y, shape=(-1,)):
    weight, bias = getattr(layer, "weight", None), getattr(layer, "bias", None)
    y = y if weight is None else y * weight.view(shape)
    return y if bias is None else y + bias.view(shape)


def over(axes, shape=(-1,)):
    return lambda layer, x: affine(layer, standardised(x, axes, layer.eps), shape)


class Functional(nn.Module):
    """Has a shift but no gain, and takes the batch apart, so that the layer sees strides."""

    eps = 0.01

    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return F.layer_norm(x.transpose(0, 1), (4,), None, self.bias, self.eps).transpose(0, 1)


NORMS = {
    "layer": (lambda: nn.LayerNorm(4), over(-1)),
    "layer, no bias": (lambda: nn.LayerNorm(4, 0.3, bias=False), over(-1)),
    "layer, bare": (lambda: nn.LayerNorm((2, 4), elementwise_affine=False), over((1, 2))),
    "functional": (Functional, over(-1)),
    "batch": (lambda: nn.BatchNorm1d(2, track_running_stats=False), over((0, 2), (-1, 1))),
    "batch, bare": (lambda: nn.BatchNorm1d(2, 0.3, 0, False, False), over((0, 2))),
    "instance": (lambda: nn.InstanceNorm1d(2, affine=True), over(2, (-1, 1))),
    "group": (lambda: nn.GroupNorm(1, 2), over((1, 2), (-1, 1))),
}


def nets(name):
    """A net with the fused layer, and its twin with that layer written out."""
    build, by_hand = NORMS[name]
    fused = mlp(nn.Tanh(), shake(build()), nn.Tanh(), out=1)
    twin = copy.deepcopy(fused)
    twin[2].forward = lambda x: by_hand(twin[2], x)
    return fused, twin


def by_autograd(order):
    def derivative(net, x):
        x = x.clone().requires_grad_()
        u = net(x)
        for _ in range(order):
            u = torch.autograd.grad((u * x.detach()).sum(), x, create_graph=True)[0]
        return u

    return derivative


def by_dual_numbers(net, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(net(forward_ad.make_dual(x, x.cos()))).tangent


DERIVATIVES = {
    "slope": by_autograd(1),
    "second": by_autograd(2),
    "third": by_autograd(3),
    "dual": by_dual_numbers,
    "func.grad": lambda net, x: torch.func.grad(lambda x: net(x).sum())(x),
    "func.jvp": lambda net, x: torch.func.jvp(net, (x,), (x.cos(),))[1],
    "jacrev twice": lambda net, x: torch.func.jacrev(torch.func.jacrev(lambda x: net(x).sum(1)))(x),
    "func.hessian": lambda net, x: torch.func.hessian(lambda x: net(x).sum())(x),
}
X = torch.randn(3, 2, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def loss_of(derivative, net):
    return derivative(net, X.to(torch.get_default_device())).sin().sum()


@pytest.mark.parametrize("how", DERIVATIVES)
@pytest.mark.parametrize("name", NORMS)
def test_normalisations(name, how):
    (fused, twin), derivative = nets(name), DERIVATIVES[how]
    expected = loop_hessian(lambda: loss_of(derivative, twin), twin)
    loss_of(derivative, twin).backward()
    gradient = flat([p.grad for p in twin.parameters()], twin.parameters())

    around = O2Model(fused)
    inside = O2Model(Net(lambda m, x: derivative(m.body, x), body=fused))
    for model, loss in [
        (around, loss_of(derivative, around)),
        (inside, loss_of(Net.__call__, inside)),
    ]:
        fused.zero_grad()
        model.watch(loss).backward()
        assert_exact(flat([p.grad for p in fused.parameters()], fused.parameters()), gradient)
        assert_exact(model.get_hessian(), expected)

    # Without the wrapper, it is exact or refused.
    model = O2Model(fused)
    model.watch(loss_of(derivative, fused)).backward()
    if how in ("slope", "func.grad") or name == "group":
        assert_every_read_exact(model, expected)
    else:
        with pytest.raises(O2Error, match=r"_norm.*layer '\d'.*Call the O2Model itself"):
            model.get_hessian()


@pytest.mark.parametrize("name", ["layer", "batch"])
@pytest.mark.parametrize("how", ["checkpoint", "recompute"])
def test_slope_of_a_recomputed_net(name, how):
    fused, twin = nets(name)
    expected = loop_hessian(lambda: loss_of(by_autograd(1), twin), twin)
    if how == "checkpoint":
        model = O2Model(Net(lambda m, x: checkpoint(m.body, x, use_reentrant=False), body=fused))
    else:
        model = O2Model(recompute(fused, torch.randn(3, 2, 3, requires_grad=True)))
    model.watch(loss_of(by_autograd(1), model)).backward()
    assert_exact(model.get_hessian(), expected)


def test_running_statistics_are_updated_once():
    model, x = O2Model(net := mlp(nn.BatchNorm1d(4), out=1)), torch.randn(5, 3)
    plain = copy.deepcopy(net)
    for derivative in (by_autograd(2), by_dual_numbers):
        model.watch(derivative(model, x).sin().sum()).backward()
        model.get_hessian()
        plain(x)
    torch.testing.assert_close(net.state_dict(), plain.state_dict())


def normalised(length, direction):
    return length * direction / direction.square().sum_to_size(length.shape).sqrt()


def gradient_norm(net, x):
    slopes = torch.autograd.grad(net(x).sin().sum(), list(net.parameters()), create_graph=True)
    return sum(slope.square().sum() for slope in slopes)


@pytest.mark.parametrize("derivative", [by_autograd(0), by_autograd(2), gradient_norm])
@pytest.mark.parametrize("axis", [0, 1, 2, None])
@pytest.mark.parametrize("form", [nn.utils.weight_norm, parametrizations.weight_norm])
def test_weight_norm(form, axis, derivative):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        net = nn.Sequential(shake(form(nn.Conv1d(2, 2, 3, padding=1), dim=axis)), nn.Tanh())
    bias, length, direction = (nn.Parameter(p.detach().clone()) for p in net.parameters())
    twin = Net(
        lambda m, x: F.conv1d(x, normalised(m.g, m.v), m.b, padding=1).tanh(),
        b=bias,
        g=length,
        v=direction,
    )
    expected = loop_hessian(lambda: loss_of(derivative, twin), twin)
    model = O2Model(net)
    model.watch(loss_of(derivative, model)).backward()
    assert_every_read_exact(model, expected)
    if derivative is gradient_norm and axis in (0, 2):
        with pytest.raises(O2Error, match=r"weight_norm.*layer '0.*Call the O2Model itself"):
            model.hessian(loss_of(derivative, net))


def test_nothing_changes_outside_the_wrapper():
    fused, _ = nets("functional")

    def gradient():
        loss = loss_of(by_autograd(2), fused)
        return flat(
            torch.autograd.grad(loss, [*fused.parameters()], allow_unused=True), fused.parameters()
        )

    before, model = gradient(), O2Model(fused)
    model.hessian(loss_of(by_autograd(2), model)).to_dense()
    assert torch.equal(gradient(), before)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in fused.modules())


@pytest.mark.parametrize("how", ["slope", "func.grad", "func.jvp"])
@pytest.mark.parametrize("inplace", [False, True])
def test_hardsigmoid(how, inplace):
    fused = nn.Sequential(nn.Flatten(0, 1), *mlp(nn.Hardsigmoid(inplace), nn.Tanh(), out=3))
    fused.append(nn.Unflatten(0, (3, 2)))
    twin = nn.Sequential(*fused[:2], Net(lambda _, h: (h / 6 + 0.5).clamp(0, 1)), *fused[3:])
    expected = loop_hessian(lambda: loss_of(DERIVATIVES[how], twin), twin)
    model = O2Model(fused)
    assert_exact(model.hessian(loss_of(DERIVATIVES[how], model)).to_dense(), expected)


@pytest.mark.parametrize("last", [False, True])
def test_a_slope_through_a_once_differentiable_function_is_refused(last):
    once = Net(lambda _, h: zoo._CubeOnce.apply(h))
    model = O2Model(nn.Sequential(nn.Linear(3, 3), once, *([] if last else [nn.Linear(3, 3)])))
    with pytest.raises(O2Error, match=r"_CubeOnce.*once_differentiable"):
        model.hessian(loss_of(by_autograd(1), model))


def test_saved_values_that_unpack_only_once():
    (fused, twin), store = nets("layer"), {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: store.setdefault(key := object(), t) is t and key, store.pop
    ):
        slope = by_autograd(1)(O2Model(fused), X)
    assert_exact(slope, by_autograd(1)(twin, X))


def weighted_l1(m, x):
    return F.l1_loss(m.body(x).sin(), x[..., :2], weight=x[..., 1:].abs())


def test_the_wrapper_does_not_change_a_forward_pass():
    """Both of these take another route under any `TorchFunctionMode`."""
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1).eval().requires_grad_(False)
    padding = torch.tensor([[False, True]] * 3)
    frozen = Net(lambda m, x: m.body(F.pad(x, (0, 1)), src_key_padding_mask=padding), body=encoder)
    x = torch.randn(3, 2, 3)
    with warnings.catch_warnings(action="ignore"):  # Nested tensors are a prototype.
        for net in (Net(weighted_l1, body=mlp()), frozen):
            assert torch.equal(O2Model(net)(x), net(x))


def test_a_weighted_l1_loss_keeps_its_weight_under_a_transform():
    net, x = Net(weighted_l1, body=mlp()), torch.randn(5, 3)
    assert torch.equal(torch.func.grad(O2Model(net))(x), torch.func.grad(net)(x))

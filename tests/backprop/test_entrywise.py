"""Weights that are entrywise functions of a parameter: exact, and on the fast path."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune

from o2grad import O2Model
from tests.helpers.oracle import assert_every_read_exact, assert_exact, loop_hessian, watched


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, weight):
        return self.function(weight)


def mlp():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))


def computed(function, net=None):
    """Each weight and bias of the net is `function` of a parameter."""
    net = net or mlp()
    for layer in list(net):
        for name, _ in list(layer.named_parameters()):
            parametrize.register_parametrization(layer, name, Apply(function))
    return net


def pruned(net):
    for layer in net:
        for name, _ in list(layer.named_parameters()):
            prune.random_unstructured(layer, name, 0.4)
    return net


def batch(size=6):
    return torch.randn(size, 4), torch.randint(3, (size,))


def is_fast(hessian):
    return "generic" not in hessian.explain()


@pytest.mark.parametrize(
    "function",
    [
        F.softplus,
        torch.square,
        lambda w: w * w,
        lambda w: 0.5 * w.exp() - 1,
        lambda w: w * w.sigmoid() + w / 3,
        lambda w: w.flatten().tanh().view(w.shape).masked_fill(w < 0, 0),
    ],
)
def test_a_parametrization_keeps_the_fast_path(function):
    model, expected = watched(computed(function), F.cross_entropy, *batch())
    assert_every_read_exact(model, expected)
    assert is_fast(model.hessian())


def test_a_pruned_convolutional_net_by_every_strategy(every_strategy):
    layers = nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(8, 3)
    x, y = torch.randn(4, 2, 3, 3), torch.randint(3, (4,))
    model, expected = watched(pruned(nn.Sequential(*layers)), F.cross_entropy, x, y)
    assert is_fast(model.hessian())
    for _ in every_strategy(0):
        assert_every_read_exact(model, expected)


class Masked(nn.Module):
    """Masks its weight anew in each call, and has a computed gain."""

    def __init__(self, masks):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4))
        self.masks = masks

    def forward(self, x):
        for mask in self.masks:
            x = ((self.weight * mask) @ x.T).T.tanh() * self.gain.exp()
        return x


@pytest.mark.parametrize("kind", ["same", "other", "nested"])
def test_a_weight_that_is_masked_in_each_call(kind):
    first, second = torch.rand(2, 4, 4) > 0.3
    masks = {"same": [first] * 3, "other": [first, second], "nested": [first, first & second]}
    model, expected = watched(Masked(masks[kind]), F.cross_entropy, *batch())
    assert_every_read_exact(model, expected)
    assert is_fast(model.hessian()) == (kind == "same")


@pytest.mark.parametrize(
    ("penalty", "fast"),
    [
        (lambda layer: layer.weight_orig.square().sum(), True),
        (lambda layer: layer.weight.pow(4).mean(), True),
        (lambda layer: layer.weight_orig.square().sum().sqrt(), False),
        (lambda layer: layer.weight.square().sum().sqrt(), False),
        (lambda layer: layer.weight.abs().pow(1.5).sum().exp(), None),
    ],
)
def test_a_penalty_on_a_pruned_layer(penalty, fast):
    net, (x, y) = pruned(mlp()), batch()

    def loss():
        return F.cross_entropy(net(x), y) + penalty(net[0])

    model = O2Model(net)
    hessian = model.hessian(loss())
    # The last penalty is singular at the pruned entries, where only products are a reference.
    expected = hessian @ torch.eye(43) if fast is None else loop_hessian(loss, net)
    assert_exact(hessian.to_dense(), expected)
    assert_exact(hessian.diagonal(), expected.diagonal())
    assert is_fast(hessian) == bool(fast)


def test_each_form_of_result(tmp_path):
    model, expected = watched(computed(F.softplus), F.cross_entropy, *batch())
    assert_exact(model.get_hessian(as_file=tmp_path / "h.npy"), expected.cpu())
    own = torch.block_diag(*(torch.ones(n, n) for n in (20, 5, 15, 3)))
    assert_exact(model.get_hessian(diagonal_blocks=True), expected * own)
    assert_exact(model.hessian().block("2", "0"), expected[25:, :25])
    assert_exact(model.hessian().eigvalsh(), torch.linalg.eigvalsh(expected))
    outer = model.hessian().gauss_newton()
    assert_exact(outer.to_dense(), outer @ torch.eye(43))


def test_loaders_and_sums_with_other_slopes():
    net, (x, y) = computed(torch.sin), batch(12)
    model = O2Model(net, F.cross_entropy, memory_budget="64MB")
    batches = list(zip(x.split(4), y.split(4), strict=True))
    terms, expected = [], 0
    for scale in (1, -2):
        terms.append(scale * model.hessian_over(batches))
        expected += scale * loop_hessian(lambda: F.cross_entropy(net(x), y), net)
        assert_exact(sum(terms).to_dense(), expected)
        assert_exact(sum(terms).diagonal(), expected.diagonal())
        with torch.no_grad():
            for parameter in net.parameters():
                parameter += 0.3

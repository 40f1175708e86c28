"""The Gauss-Newton part."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from o2grad import O2Error, O2Model
from tests.helpers import zoo
from tests.helpers.jacobians import hessian_by, jacobian
from tests.helpers.oracle import assert_exact, assert_spectrum_exact, without_cudnn
from tests.helpers.zoo import SOUND, after_backward

MSE = nn.MSELoss()


def reference(net, loss_of, output):
    leaf = output.detach().requires_grad_()
    outer = jacobian(output, [p for p in net.parameters() if p.requires_grad])
    return outer.T @ hessian_by(loss_of(leaf), [leaf]) @ outer


@pytest.mark.parametrize("name", [name for name in SOUND if name != "constant_gradient"])
def test_zoo(name, every_strategy):
    net, criterion, inputs, target = zoo.CASES[name]()
    torch.manual_seed(0)
    with sdpa_kernel(SDPBackend.MATH), without_cudnn():
        output = net(*inputs)
    if isinstance(output, dict):
        expected = reference(net, lambda o: criterion({"logits": o}, target), output["logits"])
    else:
        expected = reference(net, lambda o: criterion(o, target), output)
    hessian = after_backward(name)[0].hessian()
    part = hessian.gauss_newton()
    for _ in every_strategy():
        assert_exact(part.to_dense(), expected)
        assert_exact(part.diagonal(), expected.diagonal())
    assert_spectrum_exact(part, expected)
    assert_exact((part + hessian).gauss_newton() @ torch.eye(len(expected)), 2 * expected)
    assert_exact(part.gradient, hessian.gradient)
    assert_exact(hessian.to_dense(), zoo.reference(name))


def test_a_loss_that_is_linear_in_the_output_has_none():
    assert not after_backward("constant_gradient")[0].hessian().gauss_newton().to_dense().any()


def test_a_pooled_network_with_curved_activations(every_strategy):
    net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.AvgPool2d(2), nn.Conv2d(2, 2, 2))
    x, y, model = torch.randn(3, 1, 6, 6), torch.randn(3, 2, 1, 1), O2Model(net, MSE)
    part = model.hessian(model.criterion(model(x), y)).gauss_newton()
    for _ in every_strategy():
        assert_exact(part.to_dense(), reference(net, lambda o: MSE(o, y), net(x)))


def test_arithmetic_on_losses_counts_and_a_penalty_does_not():
    net, x, y = zoo.mlp(), torch.randn(6, 3), torch.randn(6, 2)
    model = O2Model(net, MSE)
    first, second = (model.criterion(model(x[s]), y[s]) for s in (slice(2), slice(2, 6)))
    (first.sqrt() + 3 * second + net[0].weight.pow(4).sum()).backward()
    expected = reference(net, lambda o: MSE(o[:2], y[:2]).sqrt() + 3 * MSE(o[2:], y[2:]), net(x))
    assert_exact(model.hessian().gauss_newton().to_dense(), expected)


def test_a_criterion_that_overwrites_a_view():
    net, x, y = zoo.mlp(), torch.randn(2, 4, 3), torch.randn(2, 4, 2)
    model = O2Model(net, lambda out, y: out.sub_(y).square().mean())
    found = model.hessian(model.criterion(model(x), y)).gauss_newton()
    assert_exact(found.to_dense(), reference(net, lambda o: MSE(o, y), net(x)))


def test_arguments_that_are_parameters_or_lie_inside_objects():
    def predict(m, x):
        return torch.distributions.Normal(m.body(x), 1.0), m.spread

    def loss_of(mean, spread):
        return ((mean - y).square() * (-spread).exp() + spread).mean()

    net = zoo.Net(predict, body=zoo.mlp(), spread=nn.Parameter(torch.randn(2)))
    x, y = torch.randn(5, 3), torch.randn(5, 2)
    model = O2Model(net, lambda out, _: loss_of(out[0].loc, out[1]))
    joint = torch.cat([net.body(x), net.spread[None]])
    expected = reference(net, lambda o: loss_of(o[:-1], o[-1]), joint)
    assert_exact(model.hessian(model.criterion(model(x), y)).gauss_newton().to_dense(), expected)


def test_it_needs_a_loss_from_the_criterion():
    model, x = O2Model(zoo.mlp(), lambda out, _: out), torch.randn(4, 3)
    output = model(x)
    O2Model(model.module, MSE).criterion(output, torch.zeros(4, 2))
    for loss in (model.watch(output.square().sum()), model.criterion(output.square().sum(), None)):
        with pytest.raises(O2Error, match=r"model\.criterion"):
            model.hessian(loss).gauss_newton()

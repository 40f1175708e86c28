"""The Hessian by a layer's output."""

import re

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from o2grad import O2Error, O2Model
from tests.helpers import zoo
from tests.helpers.jacobians import hessian_by
from tests.helpers.oracle import assert_exact, without_cudnn
from tests.helpers.zoo import SOUND, after_backward

MSE = nn.MSELoss()


def by_outputs(net, layer, compute_loss):
    """The Hessian by a shift of each of the layer's outputs."""
    shifts = []

    def shift(module, inputs, output):
        shifts.append(torch.zeros_like(output, requires_grad=True))
        return output + shifts[-1]

    with (
        net.get_submodule(layer).register_forward_hook(shift),
        sdpa_kernel(SDPBackend.MATH),
        without_cudnn(),
    ):
        torch.manual_seed(0)
        loss = compute_loss()
        return hessian_by(loss, shifts.copy())


@pytest.mark.parametrize("name", [name for name in SOUND if name != "multihead_attention"])
def test_output_blocks_of_the_zoo(name):
    net, criterion, inputs, target = zoo.CASES[name]()
    hessian = after_backward(name)[0].hessian()
    layers = [layer for layer in hessian._layout.signatures if layer != "idle"]
    assert layers
    for layer in layers:
        expected = by_outputs(
            net, layer, lambda: zoo.for_reference(criterion)(net(*inputs), target)
        )
        torch.testing.assert_close(hessian.output_block(layer), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("bias", [False, True])
def test_output_blocks_of_sequences_and_sums(bias):
    norms = nn.RMSNorm(4), nn.LayerNorm(4, bias=bias), nn.GroupNorm(1, 2), nn.Linear(4, 2, bias)
    net = nn.Sequential(nn.Linear(3, 4, bias), nn.ReLU(inplace=True), *norms)
    x, y = torch.randn(2, 3, 3).transpose(0, 1), torch.randn(3, 2, 2)
    model = O2Model(zoo.shake(net), MSE)
    output = model(x)
    first, second = (model.hessian(model.criterion(output, target)) for target in (y, -y))
    over = model.hessian_over([(x[:2], y[:2]), (x[2:], y[2:])])
    for layer in ("0", "2", "3", "4", "5", ""):
        both = by_outputs(net, layer, lambda: MSE(out := net(x), y) + 2 * MSE(out, -y))
        assert_exact((first + 2 * second).output_block(layer), both)
        assert_exact(over.output_block(layer), by_outputs(net, layer, lambda: MSE(net(x), y)))


def test_a_tied_decoder_is_no_call_of_the_encoder():
    net = zoo.Net(lambda m, x: m.f(x).tanh() @ m.f.weight, f=nn.Linear(3, 2, bias=False))
    x, model = torch.randn(4, 3), O2Model(net, MSE)
    found = model.hessian(MSE(net(x), x)).output_block("f")
    assert_exact(found, by_outputs(net, "f", lambda: MSE(net(x), x)))


@pytest.mark.parametrize(
    ("name", "layer", "message"),
    [
        ("lstm_sequence_first", "lstm", "This model has: 'head'"),
        ("multihead_attention", "att", "cannot tell"),
        ("inplace_relu", "1", "cannot tell"),
        ("unused_parameters", "idle", "does not depend"),
    ],
)
def test_outputs_that_cannot_be_told_are_refused(name, layer, message):
    with pytest.raises(O2Error, match=message):
        after_backward(name)[0].hessian().output_block(layer)


def test_the_order_of_the_rows_does_not_depend_on_the_budget():
    """A layer that runs twice has all the rows of its first call first."""

    def run(m, x):
        return m.head(m.wide(m.f(m.f(x).tanh())).tanh())

    net = zoo.Net(run, f=nn.Linear(1, 1), wide=nn.Linear(1, 300), head=nn.Linear(300, 1))
    x, y = torch.randn(40, 1), torch.randn(40, 1)
    expected = by_outputs(net, "f", lambda: MSE(net(x), y))

    def read(budget):
        return O2Model(net, MSE, memory_budget=budget).hessian_over([(x, y)]).output_block("f")

    # In pieces, the batch would fit this budget.
    with pytest.raises(O2Error, match=r"memory_budget of at least.*smaller batches") as caught:
        read("500kB")
    assert_exact(read(re.search(r"(\d+) bytes", str(caught.value))[1]), expected)

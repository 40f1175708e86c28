"""The nodes that only CUDA, ROCm or MPS make.

An operator leaves its own node wherever it has a kernel, so these tests give the CPU one for the
forward pass. The reference is the same net on the CPU's usual operators.
"""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from o2grad import O2Error, O2Model
from o2grad.graph.walk import forward_order, kind
from tests.helpers.oracle import assert_exact, loop_hessian, watched
from tests.helpers.zoo import Net

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore:.*Overriding a previously")]
aten = torch.ops.aten


@contextmanager
def on_the_cpu(**kernels):
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CPU")
        yield


def assert_read_alike(net, x, node, kernels, strategies=(None,)):
    """The Hessian with `kernels`, whose graph must have `node`, equals that without."""
    net.fused = False
    target = torch.randn_like(net(x))
    expected = watched(net, nn.MSELoss(), x, target)[1]
    net.fused, model = True, O2Model(net)
    with on_the_cpu(**kernels):
        loss = F.mse_loss(model(x), target)
    assert node in map(kind, forward_order([loss.grad_fn]))
    hessian = model.hessian(loss)
    assert "generic" not in hessian.explain()
    for _ in strategies:
        assert_exact(hessian.to_dense(), expected)
    assert_exact(hessian @ expected, expected @ expected)


def lstm_cell(from_input, from_hidden, c, *biases):
    gates = from_input + from_hidden + sum(bias for bias in biases if bias is not None)
    entry, forget, candidate, output = gates.chunk(4, 1)
    c = forget.sigmoid() * c + entry.sigmoid() * candidate.tanh()
    return output.sigmoid() * c.tanh(), c, gates


def gru_cell(from_input, from_hidden, h, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    (a, b, c), (d, e, f) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    return (c + (a + d).sigmoid() * f).tanh().lerp(h, (b + e).sigmoid()), from_input.clone()


def fused_step(operator, cell, x, h, state):
    return operator(x @ cell.weight_ih.T, h @ cell.weight_hh.T, state, cell.bias_ih, cell.bias_hh)


@pytest.mark.parametrize(("steps", "bias", "uses"), [(6, True, 0), (2, False, 1), (1, True, 2)])
def test_the_lstm_cell(steps, bias, uses, every_strategy):
    def run(m, sequence):
        h = c = torch.full((3, 2), 0.3)
        for x in sequence:
            if m.fused:
                h, c, _ = fused_step(aten._thnn_fused_lstm_cell, m.cell, x, h, c)
            else:
                h, c = m.cell(x, (h, c))
        return (h, c, h + c)[uses]

    net, x = Net(run, cell=nn.LSTMCell(2, 2, bias)), torch.randn(steps, 3, 2)
    kernels = {"_thnn_fused_lstm_cell": lstm_cell}
    assert_read_alike(net, x, "ThnnFusedLstmCellBackward0", kernels, every_strategy(turn=uses))


@pytest.mark.parametrize(("steps", "bias"), [(6, True), (2, False)])
def test_the_gru_cell(steps, bias, every_strategy):
    def run(m, sequence):
        h = torch.full((3, 2), 0.3)
        for x in sequence:
            h = (
                fused_step(aten._thnn_fused_gru_cell, m.cell, x, h, h)[0]
                if m.fused
                else m.cell(x, h)
            )
        return h

    net, x = Net(run, cell=nn.GRUCell(2, 2, bias)), torch.randn(steps, 3, 2)
    kernels = {"_thnn_fused_gru_cell": gru_cell}
    assert_read_alike(net, x, "ThnnFusedGruCellBackward0", kernels, every_strategy(turn=steps))


@pytest.mark.parametrize(("shape", "affine"), [((4,), True), ((2, 4), True), ((4,), False)])
def test_rms_norm(shape, affine, every_strategy):
    def kernel(x, shape, weight, eps):
        r = (x.square().mean([*range(-len(shape), 0)], keepdim=True) + eps).rsqrt()
        return x * r * (1 if weight is None else weight), r

    def run(m, x):
        x = m.first(x)
        return aten._fused_rms_norm(x, shape, m.norm.weight, 0.1)[0] if m.fused else m.norm(x)

    net = Net(run, first=nn.Linear(2, 4), norm=nn.RMSNorm(shape, 0.1, affine))
    for parameter in net.parameters():
        nn.init.normal_(parameter)
    x, kernels = torch.randn(3, 2, 2), {"_fused_rms_norm": kernel}
    assert_read_alike(net, x, "FusedRmsNormBackward0", kernels, every_strategy(turn=len(shape)))


def test_the_batch_norm_of_rocm():
    def run(m, x):
        operator = aten.miopen_batch_norm if m.fused else aten.native_batch_norm
        return operator(m.first(x), m.norm.weight, m.norm.bias, None, None, True, 0.1, 1e-3)[0]

    net = Net(run, first=nn.Linear(2, 3), norm=nn.BatchNorm1d(3))
    kernels = {"miopen_batch_norm": aten.native_batch_norm}
    assert_read_alike(net, torch.randn(5, 2), "MiopenBatchNormBackward0", kernels)


def test_a_penalty_on_the_gradient_through_the_batch_norm_of_rocm():
    def backward(x, delta, weight, mean, variance, saved_mean, r, eps):
        statistics = mean, variance, saved_mean, r
        return aten.native_batch_norm_backward(delta, x, weight, *statistics, True, eps, [True] * 3)

    def penalty(normalise):
        x = inputs.clone().requires_grad_()
        output = normalise(net[0](x)).sin().sum()
        return torch.autograd.grad(output, x, create_graph=True)[0].square().sum()

    net, inputs = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3)), torch.randn(5, 2)
    gain, shift = net[1].parameters()

    def plain(h):
        return (h - h.mean(0)) * (h.var(0, correction=0) + 0.1).rsqrt() * gain + shift

    with on_the_cpu(miopen_batch_norm=aten.native_batch_norm, miopen_batch_norm_backward=backward):
        loss = penalty(
            lambda h: aten.miopen_batch_norm(h, gain, shift, None, None, True, 0, 0.1)[0]
        )
    assert_exact(O2Model(net).hessian(loss).to_dense(), loop_hessian(lambda: penalty(plain), net))


@pytest.mark.parametrize("node", ["LinearBackward0", "MaxPool2DBackward0"])
def test_the_layers_of_mps(node):
    pooled = nn.Conv2d(1, 2, 2), nn.Tanh(), nn.MaxPool2d(2, padding=1)
    net = nn.Sequential(*pooled, nn.Linear(3, 2), nn.Tanh(), nn.Linear(2, 2, bias=False))
    kernels = {
        "linear": lambda x, weight, bias=None: x @ weight.T + (0 if bias is None else bias),
        "max_pool2d": lambda *args: aten.max_pool2d_with_indices(*args)[0],
    }
    assert_read_alike(net, torch.randn(2, 1, 5, 5), node, kernels)


@pytest.mark.parametrize("name", ["_cudnn_ctc_loss", "miopen_ctc_loss"])
def test_a_ctc_kernel_that_keeps_only_its_gradient_is_refused(name):
    model = O2Model(nn.Linear(2, 3))
    scores, labels = model(torch.randn(4, 1, 2)).log_softmax(2), torch.tensor([1, 2])
    with on_the_cpu(**{name: lambda scores, *_: (scores.new_ones(1), torch.ones_like(scores))}):
        loss = getattr(aten, name)(scores, labels.int(), [4], [2], 0, True, False)[0]
    with pytest.raises(O2Error, match=r"targets\.long"):
        model.hessian(loss.sum())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("is_watched", [True, False])
def test_a_checkpointed_rnn_on_a_gpu(layer, is_watched):
    net = Net(lambda m, x: checkpoint(m.rnn, x, use_reentrant=False)[0], rnn=layer(2, 2))
    x, y = torch.randn(6, 3, 2), torch.randn(6, 3, 2)
    model, expected = watched(net, nn.MSELoss(), x, y)
    model.cuda()
    (model.criterion if is_watched else F.mse_loss)(model(x.cuda()), y.cuda()).backward()
    found = model.get_hessian() if is_watched else model.get_hessian_from_input(x.cuda(), y.cuda())
    assert_exact(found.cpu(), expected)

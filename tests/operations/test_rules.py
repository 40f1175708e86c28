"""Each rule, and the generic operation, against double backward."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from o2grad import O2Model
from o2grad.graph.walk import forward_order, kind
from o2grad.operations import table
from tests.helpers.oracle import assert_every_read_exact, assert_exact, loop_hessian, watched
from tests.helpers.zoo import Net

GENERATOR = torch.Generator().manual_seed(0)
C = torch.randn(3, 2, 4, 4, dtype=torch.float64, generator=GENERATOR)
MASK = C > 0
LABELS = torch.tensor([0, 2, 3, 3])


def assign(h):
    result = h.clone()
    result[:, 0] = h[:, 1].sin()
    result[1:, :, 1].mul_(h[:1, :, 2])
    return result


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h.sign()

    @staticmethod
    def backward(ctx, upstream):
        upstream[ctx.saved_tensors[0].abs() > 0.2] = 0
        return upstream


def in_place(function):
    return lambda h: function(h.clone(), inplace=True)


def backward_of(activation):
    def run(h):
        with torch.enable_grad():
            return torch.autograd.grad(activation(h), h, h.flip(0).sin(), create_graph=True)[0]

    return run


# Each takes a tensor of the shape of C.
OPERATIONS = {
    **{
        name: getattr(torch, name)
        for name in "abs atan cos cosh erf exp expm1 neg relu sigmoid sin sinh tanh".split()  # noqa: SIM905
    },
    **{
        name: getattr(F, name)
        for name in "celu elu gelu glu hardshrink hardswish hardtanh leaky_relu logsigmoid mish "  # noqa: SIM905
        "normalize selu silu softplus softshrink softsign".split()
    },
    **{
        f"{name} in place": in_place(getattr(F, name))
        for name in ["celu", "elu", "leaky_relu", "relu", "silu"]
    },
    "backwards of activations": lambda h: sum(
        backward_of(f)(h)
        for f in (F.elu, F.gelu, F.hardtanh, F.leaky_relu, F.relu, F.sigmoid, F.softplus, F.tanh)
    ),
    "positive": lambda h: sum(
        f(h * h + 1) for f in (torch.log, torch.log1p, torch.sqrt, torch.rsqrt)
    ),
    "powers": lambda h: h**3 + 2**h + h.exp() ** h + 1 / h.exp(),
    "clamps": lambda h: h.clamp(-0.5, 0.5) + h.clamp_min(0.1) + h.clamp_max(0.2),
    "threshold": lambda h: F.threshold(h, 0.1, 2.0) + F.threshold(h.clone(), 0.2, 1.0, True),
    "select by constant": lambda h: (
        h.where(MASK, C) + C.where(MASK, h * h) + h.masked_fill(MASK, 2)
    ),
    "select by value": lambda h: (
        h.where(MASK, h.sin()) + h.maximum(C) + h.minimum(C) + h.max(h.cos())
    ),
    "divide": lambda h: (
        h / 3 + h / C.exp() + C / h.exp() + h[:1] / C.exp() + h / h.exp().sum(1, True)
    ),
    "scalars": lambda h: (2 - h) * 3 + 1 + torch.rsub(h, C) + torch.ops.aten.mul.Scalar(h, 2.0),
    "scalar overloads": lambda h: torch.ops.aten.div.Scalar(
        torch.ops.aten.sub.Scalar(torch.ops.aten.add.Scalar(h, 1.0), 3.0), 2.0
    ),
    "alpha": lambda h: torch.add(h, h.sin()[0], alpha=2).sub(h.cos()[:, :1], alpha=3),
    "broadcast product": lambda h: h[:, :1] * h[0, :, :1] * h.mean() * h,
    "dropout": lambda h: torch.native_dropout(h, 0.3, True)[0] + F.dropout2d(h),
    "views": lambda h: (
        h.permute(3, 0, -2, 1).transpose(-1, 1).reshape(4, -1).t()[None][...].squeeze()
    ),
    "too few axes": lambda h: h[0, 0, 0].transpose(0, -1) * (h.sum().softmax(0) + h.mean()),
    "constant product plus": lambda h: torch.addmm(h[0, 0], C[0, 0], C[1, 1], beta=2),
    "transpose in place": lambda h: h.clone().transpose_(0, -1),
    "squeezes": lambda h: h[:, :1, :1].squeeze(1).unsqueeze(0).squeeze((0, 2)),
    "reshape alias": lambda h: h[:, :, ::2].reshape(3, 2, 2, 2, 2).to(copy=True),
    "slices": lambda h: h[-1, :, 1:-1, ::2] * h[0, :, -2:, :2] + h[0, :, :2, 2:] * h[1, 0, 0, 0],
    "overlapping slices": lambda h: h[:2] * h[1:] + h[2] * h[:, 0].sum(0),
    "splits": lambda h: (
        h.split(3, -1)[1] * h.split([1, 3], 2)[0] * h.unsafe_split(1, 1)[0] + h.unbind(1)[1][0]
    ),
    "joins": lambda h: (
        torch.cat([h, h.sin()[:, :1]], -3).sum(1) * torch.stack([h, C, h], -1)[:, 0].sum(-1)
    ),
    "constant in cat": lambda h: torch.cat([C, h], 1),
    "expand": lambda h: h[:, :1].expand(2, -1, 2, -1, -1) * h.expand(1, 3, 2, 4, 4),
    "reductions": lambda h: (
        h.sum((0, -1), True) * h.mean(-2, True) + h.sum() * h.mean() + h.sum(None)
    ),
    "spread": lambda h: h.var(1) + h.std(-1).sum() + h.amax(0)[0] + h.max(1).values + h.prod(1),
    "softmax": lambda h: h.softmax(-1) + h.softmax(0) + h.log_softmax(1) + h.log_softmax(-1),
    "masked softmax": lambda h: (h + torch.full((4, 4), -torch.inf).triu(1)).softmax(-1),
    "products": lambda h: h @ h.mT + C @ h + h @ C + h[0, 0] @ h[1, 1],
    "products plus": lambda h: (
        torch.addmm(h[0, 0], h[1, 0], h[2, 1], beta=2, alpha=3)
        + torch.addmm(h[0, 0, 0], C[0, 0], C[1, 1])
        + torch.baddbmm(C[0], h[1], h[2])
        + torch.baddbmm(h[0, 0], h[1], C[2])
    ),
    "computed kernel": lambda h: F.conv2d(h, h[:2, :, :2, :3], h[0, :, 0, 0], padding=1),
    "computed transposed kernel": lambda h: F.conv_transpose2d(h, h[:2, :, :2], stride=2, groups=2),
    "computed gain": lambda h: F.layer_norm(h, (4, 4), h[0, 0], h[1, 1]),
    "max pools": lambda h: F.max_pool2d(h, 3, 1, 1) + F.adaptive_max_pool2d(h, 1),
    "max pool 3d": lambda h: F.max_pool3d(h[None], 2),
    "unbatched pools": lambda h: F.max_pool2d(h[0], 2) + F.avg_pool2d(h[1], 2),
    "average pool": lambda h: F.avg_pool2d(h, (3, 2), (2, 1), (1, 0), True, False),
    "average pool with padding": lambda h: F.avg_pool2d(h, 3, 2, 1, ceil_mode=True),
    "average pools": lambda h: (
        F.avg_pool2d(h, 2, divisor_override=3) + F.adaptive_avg_pool2d(h, (2, 2))
    ),
    "uneven adaptive pool": lambda h: F.adaptive_avg_pool2d(h, (3, 5)),
    "norms": lambda h: (
        F.layer_norm(h, (4,)) + F.group_norm(h, 1) + F.batch_norm(h, None, None, training=True)
    ),
    "attention": lambda h: F.scaled_dot_product_attention(h, h.sin(), h.cos(), C[0, 0], scale=0.3),
    "causal attention": lambda h: F.scaled_dot_product_attention(h, C, h, is_causal=True),
    "grouped attention": lambda h: F.scaled_dot_product_attention(
        h, h[:, :1], h[:, 1:], enable_gqa=True
    ),
    "assignment": assign,
    "indexing": lambda h: h[[2, 0, 0]] * h.gather(0, MASK.long()) + h[MASK].sum(),
    "sorting": lambda h: h.sort(-1).values + h.topk(1, 2).values + h.cumsum(0),
    "resampling": lambda h: F.interpolate(
        F.pad(h, (1, 1, 0, 1), "reflect"), scale_factor=1.5, mode="bilinear"
    ),
    "unfold": lambda h: F.unfold(h, 2) * h.unfold(2, 2, 1).sum() + h.diagonal(0, 2, 3).sum(),
    "complex": lambda h: torch.fft.irfft2(torch.fft.rfft2(h) ** 2 * 1j),
    "linear algebra": lambda h: (
        torch.linalg.solve(h @ h.mT + torch.eye(4), h) * h.det()[..., None, None]
    ),
    "sparse": lambda h: C[0, 0].relu().to_sparse() @ h[0, 0],
    "undefined curvature behind dead units": lambda h: h.relu() ** 1.5,
    "straight through": lambda h: StraightThrough.apply(h) * h,
    "likelihood": lambda h: (
        F.cross_entropy(h[0, 0], LABELS, C[0, 0, 0].exp(), ignore_index=2)
        * F.nll_loss(h[1, 1], LABELS, reduction="none")
    ),
    "detached": lambda h: h * h.detach() + h.round(),
    "empty": lambda h: torch.cat([h[:0].tanh(), h]),
}


def sandwich(operation):
    def run(m, x):
        return operation(m.before(x).view(C.shape))

    return Net(run, before=nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 32, bias=False)))


def criterion(output, _):
    weights = torch.linspace(-1, 1, output.numel()).view(output.shape)
    return (output * weights).sin().sum()


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_with_and_without_rules(name, monkeypatch):
    net, x = sandwich(OPERATIONS[name]), torch.randn(3, 2)
    torch.manual_seed(1)
    model, expected = watched(net, criterion, x, None)
    assert_every_read_exact(model, expected)

    monkeypatch.setattr(table, "RULES", {})
    torch.manual_seed(1)
    model.criterion(model(x), None).backward()
    assert_exact(model.get_hessian(), expected)


@pytest.mark.cpu
def test_every_rule_is_exercised():
    h = C.clone().requires_grad_()
    seen = {kind(node) for f in OPERATIONS.values() for node in forward_order([f(h).grad_fn])}
    tested_elsewhere = {
        "BackwardHookFunctionBackward",
        "EmbeddingBackward0",
        "HardsigmoidBackward0",
        "MkldnnRnnLayerBackward0",
        "SafeSoftmaxBackward0",
    }
    of_gpus = "CudnnBatchNorm MiopenBatchNorm FusedRmsNorm ThnnFusedGruCell ThnnFusedLstmCell"
    assert set(table.RULES) - seen - tested_elsewhere == {f"{n}Backward0" for n in of_gpus.split()}


@pytest.mark.parametrize("family", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("steps", [3, 15])
def test_recurrent_layers_in_both_precisions(family, steps):
    net = Net(
        lambda m, x: m.head(m.rnn(x)[0]), rnn=family(2, 2, bidirectional=True), head=nn.Linear(4, 2)
    )
    x, y = torch.randn(steps, 3, 2), torch.randn(steps, 3, 2)
    model, expected = watched(net, nn.MSELoss(), x, y)
    assert_every_read_exact(model, expected)
    assert_exact(model.float().get_hessian_from_input(x.float(), y.float()), expected, 1e-5)


@pytest.mark.parametrize(
    "loss",
    [nn.L1Loss(), nn.HuberLoss(), nn.SmoothL1Loss(), nn.SoftMarginLoss(), nn.PoissonNLLLoss()],
    ids=lambda loss: type(loss).__name__,
)
def test_losses(loss):
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    assert_every_read_exact(*watched(net, loss, torch.randn(5, 3), torch.randn(5, 2)))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, factor, h, constant):
        ctx.save_for_backward(h)
        ctx.factor = factor
        return factor * h**3, h.argmax(), h + constant

    @staticmethod
    def backward(ctx, first, _, second):
        (h,) = ctx.saved_tensors
        return None, 3 * ctx.factor * h * h * first + second, None


def test_custom_function_with_unused_outputs_and_plain_arguments():
    net = sandwich(lambda h: Cube.apply(0.5, h, C)[0] * Cube.apply(2, h, C)[2])
    assert_every_read_exact(*watched(net, criterion, torch.randn(3, 2), None))


def test_layers_in_different_precisions(every_strategy):
    net = Net(
        lambda m, x: m.b(m.a(x.to(m.a.weight)).tanh().double()),
        a=nn.Linear(3, 4),
        b=nn.Linear(4, 2),
    )
    x, y = torch.randn(5, 3), torch.randn(5, 2)
    expected = loop_hessian(lambda: F.mse_loss(net(x), y), net)
    net.a.float()
    for _ in every_strategy():
        actual = O2Model(net, F.mse_loss).get_hessian_from_input(x, y)
        assert actual.dtype == torch.float64
        assert_exact(actual, expected, 1e-5)

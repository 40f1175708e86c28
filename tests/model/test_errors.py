"""Each refusal gives a cause and a remedy, and leaves the model usable."""

import pytest
import torch
from torch import nn

from o2grad import O2Error, O2Model, Reshape, twin_matmul
from tests.helpers.oracle import assert_exact, loop_hessian


def after(model, loss):
    loss.backward()
    return model.get_hessian()


def lazy(model, x):
    return model.hessian(model(x).square().sum())


def freed(model, x):
    (loss := model(x).square().sum()).backward()
    return model.hessian(loss)


def vector_backward(model, x):
    model.criterion = nn.MSELoss(reduction="none")
    model.criterion(model(x), x[:, :2]).backward(torch.ones(5, 2))
    return model.get_hessian()


def under_autocast(model, x):
    with torch.autocast("cpu"):
        loss = model.float().watch(model(x.float()).square().sum())
    return after(model, loss)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        return h.clone()

    @staticmethod
    def backward(ctx, upstream):
        return torch.from_numpy(upstream.detach().numpy().clip(-0.1, 0.1))


MISTAKES = {
    "no backward": (lambda m, x: m.get_hessian(), r"no watched backward.*model\.watch"),
    "forward only": (lambda m, x: (m.watch(m(x).sum()), m.hessian()), "no watched backward"),
    "watching a vector": (lambda m, x: m.watch(m(x)), r"shape \(5, 2\).*scalar.*\.mean\(\)"),
    "Hessian of a vector": (lambda m, x: m.hessian(m(x)), "scalar"),
    "backward of a vector": (vector_backward, "scalar"),
    "a number": (lambda m, x: m.watch(m(x).sum().item()), r"not a float.*\.item"),
    "NaN": (lambda m, x: after(m, m.watch(m(x * torch.nan).sum())), "nan.*not finite.*Check"),
    "infinity": (lambda m, x: after(m, m.watch(m(x).sum() + torch.inf)), "inf.*not finite"),
    "infinite slope": (
        lambda m, x: after(m, m.watch(((h := m(x)) - h.detach()).sqrt().sum())),
        "derivatives",
    ),
    "detached": (lambda m, x: m.watch(m(x).sum().detach()), "no trainable parameter.*detach"),
    "another graph": (
        lambda m, x: after(m, m.watch(x.clone().requires_grad_().sum())),
        "no trainable",
    ),
    "freed graph": (freed, "freed.*Compute the loss again"),
    "half precision": (under_autocast, "bfloat16.*float32"),
    "backward in NumPy": (
        lambda m, x: m.hessian(Clipped.apply(m(x)).square().sum()),
        "Clipped.*NumPy",
    ),
    "unknown layer": (
        lambda m, x: lazy(m, x).block("0.wieght"),
        r"Unknown.*mean '0.weight'.*'0', '2'",
    ),
    "layer without parameters": (lambda m, x: lazy(m, x).restrict("1"), "Unknown layer '1'"),
    "restricted away": (lambda m, x: lazy(m, x).restrict("0").block("2"), "Unknown layer '2'"),
    "layer by number": (lambda m, x: lazy(m, x).block(0), "string"),
    "no names": (lambda m, x: lazy(m, x).restrict(), "at least one"),
    "unknown type": (lambda m, x: m.get_hessian("symmetric"), "'dense' or 'sparse'"),
    "short vector": (lambda m, x: lazy(m, x) @ torch.ones(3), r"\(26,\).*flatten"),
    "NaN vector": (lambda m, x: lazy(m, x) @ torch.full((26,), torch.nan), "NaN"),
    "wrong out": (lambda m, x: lazy(m, x).to_dense(torch.empty(26, 26).float()), "float64"),
    "unlike sum": (lambda m, x: lazy(m, x) + lazy(m, x).restrict("0"), "restrict them alike"),
    "infinite factor": (lambda m, x: lazy(m, x) / 0, "finite factor"),
    "missing tensor": (lambda m, x: lazy(m, x).flatten({}), "0.weight"),
    "misshapen tensor": (lambda m, x: lazy(m, x).flatten([x] * 4), r"\(4, 3\) for '0.weight'"),
    "no criterion": (lambda m, x: m.criterion(m(x), x), "no criterion"),
    "criterion class": (lambda m, x: O2Model(m, nn.MSELoss), "parentheses"),
    "not a module": (lambda m, x: O2Model(torch.tanh), "nn.Module"),
    "bad custom_layers": (lambda m, x: O2Model(m, None, {nn.Linear: nn.Linear}), "O2Module"),
    "bad shape": (lambda m, x: Reshape(2, -1, -1), "at most one -1"),
    "unfit shape": (lambda m, x: Reshape(2, 2)(x), "3 entries"),
    "unfit matrices": (lambda m, x: twin_matmul(x, x), "n × p"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(name):
    model, x = (
        O2Model(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))),
        torch.randn(5, 3),
    )
    mistake, message = MISTAKES[name]
    with pytest.raises(O2Error, match=message):
        mistake(model, x)
    expected = loop_hessian(lambda: model.double()(x).square().sum(), model)
    assert_exact(after(model, model.watch(model(x).square().sum())), expected)

"""The warning for a custom `Function` that stores a slope, and the silence for a sound one."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import Function

from o2grad import O2Error, O2Model, check
from tests.helpers.oracle import assert_exact
from tests.helpers.zoo import Net, mlp


class SavedSlope(Function):
    @staticmethod
    def forward(ctx, h, c):
        value = (c * h).exp()
        ctx.save_for_backward(c * value)
        return value

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0], None


class SlopeInAnAttribute(Function):
    @staticmethod
    def forward(ctx, h, c):
        ctx.c, ctx.parts = c, {"slope": h.detach().cpu().numpy()}
        return c * h * h / 2

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.c * upstream.new_tensor(ctx.parts["slope"]), None


class StatisticBesideTheInput(Function):
    @staticmethod
    def forward(ctx, h, c):
        length = torch.empty_like(h[:, :1])
        torch.linalg.vector_norm(h, dim=1, keepdim=True, out=length)
        ctx.save_for_backward(h, c, length)
        return length * c

    @staticmethod
    def backward(ctx, upstream):
        h, c, length = ctx.saved_tensors
        return (upstream * c).sum(1, keepdim=True) * h / length, None


class SlopeInSetup(SavedSlope):
    @staticmethod
    def forward(h, c):
        return (c * h).exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        _, c = inputs
        ctx.save_for_backward(c * output)


class SavedConstant(SavedSlope):
    @staticmethod
    def forward(ctx, h, c):
        ctx.count = 1 / h.shape[0]
        ctx.save_for_backward(2 * c.to(h))
        return 2 * c * h


class ConstantInSetup(SavedSlope):
    @staticmethod
    def forward(h, c):
        return c * h

    @staticmethod
    def setup_context(ctx, inputs, output):
        _, c = inputs
        ctx.save_for_backward(c)


class Kink(SavedSlope):
    @staticmethod
    def forward(ctx, h, c):
        slope = torch.where(h > 0, 1, c)
        ctx.save_for_backward(slope)
        return slope * h


def largest(h):
    return torch.zeros_like(h).scatter(1, h.topk(2).indices, 1)


class MaskFromElsewhere(SavedSlope):
    @staticmethod
    def forward(ctx, h, c):
        ctx.save_for_backward(mask := largest(h))
        return mask * h


class InputAndOutput(Function):
    @staticmethod
    def forward(ctx, h, c):
        value = (c * h * h).exp()
        ctx.save_for_backward(h, c, value)
        return value

    @staticmethod
    def backward(ctx, upstream):
        h, c, value = ctx.saved_tensors
        return 2 * upstream * c * h * value, None


class ThroughNumpy(Function):
    @staticmethod
    def forward(ctx, h, c):
        ctx.save_for_backward(h)
        return h.sin()

    @staticmethod
    def backward(ctx, upstream):
        slope = np.cos(ctx.saved_tensors[0].detach().cpu().numpy())
        return upstream * upstream.new_tensor(slope), None


class WithoutGrad(ThroughNumpy):
    @staticmethod
    def backward(ctx, upstream):
        with torch.no_grad():
            slope = ctx.saved_tensors[0].cos()
        return upstream * slope, None


class OnAFreshLeaf(ThroughNumpy):
    @staticmethod
    def backward(ctx, upstream):
        with torch.enable_grad():
            h = ctx.saved_tensors[0].detach().requires_grad_()
            return torch.autograd.grad(h.sin(), h, upstream, create_graph=True)[0], None


class InAClosure(Function):
    @staticmethod
    def forward(ctx, h, c):
        slope = torch.empty_like(h)
        slope.copy_(h).cos_()
        ctx.pull = lambda upstream: upstream * slope
        return h.sin()

    @staticmethod
    def backward(ctx, upstream):
        return ctx.pull(upstream), None


class DetachedForAMask(Function):
    @staticmethod
    def forward(ctx, h, c):
        ctx.save_for_backward(h, h.exp())
        return h.relu()

    @staticmethod
    def backward(ctx, upstream):
        h, _ = ctx.saved_tensors
        return upstream * (h.detach() > 0).to(h), None


def problem(function):
    c = torch.rand(5, 4) + 0.5
    net = mlp(Net(lambda _, h: function.apply(h, c)))
    return O2Model(net, nn.MSELoss()), torch.randn(5, 3), torch.randn(5, 2)


@pytest.mark.parametrize(
    "function",
    [
        SavedSlope,
        SlopeInAnAttribute,
        StatisticBesideTheInput,
        SlopeInSetup,
        ThroughNumpy,
        WithoutGrad,
        OnAFreshLeaf,
        InAClosure,
    ],
)
def test_one_warning_names_the_function_and_a_check_that_fails(function):
    model, x, y = problem(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.criterion(model(x), y).backward()
        assert not caught
        model.get_hessian()
        model.hessian_over([(x, y)] * 2).trace()
    (message,) = (str(each.message) for each in caught)
    assert f"Function {function.__name__} " in message and "o2grad.check" in message
    with pytest.raises(O2Error, match=function.__name__):
        check(*problem(function))


@pytest.mark.parametrize(
    "function",
    [SavedConstant, ConstantInSetup, Kink, MaskFromElsewhere, InputAndOutput, DetachedForAMask],
)
def test_a_sound_function_is_quiet(function):
    model, x, y = problem(function)
    model.criterion(model(x), y).backward()
    assert_exact(model.get_hessian(), model.get_hessian_from_input(x, y))
    check(model, x, y)


def test_without_source_any_stored_tensor_is_suspect():
    scope = {}
    exec("def forward(ctx, h, c): ctx.save_for_backward(h.exp()); return h.exp()", scope)
    model, x, y = problem(type("Typed", (SavedSlope,), {"forward": staticmethod(scope["forward"])}))
    with pytest.warns(UserWarning, match="Typed"):
        model.get_hessian_from_input(x, y)

"""The tangent maps of optimizers: how one step moves a change of a parameter and of its state."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from o2grad.dynamics.cgd import CGD
from o2grad.errors import O2Error

THETA = "theta"
"""The name of the parameters' own tangents, beside those of the optimizer's states."""


class TangentUpdate(NamedTuple):
    """The tangent map of one step, for one parameter."""

    move: Callable[[Callable[[str], Tensor], Tensor], None]
    """``move(tangent, gradient)`` updates each ``tangent(name)`` in place, where `name` is `THETA`
    or that of an optimizer state. It may overwrite `gradient`, the tangents of ``.grad``. All are
    the parameter's entries × directions."""
    plain_rate: float | None = None
    """The learning rate, if the step is no more than that times the gradient."""


UpdateRule = Callable[[Tensor, Mapping[str, Any], Mapping[str, Any]], TangentUpdate]
"""Makes a `TangentUpdate` from a parameter, its group and its state, just before the step."""


def rule_for(optimizer: Optimizer) -> UpdateRule:
    """The tangent map of an optimizer. A subclass has its parent's only if it keeps `step`."""
    step = inspect.unwrap(getattr(type(optimizer), "step", rule_for))
    for kind, rule in ((SGD, _sgd), (CGD, _sgd), (Adam, _adam), (AdamW, _adam)):
        if step is inspect.unwrap(kind.step):
            return rule
    raise O2Error(
        f"The tangent map of {type(optimizer).__name__} is unknown. Use torch.optim's SGD, Adam or "
        "AdamW, or o2grad.CGD."
    )


def _sgd(parameter: Tensor, group: Mapping[str, Any], state: Mapping[str, Any]) -> TangentUpdate:
    lr, decay, momentum, dampening = (
        float(group[name]) for name in ("lr", "weight_decay", "momentum", "dampening")
    )
    maximize, nesterov = group.get("maximize", False), group["nesterov"]
    # PyTorch starts the buffer at the first gradient, undamped.
    kept, added = (0.0, 1.0) if state.get("momentum_buffer") is None else (momentum, 1 - dampening)

    def update(tangent: Callable[[str], Tensor], gradient: Tensor) -> None:
        theta = tangent(THETA)
        _add_sign_and_decay(gradient, theta, maximize, decay)
        if momentum:
            buffer = tangent("momentum").mul_(kept).add_(gradient, alpha=added)
            gradient = gradient.add_(buffer, alpha=momentum) if nesterov else buffer
        theta.sub_(gradient, alpha=lr)

    return TangentUpdate(update, None if momentum or decay or maximize else lr)


def _adam(parameter: Tensor, group: Mapping[str, Any], state: Mapping[str, Any]) -> TangentUpdate:
    """The derivative of Adam's step, at the moments `m` and `v` that this step will reach."""
    lr, decay, epsilon = (float(group[name]) for name in ("lr", "weight_decay", "eps"))
    beta1, beta2 = map(float, group["betas"])
    maximize, amsgrad = group["maximize"], group["amsgrad"]
    shrink, decay = (1 - lr * decay, 0.0) if group["decoupled_weight_decay"] else (1.0, decay)
    count = float(state.get("step", 0)) + 1

    assert parameter.grad is not None
    g = _column(parameter.grad)
    _add_sign_and_decay(g, _column(parameter), maximize, decay)
    m, v, peak = (
        _column(state[name]) if name in state else torch.zeros_like(g)
        for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    )
    is_fresh = "exp_avg" not in state  # At the first step, or after the state has been cleared.
    m, v = m.lerp_(g, 1 - beta1), v.lerp_(g.square(), 1 - beta2)
    rises = v >= peak
    root = torch.maximum(v, peak).sqrt() if amsgrad else v.sqrt()
    correction = math.sqrt(1 - beta2**count)
    denominator = root / correction + epsilon
    by_m = lr / (1 - beta1**count) / denominator
    # At a dead unit v is 0, and so is the m that multiplies the change of its root.
    by_v = torch.where(root > 0, by_m * m / denominator / (2 * correction * root), 0)

    def update(tangent: Callable[[str], Tensor], gradient: Tensor) -> None:
        theta = tangent(THETA)
        _add_sign_and_decay(gradient, theta, maximize, decay)
        for name in ("mean", "square", "peak")[: 2 + amsgrad] if is_fresh else ():
            tangent(name).zero_()
        first = tangent("mean").lerp_(gradient, 1 - beta1)
        second = tangent("square").mul_(beta2).addcmul_(g, gradient, value=2 * (1 - beta2))
        if amsgrad:
            second = tangent("peak").copy_(torch.where(rises, second, tangent("peak")))
        theta.mul_(shrink).addcmul_(by_m, first, value=-1).addcmul_(by_v, second)

    return TangentUpdate(update)


def _add_sign_and_decay(gradient: Tensor, theta: Tensor, maximize: bool, decay: float) -> None:
    """Apply `maximize` and the weight decay in place. Being linear, they suit tangents too."""
    if maximize:
        gradient.neg_()
    if decay:
        gradient.add_(theta, alpha=decay)


def _column(tensor: Tensor) -> Tensor:
    """A float64 copy, as entries × 1."""
    return tensor.detach().to_dense().to(torch.float64, copy=True).reshape(-1, 1)

"""The tangent map of an optimizer's step for one parameter, and its form for SGD and Adam.

Those two are written out, because that is several times faster than differentiating their step.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

THETA = "theta"
"""The name of the parameters' own tangents, beside those of the optimizer's states."""

TangentByName = Callable[[str], Tensor]
"""Gives a parameter's rows of the tangents of `THETA` or of a state, as entries × directions."""


class TangentUpdate(ABC):
    """The tangent map of one step, for one parameter. It is made just before that step."""

    plain_rate: float | None = None
    """The learning rate, if the step is no more than that times the gradient."""

    @abstractmethod
    def push(self, tangent: TangentByName, gradient: Tensor) -> None:
        """Update the tangents in place. It may overwrite `gradient`, the tangents of ``.grad``."""

    @abstractmethod
    def pull(self, cotangent: TangentByName, gradient: Tensor) -> None:
        """The transpose of `push`. It writes the cotangents of ``.grad`` to `gradient`."""


class SGDUpdate(TangentUpdate):
    """The derivative of SGD's step, which is linear.

    Saved `Lyapunov` states hold its tangents by name, so those names must not change.
    """

    def __init__(self, _: Tensor, group: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        self._lr, self._decay, self._momentum, dampening = (
            float(group[name]) for name in ("lr", "weight_decay", "momentum", "dampening")
        )
        self._maximize, self._nesterov = group.get("maximize", False), group["nesterov"]
        # PyTorch starts the buffer at the first gradient, undamped.
        is_fresh = state.get("momentum_buffer") is None
        self._kept, self._added = (0.0, 1.0) if is_fresh else (self._momentum, 1 - dampening)
        if not (self._momentum or self._decay or self._maximize):
            self.plain_rate = self._lr

    def push(self, tangent: TangentByName, gradient: Tensor) -> None:
        theta = tangent(THETA)
        _add_sign_and_decay(gradient, theta, self._maximize, self._decay)
        if self._momentum:
            buffer = tangent("momentum").mul_(self._kept).add_(gradient, alpha=self._added)
            gradient = gradient.add_(buffer, alpha=self._momentum) if self._nesterov else buffer
        theta.sub_(gradient, alpha=self._lr)

    def pull(self, cotangent: TangentByName, gradient: Tensor) -> None:
        theta = cotangent(THETA)
        torch.mul(theta, -self._lr, out=gradient)
        if self._momentum:
            to_buffer, direct = (self._momentum, 1) if self._nesterov else (1, 0)
            buffer = cotangent("momentum").add_(gradient, alpha=to_buffer)
            gradient.mul_(direct).add_(buffer, alpha=self._added)
            buffer.mul_(self._kept)
        _pull_sign_and_decay(gradient, theta, self._maximize, self._decay)


class AdamUpdate(TangentUpdate):
    """The derivative of Adam's step, at the moments `m` and `v` that this step will reach.

    Saved `Lyapunov` states hold its tangents by name, so those names must not change.
    """

    def __init__(
        self, parameter: Tensor, group: Mapping[str, Any], state: Mapping[str, Any]
    ) -> None:
        lr, decay, epsilon = (float(group[name]) for name in ("lr", "weight_decay", "eps"))
        self._betas = beta1, beta2 = tuple(map(float, group["betas"]))
        self._maximize, amsgrad = group["maximize"], group["amsgrad"]
        decoupled = group["decoupled_weight_decay"]
        self._shrink, self._decay = (1 - lr * decay, 0.0) if decoupled else (1.0, decay)
        count = float(state.get("step", 0)) + 1

        assert parameter.grad is not None
        self._g = g = _column(parameter.grad)
        _add_sign_and_decay(g, _column(parameter), self._maximize, self._decay)
        m, v, peak = (
            _column(state[name]) if name in state else torch.zeros_like(g)
            for name in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
        )
        # At the first step, or after the state has been cleared.
        self._fresh = () if "exp_avg" in state else ("mean", "square", "peak")[: 2 + amsgrad]
        m, v = m.lerp_(g, 1 - beta1), v.lerp_(g.square(), 1 - beta2)
        self._rises = v >= peak if amsgrad else None
        root = torch.maximum(v, peak).sqrt() if amsgrad else v.sqrt()
        correction = math.sqrt(1 - beta2**count)
        denominator = root / correction + epsilon
        self._by_m = by_m = lr / (1 - beta1**count) / denominator
        # At a dead unit v is 0, and so is the m that multiplies the change of its root.
        self._by_v = torch.where(root > 0, by_m * m / denominator / (2 * correction * root), 0)

    def push(self, tangent: TangentByName, gradient: Tensor) -> None:
        theta, (beta1, beta2) = tangent(THETA), self._betas
        _add_sign_and_decay(gradient, theta, self._maximize, self._decay)
        for name in self._fresh:
            tangent(name).zero_()
        first = tangent("mean").lerp_(gradient, 1 - beta1)
        second = tangent("square").mul_(beta2).addcmul_(self._g, gradient, value=2 * (1 - beta2))
        if self._rises is not None:
            second = tangent("peak").copy_(torch.where(self._rises, second, tangent("peak")))
        theta.mul_(self._shrink).addcmul_(self._by_m, first, value=-1).addcmul_(self._by_v, second)

    def pull(self, cotangent: TangentByName, gradient: Tensor) -> None:
        theta, (beta1, beta2) = cotangent(THETA), self._betas
        first, second = cotangent("mean").addcmul_(self._by_m, theta, value=-1), cotangent("square")
        if self._rises is None:
            second.addcmul_(self._by_v, theta)
        else:
            peak = cotangent("peak").addcmul_(self._by_v, theta)
            second.add_(peak * self._rises)
            peak.masked_fill_(self._rises, 0)
        torch.mul(first, 1 - beta1, out=gradient).addcmul_(self._g, second, value=2 * (1 - beta2))
        first.mul_(beta1)
        second.mul_(beta2)
        for name in self._fresh:
            cotangent(name).zero_()
        _pull_sign_and_decay(gradient, theta.mul_(self._shrink), self._maximize, self._decay)


def _add_sign_and_decay(gradient: Tensor, theta: Tensor, maximize: bool, decay: float) -> None:
    """Apply `maximize` and the weight decay in place. Being linear, they suit tangents too."""
    if maximize:
        gradient.neg_()
    if decay:
        gradient.add_(theta, alpha=decay)


def _pull_sign_and_decay(gradient: Tensor, theta: Tensor, maximize: bool, decay: float) -> None:
    if decay:
        theta.add_(gradient, alpha=decay)
    if maximize:
        gradient.neg_()


def _column(tensor: Tensor) -> Tensor:
    """A float64 copy, as entries × 1."""
    return tensor.detach().to_dense().to(torch.float64, copy=True).reshape(-1, 1)

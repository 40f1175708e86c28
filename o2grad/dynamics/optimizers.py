"""Which optimizers can be followed, and how the tangent map of each is found."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, SGD, Adam, Optimizer, SparseAdam

from o2grad.curvature.preconditioning import step_of
from o2grad.dynamics.cgd import CGD
from o2grad.dynamics.differentiated import differentiate
from o2grad.dynamics.updates import AdamUpdate, SGDUpdate, TangentUpdate
from o2grad.errors import O2Error

UpdateRule = Callable[[Tensor, Mapping[str, Any], Mapping[str, Any]], TangentUpdate]
"""Makes a `TangentUpdate` from a parameter, its group and its state, just before the step."""

# The options that select the implementation in plain operators, one parameter at a time.
_PLAIN = {"foreach": False, "fused": False, "capturable": False, "differentiable": False}


def rule_for(optimizer: Optimizer) -> UpdateRule:
    """The tangent map of an optimizer. A subclass has its parent's only if it keeps `step`.

    Another `step` might couple the parameters, draw noise or detach a value, all unnoticed.
    """
    step = step_of(type(optimizer))
    if step in (step_of(SGD), step_of(CGD)):
        return SGDUpdate
    if step is step_of(Adam):
        return AdamUpdate
    if step is step_of(SparseAdam):
        return _sparse_adam
    is_torchs = getattr(step, "__module__", "").startswith("torch.optim.")
    if is_torchs and step not in (step_of(LBFGS), step_of(Optimizer)):
        return partial(_own_step, optimizer)
    raise O2Error(
        f"The tangent map of {type(optimizer).__name__} is unknown. Use o2grad.CGD, or any "
        "optimizer of torch.optim but LBFGS, without overriding its step()."
    )


def _own_step(
    optimizer: Optimizer, parameter: Tensor, group: Mapping[str, Any], state: Mapping[str, Any]
) -> TangentUpdate:
    """The derivative of the optimizer's own `step`, as run by a copy that has one parameter."""
    # A rate in a tensor would turn the numbers that a step passes as `alpha=` into tensors.
    options = {**group, **_PLAIN, "lr": float(group["lr"])}

    def step(theta: Tensor, own: dict[str, Any]) -> None:
        stand_in = object.__new__(type(optimizer))
        vars(stand_in).update(vars(optimizer))
        stand_in.param_groups = [{**options, "params": [theta]}]
        stand_in.state = defaultdict(dict, {theta: own})
        step_of(type(optimizer))(stand_in)

    return differentiate(step, parameter, state)


def _sparse_adam(
    parameter: Tensor, group: Mapping[str, Any], state: Mapping[str, Any]
) -> TangentUpdate:
    """The derivative of SparseAdam's step, restated densely, since autograd cannot follow it."""
    if parameter.grad is None or not parameter.grad.is_sparse:
        raise O2Error("SparseAdam needs sparse gradients. Use Adam for this parameter.")
    listed = torch.zeros_like(parameter, dtype=torch.bool)
    listed[tuple(parameter.grad.coalesce().indices())] = True
    (beta1, beta2), count = group["betas"], state.get("step", 0) + 1
    rate = float(group["lr"]) * math.sqrt(1 - beta2**count) / (1 - beta1**count)

    def step(theta: Tensor, own: dict[str, Any]) -> None:
        assert theta.grad is not None
        g = -theta.grad if group.get("maximize") else theta.grad
        for name, value, beta in (("exp_avg", g, beta1), ("exp_avg_sq", g * g, beta2)):
            old = own.get(name, torch.zeros_like(g))
            own[name] = torch.where(listed, old.lerp(value, 1 - beta), old)
        theta -= rate * listed.double() * own["exp_avg"] / (own["exp_avg_sq"].sqrt() + group["eps"])

    return differentiate(step, parameter, state)

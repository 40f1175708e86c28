"""The sharpness above which an optimizer's steps on a quadratic grow (Cohen et al., 2021, 2022)."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop

from o2grad.curvature.preconditioning import step_of

Group = Mapping[str, Any]


def threshold(optimizer: Optimizer) -> float | None:
    """The optimizer's stability threshold, or `None` if it has none, or one for each group.

    For Adam and RMSprop it bounds the preconditioned sharpness.
    """
    if len({bool(group.get("maximize")) for group in optimizer.param_groups}) > 1:
        return None  # The groups play a game, whose stability the sharpness does not decide.
    step = step_of(type(optimizer))
    for kind, of_group in _THRESHOLDS.items():
        if step is step_of(kind):
            found = [of_group(group) for group in optimizer.param_groups if group["params"]]
            # Groups that differ only in their weight decay are close.
            return min(found) if math.isclose(min(found), max(found), rel_tol=0.01) else None
    return None


def _over_rate(factor: float, group: Group) -> float:
    return factor / lr if (lr := float(group["lr"])) else math.inf


def _sgd(group: Group) -> float:
    beta = group["momentum"]
    gain = 1 + 2 * beta if group["nesterov"] else 1 - group["dampening"] if beta else 1
    without_decay = _over_rate(2 * (1 + beta) / gain, group) if gain else math.inf
    return without_decay - float(group["weight_decay"])


def _adam(group: Group) -> float:
    beta = float(group["betas"][0])
    shrink = float(group["lr"]) * group["weight_decay"] if group["decoupled_weight_decay"] else 0
    return _over_rate((2 - shrink) * (1 + beta) / (1 - beta), group)


def _rmsprop(group: Group) -> float:
    return _over_rate(2 * (1 + group["momentum"]), group)


_THRESHOLDS: dict[type[Optimizer], Callable[[Group], float]] = {
    SGD: _sgd,
    Adam: _adam,
    AdamW: _adam,
    RMSprop: _rmsprop,
}

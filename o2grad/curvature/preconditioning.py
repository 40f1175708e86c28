"""`Hessian.preconditioned`: the diagonal ``D`` of a vector or an optimizer, and ``D^-½ H D^-½``."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer, RMSprop

from o2grad.backprop.entrywise import rescaled
from o2grad.backprop.tape import Tape
from o2grad.curvature.arguments import describe
from o2grad.curvature.layout import Layout
from o2grad.curvature.operator import Operator
from o2grad.errors import O2Error
from o2grad.linalg.wide import wide_device, widened
from o2grad.state.modes import exact_arithmetic

Denominator = Callable[[Mapping[str, Any], Mapping[str, Any]], Tensor]
"""Gives the denominator of the latest step from a parameter's group and state."""


def preconditioned(operator: Operator, by: Tensor | Optimizer) -> Operator:
    """The operator by the coordinates ``D^½ θ``. It owns its copy of ``D``."""
    layout = operator.layout
    with exact_arithmetic(layout.device), torch.inference_mode(False):
        diagonal = _of_optimizer(by, layout) if isinstance(by, Optimizer) else _given(by, layout)
        factor = diagonal.rsqrt().to(layout.device, layout.dtype)
        factors = {entry.number: factor[span] for entry, span in layout.spans.items()}
        for entry in layout.entries:
            if not (factors[entry.number].isfinite() & (factors[entry.number] > 0)).all():
                raise O2Error(
                    f"preconditioned() needs a positive, finite diagonal, but that of "
                    f"{entry.name!r} has other entries. Add an epsilon, and check for NaN."
                )
        wave = torch.arange(layout.size, dtype=torch.float64, device=diagonal.device).sin_()
        checksum = (diagonal.log() @ wave).item()

    def change(tape: Tape) -> Tape:
        return rescaled(tape, factors)

    # Ranks compare the names of their changes, and so notice if their diagonals differ.
    change.__name__ = f"preconditioned by {checksum:.9g}"
    return operator.derive(change)


def scale_so_far(optimizer: Optimizer, layout: Layout) -> Tensor | None:
    """``D^-½``, with zeros for parameters that have had no step; `None` if there is no ``D``."""
    if _denominator_of(optimizer) is None:
        return None
    pairs = zip(layout.entries, layout.parameters, strict=True)
    moved = replace(layout, entries=tuple(e for e, p in pairs if _has_stepped(optimizer, p)))
    if not moved.entries:
        return None
    scale = torch.zeros(layout.size, dtype=layout.dtype, device=layout.device)
    roots = _of_optimizer(optimizer, moved).rsqrt_().to(scale)
    for entry, span in moved.spans.items():
        scale[layout.spans[entry]] = roots[span]
    return scale


def _has_stepped(optimizer: Optimizer, parameter: Tensor) -> bool:
    """Whether the optimizer has counted a step for this parameter.

    A state alone does not show that: a fused step that a `GradScaler` cancels leaves one too.
    """
    # The state is a defaultdict, which indexing would change.
    return bool(optimizer.state.get(parameter, {}).get("step", 0))


def _given(by: Any, layout: Layout) -> Tensor:
    if not isinstance(by, Tensor) or by.shape != (layout.size,) or by.is_complex():
        raise O2Error(
            f"preconditioned() needs an Adam or RMSprop optimizer, or a real tensor of shape "
            f"({layout.size},), not {describe(by)}. h.flatten() makes one from a tensor per "
            "parameter."
        )
    return by.detach().to_dense().to(wide_device(layout.device)).double()


def _of_optimizer(optimizer: Optimizer, layout: Layout) -> Tensor:
    if (denominator := _denominator_of(optimizer)) is None:
        raise O2Error(
            f"The denominator of {type(optimizer).__name__}'s step is unknown. Pass torch.optim's "
            "Adam, AdamW or RMSprop, without any wrapper, or the diagonal as a vector."
        )
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    parts = []
    for entry, parameter in zip(layout.entries, layout.parameters, strict=True):
        if id(parameter) not in groups:
            raise O2Error(
                f"The optimizer does not have {entry.name!r}. Pass the one that trains this model, "
                "or restrict() the Hessian to the optimizer's parameters first."
            )
        if not _has_stepped(optimizer, parameter):
            raise O2Error(
                f"The optimizer has made no step for {entry.name!r}, so it has no denominator. "
                "Call step() first, or restrict() the Hessian to the parameters that get gradients."
            )
        parts.append(denominator(groups[id(parameter)], optimizer.state[parameter]).flatten())
    return torch.cat([part.to(wide_device(layout.device)) for part in parts])


def step_of(kind: type[Optimizer]) -> Any:
    """The method `step` without its wrappers, which run hooks and switch gradients off."""
    return inspect.unwrap(kind.step)


def _denominator_of(optimizer: Optimizer) -> Denominator | None:
    """A subclass has its parent's denominator only if it keeps `step`."""
    step = step_of(type(optimizer))
    for kind, denominator in ((Adam, _adam), (AdamW, _adam), (RMSprop, _rmsprop)):
        if step is step_of(kind):
            return denominator
    return None


def _adam(group: Mapping[str, Any], state: Mapping[str, Any]) -> Tensor:
    square: Tensor = state["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"].detach()
    correction = math.sqrt(1 - float(group["betas"][1]) ** float(state["step"]))
    return widened(square).sqrt() / correction + float(group["eps"])


def _rmsprop(group: Mapping[str, Any], state: Mapping[str, Any]) -> Tensor:
    square: Tensor = state["square_avg"].detach()
    if group["centered"]:  # In the state's own dtype, since the step's difference was rounded so.
        square = square.addcmul(state["grad_avg"], state["grad_avg"], value=-1)
    return widened(square).sqrt() + float(group["eps"])

"""Repairs under `torch.func` and forward mode, which leave no node to put a hook on."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from o2grad import internals
from o2grad.repairs import forward_mode, special
from o2grad.repairs.elementary import plain_hardsigmoid
from o2grad.repairs.normalisation import Normaliser, plain_weight_norm

LAYERS = (nn.LayerNorm, nn.GroupNorm, nn.Hardsigmoid, internals.ChannelNorm, internals.WeightNorm)
"""PyTorch's modules that call a function which `Unfused` replaces."""


class Unfused(TorchFunctionMode):
    """Runs the normalisations, and other operators with faulty formulas, in simple operations.

    Any function mode changes the route that a few of PyTorch's layers take, so keep it brief.
    """

    @staticmethod
    def if_transformed() -> "Unfused | None":
        """The mode, if `torch.func` or forward mode is differentiating this code."""
        return Unfused() if internals.has_function_transform() else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = internals.all_keywords(func, kwargs)
        if func in _IN_FORWARD_MODE and internals.in_forward_mode() and "out" not in keywords:
            return _IN_FORWARD_MODE[func](*args, **keywords)
        return _UNFUSED.get(func, func)(*args, **keywords)


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return Normaliser.over_features(normalized_shape, eps).forward(input, weight, bias)


def _per_channel(fused: Callable[..., Tensor], flag: str, pooled: bool) -> Callable[..., Tensor]:
    def normalise(x: Tensor, *statistics: Any, **options: Any) -> Tensor:
        result = fused(x, *statistics, **options)  # It also updates the running statistics.
        if not options[flag]:
            return result
        normaliser = Normaliser.per_channel(x, options["eps"], pooled=pooled)
        return normaliser.forward(x, options["weight"], options["bias"])

    return normalise


def _group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    groups = input.unflatten(1, (num_groups, -1)).flatten(2)
    y = _layer_norm(groups, groups.shape[2:], eps=eps).reshape(input.shape)
    shape = (-1, *[1] * (input.ndim - 2))
    y = y if weight is None else y * weight.view(shape)
    return y if bias is None else y + bias.view(shape)


def _power(fused: Callable[..., Tensor], input: Any, exponent: Any) -> Tensor:
    """PyTorch masks the slope by the base where the exponent is zero, even if that varies."""
    if not all(isinstance(each, Tensor) and each.is_floating_point() for each in (input, exponent)):
        return fused(input, exponent)
    level = (exponent == 0) & (input > 0)
    # The slope of 0 ** 0 is a masked 0 * inf, whose own derivatives are NaN.
    base = input if exponent.requires_grad else input.where((exponent != 0) | (input != 0), 1)
    result = fused(base, exponent).to(torch.result_type(input, exponent))
    return torch.where(level, (exponent * input.where(level, 1).log()).exp().to(result), result)


def _hardsigmoid(x: Tensor, inplace: bool = False) -> Tensor:
    return x.copy_(plain_hardsigmoid(x.clone())) if inplace else plain_hardsigmoid(x)


_UNFUSED: dict[object, Callable[..., Tensor]] = {
    F.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
    F.batch_norm: _per_channel(F.batch_norm, "training", pooled=True),
    F.instance_norm: _per_channel(F.instance_norm, "use_input_stats", pooled=False),
    F.hardsigmoid: _hardsigmoid,
    **{fused: partial(_power, fused) for fused in (torch.pow, Tensor.pow, Tensor.__pow__)},
    **{patched.function: patched for patched in special.PATCHED.values()},
    **dict.fromkeys((Tensor.sinc, torch.special.sinc), special.PATCHED["SincBackward0"]),
    internals.fused_weight_norm: lambda direction, length, _: plain_weight_norm(direction, length),
}
_IN_FORWARD_MODE = forward_mode.RESTATED | {F.group_norm: _group_norm}

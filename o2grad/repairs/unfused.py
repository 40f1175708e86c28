"""Repairs under `torch.func` and forward mode, which leave no node to put a hook on."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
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
        restated = _UNFUSED.get(func)
        if func in _IN_FORWARD_MODE and internals.in_forward_mode():
            restated = _IN_FORWARD_MODE[func]
        # No restatement takes `out`, or each of PyTorch's other names for an argument.
        if restated and _accepts(restated, len(args), tuple(keywords)):
            return restated(*args, **keywords)
        return func(*args, **keywords)


@cache
def _accepts(function: Callable[..., Any], positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*[None] * positional, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return Normaliser.over_features(normalized_shape, eps).forward(input, weight, bias)


def _native_layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, ...]:
    _, *statistics = torch.native_layer_norm(input, normalized_shape, weight, bias, eps)
    return _layer_norm(input, normalized_shape, weight, bias, eps), *statistics


def _per_channel(fused: Callable[..., Tensor], flag: str, pooled: bool) -> Callable[..., Tensor]:
    # The order of `torch.batch_norm`. The functions of `F` give all that is needed by keyword.
    names = ("input", "weight", "bias", "running_mean", "running_var", flag, "momentum", "eps")

    def normalise(*args: Any, **keywords: Any) -> Tensor:
        result = fused(*args, **keywords)  # It also updates the running statistics.
        given = dict(zip(names, args, strict=False)) | keywords
        if not given[flag]:
            return result
        normaliser = Normaliser.per_channel(given["input"], given["eps"], pooled=pooled)
        return normaliser.forward(given["input"], given["weight"], given["bias"])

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
    level = (exponent == 0) & (input > 0) & input.isfinite()
    # The slope of 0 ** 0 is a masked 0 * inf, whose own derivatives are NaN.
    base = input if exponent.requires_grad else input.where((exponent != 0) | (input != 0), 1)
    result = fused(base, exponent).to(torch.result_type(input, exponent))
    logarithm = exponent.where(level, 0) * input.where(level, 1).log()
    return torch.where(level, logarithm.exp().to(result), result)


def _hardsigmoid(x: Tensor, inplace: bool = False) -> Tensor:
    return x.copy_(plain_hardsigmoid(x.clone())) if inplace else plain_hardsigmoid(x)


_UNFUSED: dict[object, Callable[..., Any]] = {
    F.layer_norm: _layer_norm,
    torch.layer_norm: _layer_norm,
    torch.native_layer_norm: _native_layer_norm,
    **{f: _per_channel(f, "training", pooled=True) for f in (F.batch_norm, torch.batch_norm)},
    **{
        f: _per_channel(f, "use_input_stats", pooled=False)
        for f in (F.instance_norm, torch.instance_norm)
    },
    F.hardsigmoid: _hardsigmoid,
    **{fused: partial(_power, fused) for fused in (torch.pow, Tensor.pow, Tensor.__pow__)},
    **{patched.function: patched for patched in special.PATCHED.values()},
    **dict.fromkeys((Tensor.sinc, torch.special.sinc), special.PATCHED["SincBackward0"]),
    internals.fused_weight_norm: lambda direction, length, _: plain_weight_norm(direction, length),
}
_IN_FORWARD_MODE = forward_mode.RESTATED | {F.group_norm: _group_norm}

"""A mode in which autograd can follow an optimizer's step, although it was not written for that."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class DifferentiableStep(TorchFunctionMode):
    """Restates what would stop or spoil the derivative of a step on float64 copies.

    That is ``out=``, `item`, rounding to bfloat16, and roots and norms at zero. The copies report
    the `dtype` of the real parameter, because a step may take its epsilon from that.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.dtype.__get__:  # type: ignore[attr-defined]
            return self._dtype if (own := func(*args)) == torch.float64 else own
        args, kwargs = list(args), dict(kwargs or {})
        for factor in ("alpha", "value"):
            if isinstance(kwargs.get(factor), _TracedFloat):
                args[1] = args[1] * kwargs.pop(factor).tensor
        args, kwargs = [*map(_traced, args)], {key: _traced(v) for key, v in kwargs.items()}
        if kwargs.get("dtype") == self._dtype:
            kwargs["dtype"] = torch.float64
        out = kwargs.pop("out", None)
        result = _RESTATED.get(getattr(func, "__name__", ""), func)(*args, **kwargs)
        return result if out is None else out.copy_(result)


class _TracedFloat(float):
    """The result of `item`, which keeps its place in the graph through arithmetic."""

    tensor: Tensor


def _item(tensor: Tensor) -> Any:
    if not tensor.requires_grad:
        return tensor.item()
    number = _TracedFloat(tensor.item())
    number.tensor = tensor.reshape(()).clone()
    return number


def _traced(value: Any) -> Any:
    return value.tensor if isinstance(value, _TracedFloat) else value


def _add_arithmetic(name: str, apply: Callable[[Any, Any], Any]) -> None:
    def forward(first: Any, second: Any) -> Any:
        result = apply(_traced(first), _traced(second))
        return result if isinstance(first, Tensor) or isinstance(second, Tensor) else result.item()

    setattr(_TracedFloat, f"__{name}__", forward)
    setattr(_TracedFloat, f"__r{name}__", lambda self, other: forward(other, self))


for _name in ("add", "sub", "mul", "truediv", "pow"):
    _add_arithmetic(_name, getattr(operator, _name))
_TracedFloat.__neg__ = lambda self: -1 * self  # type: ignore[method-assign]


def _root(x: Tensor) -> Tensor:
    """A square root with slope 0 at 0. That is at a dead unit, where the root multiplies a zero."""
    is_zero = x == 0
    return x.masked_fill(is_zero, 1).sqrt().masked_fill(is_zero, 0)


def _norm(x: Tensor, p: Any = "fro", dim: Any = None, keepdim: bool = False, **_: Any) -> Tensor:
    if p not in (2, "fro"):
        return torch.linalg.vector_norm(x, p, dim, keepdim)
    return _root(x.square().sum(dim, keepdim))


_RESTATED: dict[str, Callable[..., Any]] = {
    "item": _item,
    "sqrt": _root,
    "sqrt_": lambda x: x.copy_(_root(x)),
    "norm": _norm,
    "bfloat16": torch.clone,
}

"""Warning of a custom `Function` whose backward uses a slope that has no graph.

Its forward may have stored that slope, or its backward may detach it. It then passes for a
constant, and its curvature is lost. The graph cannot tell it from a true constant, such as a mask.
So the backward is traced, and the source of `forward` says which stored values vary.
"""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from o2grad import internals
from o2grad.backprop.stored_values import is_flat, varying_stores
from o2grad.graph.engine import backward_through
from o2grad.graph.walk import kind, placeholder
from o2grad.internals import Node
from o2grad.state.containers import find

_warned = WeakIdKeyDictionary()
"""For a parameter, the `Function`s that reads by it have warned of."""


class HiddenCurvatureWarning(UserWarning):
    """A custom `Function` may make the Hessian wrong. `o2grad.check` tells."""


def warn_if_hiding(node: Node, has_strays: bool, parameter: Tensor) -> None:
    """Warn if the custom `Function` behind `node` is suspect, once for each `parameter`.

    It is if it `has_strays`: if its backward depends on leaves that are none of its inputs.
    """
    function = internals.function_class(node)
    if function in (warned := _warned.setdefault(parameter, set())):
        return
    if has_strays or _uses_bare_slope(node):
        warned.add(function)
        warnings.warn(
            f"The backward of the Function {kind(node).removesuffix('Backward')} uses a value that "
            "may vary with its input, but has no graph, since it was stored or detached. The "
            "Hessian lacks any curvature that comes through it. Run o2grad.check(model, x, y) to "
            "find out. To mend it, save the input, and compute that value from it in backward.",
            HiddenCurvatureWarning,
            stacklevel=2,
        )


def _uses_bare_slope(node: Node) -> bool:
    stored: dict[int | str, Any] = dict(enumerate(node.saved_tensors)) | vars(node)
    count = len(node.saved_tensors)
    varying = varying_stores(internals.function_class(node), node.needs_input_grad, count)
    # No mode sees what is done with numbers and arrays.
    if any(find((float, np.ndarray), stored.get(key)) for key in varying or ()):
        return True
    constants = [] if varying is None else [stored[key] for key in stored.keys() - varying]
    upstream = [
        (placeholder((node, number)) + 1).requires_grad_()
        for number in range(internals.output_count(node))
        if placeholder((node, number)).is_floating_point()
    ]
    if len(upstream) < internals.output_count(node):
        return bool(varying) and any(map(_may_be_slope, find(Tensor, [*stored.values()])))
    # A varying value that is stored within an object may turn up as any tensor.
    is_plain = varying is not None and all(isinstance(stored.get(k), Tensor) for k in varying)
    suspects = find(Tensor, [stored.get(key) for key in varying or ()])
    tracer = _SlopeTracer(find(Tensor, constants), suspects, trusts_others=is_plain)
    with torch.enable_grad():
        given = [each.clone() for each in upstream]
        with tracer:
            backward_through(node, given)
    return tracer.found


class _SlopeTracer(TorchFunctionMode):
    """Follows the values without a graph through a backward, until one enters a value with one.

    It starts from the stored `constants` and `suspects`. Any other value that it has not seen made
    is suspect, unless it `trusts_others`.
    """

    def __init__(
        self, constants: Iterable[Tensor], suspects: Iterable[Tensor], trusts_others: bool
    ) -> None:
        super().__init__()
        self.found, self._trusts_others = False, trusts_others
        self._is_suspect = {_memory(tensor): False for tensor in constants}
        self._is_suspect |= {_memory(tensor): True for tensor in suspects}
        self._alive: list[Tensor] = []
        """The values that it has seen, so that no other can take their memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        operands = [] if is_flat(name) else find(Tensor, (args, kwargs))
        if name in ("to", "type_as", "view_as", "expand_as"):
            operands = operands[:1]
        elif name.startswith("new_") or name.endswith("_like"):
            operands = operands[1:]
        varies = any(each.requires_grad for each in operands)
        is_tainted = any(map(self._is_tainted, operands))
        if isinstance(result, np.ndarray | float | list) and (varies or is_tainted):
            self._trusts_others = False  # It may come back as any tensor.
        for each in find(Tensor, args[0] if name == "__setitem__" else result):
            if each.requires_grad:
                self.found |= is_tainted
            elif operands or is_flat(name):
                self._is_suspect[_memory(each)] = varies or is_tainted
                self._alive.append(each)
        return result

    def _is_tainted(self, tensor: Tensor) -> bool:
        is_suspect = self._is_suspect.get(_memory(tensor), not self._trusts_others)
        return is_suspect and _may_be_slope(tensor)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _may_be_slope(value: Tensor) -> bool:
    """Whether a value has no graph, and is neither made of integers nor a mask, scaled or not."""
    if value.requires_grad or not value.is_floating_point() or value.layout != torch.strided:
        return False
    others = value[value != 0]
    return not (0 < len(others) < value.numel() and (others == others[0]).all())

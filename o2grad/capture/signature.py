"""Letting a wrapper's `forward` show the signature of the net inside it."""

import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial, update_wrapper
from types import FrameType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from o2grad import internals

CACHE = "_forward_function"
"""The attribute in which a wrapper keeps its function. It must go when the net is replaced."""


class NetsSignature:
    """A decorator for a method that hands its arguments on to ``self.module``.

    Libraries pick a batch's columns by the names in a model's signature. Hugging Face's `Trainer`
    also looks for the labels in that of its class, so the method names those there.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        *others, keywords = inspect.signature(function).parameters.values()
        labels = inspect.Parameter("labels", inspect.Parameter.KEYWORD_ONLY, default=None)
        update_wrapper(self, function)
        self.__signature__ = inspect.Signature([*others, labels, keywords])

    def __get__(self, wrapper: nn.Module | None, owner: type | None = None) -> Callable[..., Any]:
        if wrapper is None:
            return self
        if torch.compiler.is_dynamo_compiling():  # It cannot trace the making of a method.
            return partial(self.function, wrapper)
        # A wrapper that is being unpickled has no net yet.
        if not vars(wrapper) or _is_exported_for_varargs(sys._getframe(1), wrapper):
            return MethodType(self.function, wrapper)
        if (function := vars(wrapper).get(CACHE)) is None:
            function = self.function
            with suppress(TypeError, ValueError):  # TorchScript's methods have no signature.
                own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
                shown = inspect.signature(wrapper.get_submodule("module").forward)
                function = self._copy([own, *shown.parameters.values()], shown.return_annotation)
            vars(wrapper)[CACHE] = function
        return MethodType(function, wrapper)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The call ``Class.method(wrapper, ...)``."""
        return self.function(*args, **kwargs)

    def _copy(self, parameters: list[inspect.Parameter], result: Any) -> Callable[..., Any]:
        """The same function with another signature. A compiler sees the same code in each."""
        old = self.function
        new = FunctionType(old.__code__, old.__globals__, old.__name__, None, old.__closure__)
        vars(new)["__signature__"] = inspect.Signature(parameters, return_annotation=result)
        return new


def _is_exported_for_varargs(caller: FrameType, wrapper: nn.Module) -> bool:
    """Whether `torch.export` asks, with `dynamic_shapes` that were written for ``*args, **kwargs``.

    Those must follow the signature. Programs have them for either, so it follows them instead.
    """
    if not caller.f_globals.get("__name__", "").startswith(internals.EXPORTERS):
        return False
    frames = (frame for frame, _ in traceback.walk_stack(caller))
    call = next((f.f_locals for f in frames if f.f_code is torch.export.export.__code__), {})
    if call.get("mod") is not wrapper or not (shapes := call.get("dynamic_shapes")):
        return False
    if isinstance(shapes, dict):
        return shapes.keys() <= {"args", "kwargs"}
    if not isinstance(shapes, tuple | list) or not isinstance(shapes[0], tuple | list):
        return False
    # The first entry is for all arguments if it is nested more deeply than the first of those.
    first = next(iter(call["args"]), None)
    return isinstance(first, torch.Tensor) and any(
        isinstance(each, dict | tuple | list) for each in shapes[0]
    )

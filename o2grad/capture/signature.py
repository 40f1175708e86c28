"""Letting a wrapper's `forward` show the signature of the net inside it."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

CACHE = "_forward_function"
"""The attribute in which a wrapper keeps its function. It must go when the net is replaced."""


class NetsSignature:
    """A decorator for a method that hands its arguments on to ``self.module``.

    Libraries pick a batch's columns by the names in a model's signature. Hugging Face's `Trainer`
    also looks for the labels in that of its class, so the method names those there.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        *others, keywords = inspect.signature(function).parameters.values()
        labels = inspect.Parameter("labels", inspect.Parameter.KEYWORD_ONLY, default=None)
        self._of_class = self._copy([*others, labels, keywords])

    def __get__(self, wrapper: nn.Module | None, owner: type | None = None) -> Callable[..., Any]:
        if wrapper is None:
            return self._of_class
        if torch.compiler.is_dynamo_compiling():  # It cannot trace the making of a method.
            return partial(self._function, wrapper)
        if not vars(wrapper):  # It is being unpickled.
            return MethodType(self._function, wrapper)
        if (function := vars(wrapper).get(CACHE)) is None:
            function = self._function
            with suppress(TypeError, ValueError):  # TorchScript's methods have no signature.
                own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
                shown = inspect.signature(wrapper.get_submodule("module").forward)
                function = self._copy([own, *shown.parameters.values()], shown.return_annotation)
            vars(wrapper)[CACHE] = function
        return MethodType(function, wrapper)

    def _copy(self, parameters: list[inspect.Parameter], result: Any = Any) -> Callable[..., Any]:
        """The same function with another signature. A compiler sees the same code in each."""
        old = self._function
        new = FunctionType(old.__code__, old.__globals__, old.__name__, None, old.__closure__)
        vars(new)["__signature__"] = inspect.Signature(parameters, return_annotation=result)
        return new

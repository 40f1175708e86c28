"""The insides of the hooks that PyTorch puts on a graph."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.hooks import BackwardHook

Hook = Callable[..., Any]


def tensor_hooks(tensor: Tensor) -> dict[int, Hook]:
    """The hooks from `Tensor.register_hook`, by their numbers."""
    return getattr(tensor, "_backward_hooks", None) or {}


def functions_behind(hook: Hook) -> list[Hook]:
    """The module's backward hooks for which PyTorch has put `hook` on a node; else `hook` alone."""
    if type(hook).__name__ == "_WrappedHook":
        return [getattr(hook, "hook", hook)]
    if getattr(hook, "__module__", None) == BackwardHook.__module__:
        for cell in getattr(hook, "__closure__", None) or ():
            if isinstance(owner := cell.cell_contents, BackwardHook):
                return [*owner.user_pre_hooks, *owner.user_hooks]
    return [hook]

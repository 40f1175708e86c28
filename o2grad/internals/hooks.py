"""The insides of the hooks that PyTorch puts on a graph."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import BackwardHook, RemovableHandle

Hook = Callable[..., Any]


def tensor_hooks(tensor: Tensor) -> dict[int, Hook]:
    """The hooks from `Tensor.register_hook`, by their numbers."""
    return getattr(tensor, "_backward_hooks", None) or {}


def accumulation_hooks(tensor: Tensor) -> dict[int, Hook]:
    """The hooks from `Tensor.register_post_accumulate_grad_hook`, by their numbers."""
    return getattr(tensor, "_post_accumulate_grad_hooks", None) or {}


def functions_behind(hook: Hook) -> list[Hook]:
    """The module's backward hooks for which PyTorch has put `hook` on a node; else `hook` alone."""
    if type(hook).__name__ == "_WrappedHook":
        return [getattr(hook, "hook", hook)]
    owner = _owner(hook)
    return [hook] if owner is None else [*owner.user_pre_hooks, *owner.user_hooks]


def module_behind(hook: Hook) -> object:
    """The module that `functions_behind` are given, or `None`."""
    if type(hook).__name__ == "_WrappedHook":
        return getattr(hook, "module", lambda: None)()
    return getattr(_owner(hook), "module", None)


def _owner(hook: Hook) -> BackwardHook | None:
    if getattr(hook, "__module__", None) == BackwardHook.__module__:
        for cell in getattr(hook, "__closure__", None) or ():
            if isinstance(owner := cell.cell_contents, BackwardHook):
                return owner
    return None


def note_tensor_hooks(mark: str) -> None:
    """From now on, note the hooks of each activation under this `mark` in its node's metadata.

    The note has a weak reference to their table, by the number of the output. It is made where
    `Tensor.register_hook` makes its handle. That method itself must stay: subclasses and function
    modes know it by its identity, and the compiler would compile a stand-in that gets a tensor.
    """
    initialise = RemovableHandle.__init__

    @functools.wraps(initialise)
    def noting(self: RemovableHandle, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        if is_dynamo_compiling() or (caller := sys._getframe(1)).f_code.co_name != "register_hook":
            return
        if isinstance(tensor := caller.f_locals.get("self"), Tensor):
            node: Any = tensor.grad_fn
            if node is not None:
                node.metadata.setdefault(mark, {})[tensor.output_nr] = self.hooks_dict_ref

    RemovableHandle.__init__ = noting  # type: ignore[method-assign]

"""Undoing what a call of the user's code does to its own state, such as a hook's log or counter."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from o2grad.state.containers import find
from o2grad.state.reach import Variables, reached_from
from o2grad.state.rng import RandomState
from o2grad.state.snapshot import Snapshot

# How many containers or objects deep a function's state is kept.
_DEPTH = 3


class CallbackState(TorchFunctionMode):
    """Keeps what some `callbacks` can reach, and has `undo` put it back when that closes.

    That is their variables and their own objects, with the attributes, containers and generators
    in those. Tensors may be large, so one is copied only when it is written to within this mode.
    """

    def __init__(self, callbacks: Iterable[Any], undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo
        reached = reached_from(callbacks, _DEPTH)
        undo.callback(Variables(reached).restore)
        undo.callback(RandomState.of([], reached).restore)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        for tensor in find(Tensor, (args[:1] if is_in_place else (), kwargs.get("out"))):
            (before := Snapshot()).add_tensors([tensor.detach()])
            self._undo.callback(before.restore)
        return func(*args, **kwargs)

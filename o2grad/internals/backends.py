"""The private names behind PyTorch's choice of a kernel on a GPU."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

Place = tuple[object, str]
"""An object, and the name of one of its attributes."""


def recurrent_kernels() -> list[Place]:
    """Where `nn.LSTM`, `nn.GRU` and `nn.RNN` look up their kernels at each call."""
    functions = getattr(torch, "_VF", None)
    names = ("lstm", "gru", "rnn_tanh", "rnn_relu")
    return [(functions, name) for name in names if hasattr(functions, name)]


def tf32_getters() -> list[Place]:
    """The functions by which `cudnn.flags` and `cudnn.allow_tf32` read the older TF32 switch."""
    switch = vars(type(torch.backends.cudnn)).get("allow_tf32")
    places: list[Place] = [(torch._C, "_get_cudnn_allow_tf32"), (switch, "getter")]
    return [place for place in places if hasattr(*place)]


def recompute_within(context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Have each checkpoint around the caller enter `context` when it recomputes its function."""
    for hook in _pack_hooks():
        for cell in getattr(hook, "__closure__", None) or ():
            frame = cell.cell_contents
            if type(frame).__name__ == "_CheckpointFrame" and hasattr(frame, "recompute_fn"):
                function = frame.recompute_fn
                if getattr(function, "func", None) is not _within:
                    frame.recompute_fn = partial(_within, context, function)


def until_backward_ends(context: AbstractContextManager[Any]) -> None:
    """Enter `context` from within a backward, and leave it when that ends or fails."""

    def hold() -> Generator[None, None, None]:
        with context:
            yield

    # After a failure the engine drops the callback, which closes the generator too.
    next(holder := hold())
    torch.autograd.Variable._execution_engine.queue_callback(holder.close)


def _within(context: Any, function: Callable[..., Any], *args: Any) -> Any:
    with context():
        return function(*args)


def _pack_hooks() -> list[Any]:
    """The pack hooks of all open `saved_tensors_hooks` blocks. Only the innermost can be seen."""
    autograd, stack = torch._C._autograd, []
    try:
        while hooks := autograd._top_saved_tensors_default_hooks(True):
            autograd._pop_saved_tensors_default_hooks()
            stack.append(hooks)
    finally:
        for hooks in reversed(stack):
            autograd._push_saved_tensors_default_hooks(*hooks)
    return [pack for pack, _ in stack]

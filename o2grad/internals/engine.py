"""Learning of a backward before it starts, by standing in front of autograd's entry point.

The public way, a `TorchFunctionMode`, slows every operator and changes the results of a few.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from o2grad.internals.names import lookup
from o2grad.internals.nodes import Node

_autograd: Any = torch.autograd
_run = lookup("torch.autograd.graph._engine_run_backward")
_lock = threading.Lock()
_open: list["BackwardListener"] = []


class BackwardListener:
    """A context that shows `listener` the roots of each backward with `create_graph` in its block.

    The entry point is patched only while some thread is in such a block. The patch changes no
    argument, and passes other threads' backwards straight on.
    """

    def __init__(self, listener: Callable[[list[Node]], None]) -> None:
        self.listener, self.thread = listener, threading.get_ident()

    def __enter__(self) -> None:
        with _lock:
            _open.append(self)
            if _autograd._engine_run_backward is _run:
                _autograd._engine_run_backward = _announce

    def __exit__(self, *_: object) -> None:
        with _lock:
            _open.remove(self)
            if not _open and _autograd._engine_run_backward is _announce:
                _autograd._engine_run_backward = _run


def _announce(roots: Any, seeds: Any, retain: bool, create: bool, *args: Any, **kwargs: Any) -> Any:
    for block in list(_open):
        if create and block.thread == threading.get_ident():
            nodes = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
            block.listener([node for node in nodes if node is not None])
    return _run(roots, seeds, retain, create, *args, **kwargs)

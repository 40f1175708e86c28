"""Learning of a backward before it starts, by standing in front of autograd's entry point.

The public way, a `TorchFunctionMode`, slows every operator and changes the results of a few.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from o2grad.internals.nodes import Node

Listener = Callable[[list[Node]], None]

_autograd: Any = torch.autograd
_run = torch.autograd.graph._engine_run_backward
_lock = threading.Lock()
_listeners: Counter[tuple[int, Listener]] = Counter()


@contextmanager
def before_differentiable_backwards(listener: Listener) -> Iterator[None]:
    """Show `listener` the roots of each backward with `create_graph` that this block starts.

    The entry point is patched only while some thread is in such a block. The patch changes no
    argument, and passes other threads' backwards straight on.
    """
    key = threading.get_ident(), listener
    with _lock:
        _listeners[key] += 1
        if _autograd._engine_run_backward is _run:
            _autograd._engine_run_backward = _announce
    try:
        yield
    finally:
        with _lock:
            _listeners[key] -= 1
            if not _listeners[key]:
                del _listeners[key]
            if not _listeners and _autograd._engine_run_backward is _announce:
                _autograd._engine_run_backward = _run


def _announce(roots: Any, seeds: Any, retain: bool, create: bool, *args: Any, **kwargs: Any) -> Any:
    for thread, listener in list(_listeners):
        if create and thread == threading.get_ident():
            nodes = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
            listener([node for node in nodes if node is not None])
    return _run(roots, seeds, retain, create, *args, **kwargs)

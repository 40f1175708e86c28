"""Changing one of PyTorch's global settings for a block, while other threads may do the same."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


class Switch:
    """A context that calls `change` when its first block starts, and undoes that after its last.

    Blocks may nest, and may overlap in several threads. `change` puts on the given stack what
    undoes it.
    """

    def __init__(self, change: Callable[[ExitStack], object]) -> None:
        self._change, self._undo = change, ExitStack()
        self._lock, self._blocks = threading.RLock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._blocks:
                with ExitStack() as undo:
                    self._change(undo)
                    self._undo = undo.pop_all()
            self._blocks += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._undo.close()


def assign(undo: ExitStack, owner: object, name: str, value: Any) -> None:
    """Set an attribute until `undo` is closed."""
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)

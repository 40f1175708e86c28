"""Keeping autocast off in code that switches it on itself, as a net prepared by Accelerate does."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_lock = threading.Lock()
_threads: list[int] = []
"""The thread of each `autocast_ignored` block that is running."""
_enter = torch.autocast.__enter__


def _enter_without_effect(self: torch.autocast) -> Any:
    result = _enter(self)
    if threading.get_ident() in _threads:
        torch.set_autocast_enabled(self.device, False)
    return result


@contextmanager
def autocast_ignored() -> Iterator[None]:
    """Run a block in which this thread's `torch.autocast` blocks have no effect.

    The innermost autocast always wins, so no setting from outside can do this. A function mode
    could, but it changes some results, and would not reach a checkpoint's recomputation.
    """
    global _enter
    thread, autocast = threading.get_ident(), torch.autocast
    with _lock:
        if not _threads:
            _enter = autocast.__enter__
            autocast.__enter__ = _enter_without_effect  # type: ignore[method-assign]
        _threads.append(thread)
    try:
        yield
    finally:
        with _lock:
            _threads.remove(thread)
            if not _threads:
                autocast.__enter__ = _enter  # type: ignore[method-assign]

"""Making Ctrl-C wait for a point at which a read can put back all that it has changed.

A `with` block cleans up after an exception in its body, but not after one in its own entry or exit.
There an interrupt could leave earlier values in the parameters, or gradients switched off.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from o2grad.timing import progress

# A second Ctrl-C after this many seconds does not wait, so that code which hangs can be stopped.
_PATIENCE = 1


class _Gate:
    """Stands in front of the program's own handler of SIGINT, and holds one signal back."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self._handler = handler
        self._waiting: tuple[float, FrameType | None] | None = None

    def __call__(self, _: int, frame: FrameType | None) -> None:
        if self._waiting is None:
            self._waiting = time.monotonic(), frame
        elif time.monotonic() - self._waiting[0] > _PATIENCE:
            self.deliver()

    def deliver(self) -> None:
        if waiting := self._waiting:
            self._waiting = None
            self._handler(signal.SIGINT, waiting[1])


class _Current(threading.local):
    gate: _Gate | None = None


_current = _Current()


@contextmanager
def deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the block calls `deliver`, or ends."""
    gets_signals = _current.gate is None and threading.current_thread() is threading.main_thread()
    if not (gets_signals and callable(handler := signal.getsignal(signal.SIGINT))):
        yield
        return
    signal.signal(signal.SIGINT, gate := _Gate(handler))
    _current.gate = gate
    try:
        yield
    finally:
        _current.gate = None
        if isinstance(signal.getsignal(signal.SIGINT), _Gate):  # Or the program has set another.
            signal.signal(signal.SIGINT, handler)
        gate.deliver()


def deliver() -> None:
    """Pass a Ctrl-C that waits to the program's handler, and keep the bar's clock running.

    Each long loop of a read calls this.
    """
    progress.refresh()
    if _current.gate is not None:
        _current.gate.deliver()

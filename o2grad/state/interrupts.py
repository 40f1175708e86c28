"""Making Ctrl-C wait while a read changes, or puts back, the state around it.

A `with` block cleans up after any error in its body, but not after one in its own entry or exit.
There an interrupt could leave gradients switched off, or earlier values in the parameters.
"""

import _thread
import functools
import inspect
import signal
import threading
import weakref
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Handler = Callable[[int, FrameType | None], object]

# Besides entries and exits: finalisers, which would swallow the interrupt, and imports.
_DELICATE_FUNCTIONS = {"__enter__", "__exit__", "enter_context", "__del__"}
_DELICATE_MODULES = {weakref.__name__, "_weakrefset", "importlib._bootstrap"}
# An interrupt is tried again after this many seconds. It gets through even an exit that hangs.
PAUSE = 0.02
MOST_PAUSES = 1000


def interruptible(read: Callable[P, T]) -> Callable[P, T]:
    """Ctrl-C then stops `read` only where all that it has changed will be put back."""

    @functools.wraps(read)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        handler = signal.getsignal(signal.SIGINT)
        gets_signals = threading.current_thread() is threading.main_thread()
        if not (gets_signals and callable(handler)) or isinstance(handler, _Gate):
            return read(*args, **kwargs)
        with _Gate(handler):
            return read(*args, **kwargs)

    return guarded


class _Gate:
    """Stands in front of the program's own `handler` for the length of a block."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._retries: list[threading.Timer] = []
        self._waiting = self._closing = False

    def __enter__(self) -> None:
        signal.signal(signal.SIGINT, self)

    def __exit__(self, *_: object) -> None:
        self._closing = True
        for retry in self._retries:
            retry.cancel()
            retry.join()
        if isinstance(signal.getsignal(signal.SIGINT), _Gate):
            signal.signal(signal.SIGINT, self._handler)
        if self._waiting:
            self._handler(signal.SIGINT, inspect.currentframe())

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._waiting = True
        if self._closing:
            return
        if _is_delicate(frame) and len(self._retries) < MOST_PAUSES:
            self._retries.append(retry := threading.Timer(PAUSE, _thread.interrupt_main))
            retry.start()
        else:
            self._waiting = False
            self._handler(number, frame)


def _is_delicate(frame: FrameType | None) -> bool:
    """Whether a frame within the outermost read is one of those that must finish."""
    inside = found = False
    while frame is not None:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        inside |= function in _DELICATE_FUNCTIONS or module in _DELICATE_MODULES
        if (module, function) == (__name__, "guarded"):
            found = inside
        frame = frame.f_back
    return found

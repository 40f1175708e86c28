"""The factor by which a memory budget scales all sizes of chunks and tiles in the running read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Limits(NamedTuple):
    """What a budget tells the code that sweeps and assembles."""

    share: float = 1.0
    """The factor on the sizes in `tuning`."""
    trim_heap: Callable[[], None] = lambda: None
    """Runs between two chunks."""
    lean: bool = False
    """Whether to avoid kernels that keep memory of their own for each shape."""


_USUAL = Limits()
_limits = ContextVar("limits", default=_USUAL)


def budgeted_limit(limit: int) -> int:
    """`limit`, a size from `tuning`, scaled for the running read."""
    return int(limit * _limits.get().share)


def is_lean() -> bool:
    return _limits.get().lean


def trim_heap() -> None:
    _limits.get().trim_heap()


@contextmanager
def applying(limits: Limits) -> Iterator[None]:
    """Put `limits` in force for this thread, during the block."""
    token = _limits.set(limits)
    try:
        yield
    finally:
        _limits.reset(token)

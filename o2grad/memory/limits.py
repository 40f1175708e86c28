"""One dial for all the limits on chunks and tiles, which a memory budget turns down."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Limits(NamedTuple):
    share: float = 1.0
    trim_heap: Callable[[], None] = lambda: None
    """Runs between two chunks."""
    lean: bool = False
    """Whether to avoid kernels that keep memory of their own for each shape."""


_USUAL = Limits()
_limits = ContextVar("limits", default=_USUAL)


def budgeted_limit(limit: int) -> int:
    return int(limit * _limits.get().share)


def is_lean() -> bool:
    return _limits.get().lean


def trim_heap() -> None:
    _limits.get().trim_heap()


@contextmanager
def applying(limits: Limits) -> Iterator[None]:
    token = _limits.set(limits)
    try:
        yield
    finally:
        _limits.reset(token)

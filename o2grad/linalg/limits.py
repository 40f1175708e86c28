"""One dial for all the limits on chunks and tiles, which a memory budget turns down."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_share = ContextVar("share", default=1.0)


def scaled(limit: int) -> int:
    return int(limit * _share.get())


@contextmanager
def scaled_by(share: float) -> Iterator[None]:
    token = _share.set(share)
    try:
        yield
    finally:
        _share.reset(token)

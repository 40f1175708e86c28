"""The one progress bar of a read, which each of its loops moves on by its own share.

A public method opens `reading`. The code beneath it divides what is left of the work with `part`
and `track`, to any depth, so a loop need not know what it is part of. Outside a read, and with the
bar switched off, all of these do nothing.
"""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import torch

from o2grad.timing import pace
from o2grad.tuning import tuning

T = TypeVar("T")
P = ParamSpec("P")

# Seconds between two drawings of the bar, and before the measured pace replaces the forecast.
_REDRAW = 0.25
_WARM_UP = 1.5


class _Read:
    """The state of a running read. It goes through stages, and `done` is a share of this one."""

    def __init__(self, name: str, delay: float, cheaper: str) -> None:
        self._name, self._delay, self.cheaper = name, delay, cheaper
        self._began = self.stage_began = time.monotonic()
        self._next_drawing = self._began + delay
        self._bar: Any = None
        self.done, self.end = 0.0, 1.0
        """`end` is what `done` will be after the innermost part."""
        self.forecast = self.later = 0.0
        """The seconds that this stage should take, and the later ones; zero if unknown."""
        self.notes: dict[str, str] = {}

    def refresh(self) -> None:
        if time.monotonic() >= self._next_drawing:
            self._draw(self._time_left())

    def foresee(self) -> None:
        """Show the bar at once, if a new forecast is for a long wait."""
        if (left := self._time_left()) > 2 * self._delay and self._bar is None:
            self._draw(left)
        self._advise(left)

    def close(self, succeeded: bool) -> None:
        if self._bar is None:
            return
        self._bar.leave = time.monotonic() - self._began > tuning.progress_delay
        if succeeded:
            self._draw(0.0)
        self._bar.close()

    def _time_left(self) -> float:
        """The estimate in seconds, or NaN if there is none."""
        spent = time.monotonic() - self.stage_began
        if self.done > 0 and spent >= min(_WARM_UP, self.forecast):
            return spent * (1 - self.done) / self.done + self.later
        return max(self.forecast - spent, 0) + self.later or math.nan

    def _draw(self, left: float) -> None:
        # Imported late, because tqdm.auto probes for a notebook and may warn about it.
        from tqdm.auto import tqdm

        self._advise(left)
        spent = time.monotonic() - self._began
        clock, share = tqdm.format_interval(spent), 0.0
        if not math.isnan(left):
            clock = f"{clock}<{tqdm.format_interval(left)}"
            share = spent / (spent + left) if left else 1
        status = ", ".join([clock, *(f"{name} {text}" for name, text in self.notes.items())])
        layout = ("{desc}: " if math.isnan(left) else "{l_bar}{bar}| ") + f"[{status}]"
        if self._bar is None:
            self._bar = tqdm(desc=self._name, total=1, initial=share, bar_format=layout)
        else:
            self._bar.n, self._bar.bar_format = share, layout
            self._bar.refresh()
        self._next_drawing = time.monotonic() + _REDRAW

    def _advise(self, left: float) -> None:
        if self.cheaper and left > tuning.advice_seconds:
            from tqdm.auto import tqdm

            message = f"{self._name} will take about {duration(left)}. {self.cheaper}"
            tqdm.write(f"o2grad: {message}", sys.stderr)
            self.cheaper = ""


_read: ContextVar[_Read | None] = ContextVar("read", default=None)


@contextmanager
def reading(name: str, shown: bool | None, cheaper: str = "") -> Iterator[None]:
    """Give the block a bar called `name`, unless it is part of a read that has one.

    If `shown` is `None`, the bar appears only for a slow read. `cheaper` is printed as soon as the
    read is seen to take minutes.
    """
    if shown is False or _read.get() is not None:
        yield
        return
    token = _read.set(read := _Read(name, 0 if shown else tuning.progress_delay, cheaper))
    succeeded = False
    try:
        read.refresh()
        yield
        succeeded = True
    finally:
        _read.reset(token)
        read.close(succeeded)


class Reader(Protocol):
    """An object whose methods are reads."""

    def _shows_progress(self) -> bool | None: ...


R = TypeVar("R", bound=Reader)


def read(
    cheaper: str = "", name: str = ""
) -> Callable[[Callable[Concatenate[R, P], T]], Callable[Concatenate[R, P], T]]:
    """A decorator that runs a method within `reading`, by default under the method's name."""

    def decorate(method: Callable[Concatenate[R, P], T]) -> Callable[Concatenate[R, P], T]:
        @wraps(method)
        def with_bar(self: R, /, *args: P.args, **kwargs: P.kwargs) -> T:
            with reading(name or f"{method.__name__}()", self._shows_progress(), cheaper):
                return method(self, *args, **kwargs)

        return with_bar

    return decorate


def refresh() -> None:
    """Draw the bar, if that is due."""
    if (read := _read.get()) is not None:
        read.refresh()


def note(name: str, text: str) -> None:
    """Show `text` after `name` beside the bar, until another text takes its place."""
    if (read := _read.get()) is not None:
        read.notes[name] = text
        read.refresh()


def drop_advice() -> None:
    """Name no cheaper read, since the running one is that already."""
    if (read := _read.get()) is not None:
        read.cheaper = ""


def part(share: float) -> AbstractContextManager[None]:
    """The block does this `share` of what is left of the enclosing part."""
    return nullcontext() if (read := _read.get()) is None else _part(read, share)


def aside() -> AbstractContextManager[None]:
    """The block does not move the bar: it prepares the read, or its length is not known."""
    return part(0)


def track(items: Iterable[T], costs: Sequence[float] | None = None) -> Iterable[T]:
    """`items`, each with a `part` in proportion to its cost; by default, all alike."""
    if (read := _read.get()) is None or read.end <= read.done:
        return items
    items = list(items)
    return _tracked(read, items, costs or [1] * len(items))


def expect(cost: float, dtype: torch.dtype, device: torch.device) -> None:
    """Forecast the rest of the innermost part, as work of this `cost` on such tensors."""
    if (read := _read.get()) is not None and read.end > read.done:
        seconds, spent = pace.seconds(cost, dtype, device), time.monotonic() - read.stage_began
        read.forecast = spent + seconds * (1 - read.done) / (read.end - read.done)
        read.foresee()


@contextmanager
def before(cost: float, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """The block is a stage of its own, and is followed by work of this `cost` on such tensors."""
    if (read := _read.get()) is None or read.end < 1:
        yield
        return
    seconds = pace.seconds(cost, dtype, device)
    read.forecast, read.later = max(read.forecast - seconds, 0), read.later + seconds
    read.foresee()
    yield
    read.forecast, read.later = seconds, read.later - seconds
    read.done, read.stage_began = 0.0, time.monotonic()
    read.notes.clear()
    read.refresh()


def duration(seconds: float) -> str:
    """A time in the unit that suits it, to two digits."""
    units = {"days": 86400, "hours": 3600, "minutes": 60}
    unit = next((name for name, size in units.items() if seconds >= 2 * size), "seconds")
    return f"{two_digits(seconds / units.get(unit, 1))} {unit}"


def two_digits(number: float) -> str:
    """A number rounded to two significant digits, without an exponent."""
    return f"{float(f'{number:.2g}'):,.4f}".rstrip("0").rstrip(".")


@contextmanager
def _part(read: _Read, share: float) -> Iterator[None]:
    outer = read.end
    read.end = end = outer if share >= 1 else read.done + share * (outer - read.done)
    try:
        yield
    finally:
        read.end = outer
    read.done = end
    if not end and not read.forecast:  # The time for preparing says nothing of the pace.
        read.stage_began = time.monotonic()
    read.refresh()


def _tracked(read: _Read, items: list[T], costs: Sequence[float]) -> Iterator[T]:
    left = sum(costs)
    for item, cost in zip(items, costs, strict=True):
        with _part(read, cost / left if left > 0 else 0):
            yield item
        left -= cost

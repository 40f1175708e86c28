"""The progress bars of a read, which count seeds or batches."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from o2grad.tuning import tuning


class Progress:
    """A tqdm bar whose total may grow. Without a `bar` it shows nothing."""

    def __init__(self, bar: Any = None) -> None:
        self._bar = bar

    def extend(self, count: int) -> None:
        if self._bar is not None:
            self._bar.total += count
            self._bar.refresh()

    def advance(self, count: int) -> None:
        if self._bar is not None:
            self._bar.update(count)


def seed_bar(shown: bool) -> AbstractContextManager[Progress]:
    """The bar of a read of entries, whose total grows as each tape is planned."""
    return _bar(shown, total=0, unit="seed")


def batch_bar(shown: bool | None, total: int | None) -> AbstractContextManager[Progress]:
    """The bar of one pass over a loader. If `shown` is `None`, only a slow pass shows it."""
    delay = tuning.progress_delay if shown is None else 0
    # An iterative method makes many passes, so each bar is cleared when it is done.
    return _bar(shown is not False, total=total, unit="batch", delay=delay, leave=False)


@contextmanager
def _bar(shown: bool, **options: Any) -> Iterator[Progress]:
    if not shown:
        yield Progress()
        return
    # Imported late, because tqdm.auto probes for a notebook and may warn about it.
    from tqdm.auto import tqdm

    with tqdm(desc="Hessian", **options) as bar:
        yield Progress(bar)

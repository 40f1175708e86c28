"""The progress bar of a read, which counts seeds."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Progress:
    def __init__(self, bar: Any = None) -> None:
        self._bar = bar

    def extend(self, seeds: int) -> None:
        if self._bar is not None:
            self._bar.total += seeds
            self._bar.refresh()

    def advance(self, seeds: int) -> None:
        if self._bar is not None:
            self._bar.update(seeds)


@contextmanager
def progress_bar(shown: bool) -> Iterator[Progress]:
    if not shown:
        yield Progress()
        return
    # Imported late, because tqdm.auto probes for a notebook and may warn about it.
    from tqdm.auto import tqdm

    with tqdm(total=0, desc="Hessian", unit="seed") as bar:
        yield Progress(bar)

"""Values that are kept from one read to the next, and give way when their memory is needed."""

from typing import Any, Generic, TypeVar
from weakref import WeakSet

T = TypeVar("T")


class Shelf(Generic[T]):
    """The first values of a sequence that each read goes through in order.

    It drops the last ones first. Dropping the least recently used would drop each value just before
    its next use.
    """

    def __init__(self) -> None:
        self._values: list[T] = []
        self._sizes: list[int] = []
        self.nbytes = 0
        _shelves.add(self)

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: int) -> T:
        return self._values[index]

    def append(self, value: T, nbytes: int) -> None:
        self._values.append(value)
        self._sizes.append(nbytes)
        self.nbytes += nbytes

    def resize(self, index: int, nbytes: int) -> None:
        """Note that the value at `index` now takes `nbytes`."""
        self.nbytes += nbytes - self._sizes[index]
        self._sizes[index] = nbytes

    def truncate(self, length: int) -> None:
        """Keep only the first `length` values."""
        self.nbytes -= sum(self._sizes[length:])
        del self._values[length:], self._sizes[length:]

    def shrink(self, room: float) -> None:
        """Drop values until the rest take at most `room` bytes."""
        while self._values and self.nbytes > room:
            self.truncate(len(self) - 1)


_shelves: WeakSet[Shelf[Any]] = WeakSet()


def clear_shelves_for(missing: float) -> bool:
    """Empty all shelves of the process if they hold the `missing` bytes, and say whether."""
    shelves = list(_shelves)
    if sum(shelf.nbytes for shelf in shelves) < missing:
        return False
    for shelf in shelves:
        shelf.truncate(0)
    return True

"""Memory for large results on Linux, where first touching it is a third of a dense read.

Huge pages make that first touch several times cheaper than `torch.empty` does, and reusing the
pages of a dropped result avoids it altogether.
"""

import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

SUPPORTED = hasattr(mmap, "MADV_HUGEPAGE") and hasattr(mmap, "MADV_FREE")


class PagePool:
    """Keeps the pages of the last result that the user dropped, for the next one of that size.

    A model shares one pool with its Hessians, and the pages go when those do. While the pages
    wait, the kernel is free to take them back.
    """

    def __init__(self) -> None:
        self._spare: deque[mmap.mmap] = deque(maxlen=1)

    def __reduce__(self) -> tuple[type["PagePool"], tuple[()]]:
        """A copy of a Hessian starts with an empty pool, since a mapping cannot be copied."""
        return PagePool, ()

    def fresh(self, count: int) -> Tensor:
        """`count` zero bytes."""
        region = mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):
            region.madvise(mmap.MADV_HUGEPAGE)
        return self._lend(region)

    def reuse(self, count: int) -> Tensor | None:
        """`count` bytes of any content, if exactly that many wait. Any others are released."""
        try:
            region = self._spare.pop()
        except IndexError:
            return None
        return self._lend(region) if len(region) == count else None

    def release(self) -> None:
        self._spare.clear()

    def _lend(self, region: mmap.mmap) -> Tensor:
        # The array lives for as long as any view of the tensor does.
        array = np.frombuffer(region, np.uint8)
        weakref.finalize(array, _take_back, weakref.ref(self._spare), region).atexit = False
        return torch.from_numpy(array)


def _take_back(pool: weakref.ref[deque[mmap.mmap]], region: mmap.mmap) -> None:
    if (spare := pool()) is not None:
        with suppress(OSError):
            region.madvise(mmap.MADV_FREE)
            spare.append(region)

"""Memory for large results on Linux, where first touching it is a third of a dense read.

Huge pages make that first touch several times cheaper than `torch.empty` does. The pages of the
last result that the user dropped serve the next one of its size, which avoids it altogether.
While they wait, the kernel is free to take them back.
"""

import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

SUPPORTED = hasattr(mmap, "MADV_HUGEPAGE") and hasattr(mmap, "MADV_FREE")

_spare: deque[mmap.mmap] = deque(maxlen=1)


def fresh(count: int) -> Tensor:
    """`count` zero bytes."""
    region = mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return _lend(region)


def reuse(count: int) -> Tensor | None:
    """`count` bytes of any content, if that many are waiting. Any others are released."""
    try:
        region = _spare.pop()
    except IndexError:
        return None
    return _lend(region) if len(region) == count else None


def release() -> None:
    _spare.clear()


def _lend(region: mmap.mmap) -> Tensor:
    array = np.frombuffer(region, np.uint8)
    weakref.finalize(array, _take_back, region).atexit = False
    return torch.from_numpy(array)


def _take_back(region: mmap.mmap) -> None:
    with suppress(OSError):
        region.madvise(mmap.MADV_FREE)
        _spare.append(region)

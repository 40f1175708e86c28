"""Steering glibc's heap, which decides what temporaries cost in time and in resident memory."""

import ctypes
import mmap
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

_STATM = Path("/proc/self/statm")


@cache
def keep_temporaries_mapped() -> None:
    """Stop glibc from returning each temporary to the system, to be page-faulted in again.

    glibc raises its threshold for doing so to the size of the largest block that the process has
    freed, up to 32 MiB. So this frees one such block, once. It sets no option, and overrides none
    that the program has set. The block is never touched, and takes no memory.
    """
    np.empty(31 * 2**20, np.uint8)


class HeapTrimmer:
    """Returns the heap's gaps to the system each time the process has grown by `slack` bytes.

    Aligned blocks leave so many gaps that the heap would grow to several times what is in use.
    """

    def __init__(self, slack: float) -> None:
        self._slack, self._level = slack, 0

    def __call__(self) -> None:
        if (trim := _malloc_trim()) and _resident() > self._level + self._slack:
            trim(0)
            self._level = _resident()


@cache
def _malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if _STATM.exists() else None


def _resident() -> int:
    return int(_STATM.read_bytes().split()[1]) * mmap.PAGESIZE

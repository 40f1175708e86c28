"""Counting the bytes of tensors."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from o2grad import internals


class Meter(internals.OperatorMode):
    """Follows the memory that operators allocate in its block. Their scratch space is not seen."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages([*args, *(kwargs or {}).values()])
        for storage in _storages([result]) - given:
            self.live += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes()).atexit = False
        self.peak = max(self.peak, self.live)
        return result

    def _free(self, count: int) -> None:
        self.live -= count


def bytes_held(holders: Iterable[Any]) -> int:
    """Of the tensors in these objects, in their containers, and in our own objects among those."""
    tensors, seen, queue = [], set(), list(holders)
    for item in queue:
        if isinstance(item, Tensor):
            tensors.append(item)
        elif id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, dict | list | tuple):
                queue += item.values() if isinstance(item, dict) else item
            elif type(item).__module__.startswith("o2grad."):
                queue += getattr(item, "__dict__", {}).values()
    return sum(storage.nbytes() for storage in _storages(tensors))


def _storages(values: Iterable[Any]) -> set[torch.UntypedStorage]:
    found: set[torch.UntypedStorage] = set()
    for value in values:
        if isinstance(value, list | tuple):
            found |= _storages(value)
        elif isinstance(value, Tensor) and value.layout == torch.strided:
            found.add(value.untyped_storage())
    return found

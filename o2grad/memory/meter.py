"""Counting the bytes of tensors: those that a block allocates, and those that objects hold."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from o2grad import internals
from o2grad.state.containers import find, is_ours


class Meter(internals.OperatorMode):
    """Counts the bytes of the tensors that operators return in its block: `live` now, and `peak`.

    It does not see the operators' scratch space. It calls `on_peak` with each new peak.
    """

    def __init__(self, on_peak: Callable[[int], None] = lambda peak: None) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._on_peak = on_peak

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages([*args, *(kwargs or {}).values()])
        for storage in _storages([result]) - given:
            self.live += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes()).atexit = False
        if self.live > self.peak:
            self.peak = self.live
            self._on_peak(self.peak)
        return result

    def _free(self, count: int) -> None:
        self.live -= count


def bytes_held(holders: Iterable[Any]) -> int:
    """The bytes of the tensors that `holders` reach through containers and o2grad's objects."""
    tensors = find(Tensor, list(holders), objects=is_ours, depth=16)
    return sum(storage.nbytes() for storage in _storages(tensors))


def _storages(values: Any) -> set[torch.UntypedStorage]:
    return {t.untyped_storage() for t in find(Tensor, values) if t.layout == torch.strided}

"""Tensors that a recomputation starts from, and where tensors lie in their memory."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from o2grad import internals
from o2grad.errors import O2Error

_ALIGNMENT = 64


class StorageView(NamedTuple):
    """Where a tensor lies in its storage. The `offset` and `strides` count entries of `dtype`."""

    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> "StorageView":
        return StorageView(
            tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride()
        )

    def on(self, storage: UntypedStorage) -> Tensor:
        """A tensor that lies in `storage` in this way."""
        blank = torch.empty(0, dtype=self.dtype, device=storage.device)
        return blank.set_(storage, self.offset, self.shape, self.strides)

    def span(self) -> tuple[int, int]:
        """The first byte that it covers, and the one past the last."""
        reach = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return self.offset * self.dtype.itemsize, (self.offset + reach + 1) * self.dtype.itemsize


def is_plain(tensor: Tensor) -> bool:
    """Whether a `StorageView` and the storage are enough to rebuild the tensor."""
    return internals.has_own_memory(tensor) and not (tensor.is_conj() or tensor.is_neg())


class CallOperand:
    """Stands for a tensor among the arguments of a recorded call."""

    __slots__ = ()


class HeldTensor(CallOperand):
    """A tensor that is kept without its history, with a check that nothing has overwritten it."""

    __slots__ = ("__weakref__", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.take(tensor)

    def take(self, tensor: Tensor) -> None:
        """Hold `tensor` from now on, as it is at present."""
        self.tensor = internals.alias(tensor)
        self.version = self._writes()

    def is_intact(self) -> bool:
        return self._writes() == self.version

    def get(self) -> Tensor:
        """The tensor. It raises if that has been overwritten."""
        if not self.is_intact():
            raise O2Error(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation. A recomputed module needs its inputs, parameters and saved "
                "activations unchanged until backward(). Change a clone(), or do so afterwards."
            )
        return self.tensor

    def _writes(self) -> int:
        return 0 if self.tensor.is_inference() else internals.version(self.tensor)


def by_storage(holders: Iterable[HeldTensor]) -> dict[UntypedStorage | None, list[HeldTensor]]:
    """The intact holders, grouped by storage; under `None` if the tensor is empty or not plain."""
    groups: dict[UntypedStorage | None, list[HeldTensor]] = {}
    for held in holders:
        if held.is_intact():
            plain = is_plain(held.tensor) and held.tensor.numel()
            groups.setdefault(held.tensor.untyped_storage() if plain else None, []).append(held)
    return groups


def make_private(holders: Iterable[HeldTensor]) -> None:
    """Give the holders copies of their tensors, which nothing else can overwrite.

    The copies keep their strides and alignment, so kernels give the same bits, and tensors that
    shared memory still do.
    """
    for storage, group in by_storage(holders).items():
        if storage is None:
            for held in group:
                held.take(held.tensor.clone())
            continue
        views = [StorageView.of(held.tensor) for held in group]
        starts, stops = zip(*(view.span() for view in views), strict=True)
        start = min(starts) // _ALIGNMENT * _ALIGNMENT
        used = StorageView(torch.uint8, start, torch.Size([max(stops) - start]), (1,))
        copy = used.on(storage).clone().untyped_storage()
        for held, view in zip(group, views, strict=True):
            offset = view.offset - start // view.dtype.itemsize
            held.take(view._replace(offset=offset).on(copy))

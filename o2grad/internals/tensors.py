"""Version counters, views and memory."""

from collections.abc import Callable
from functools import cache
from operator import attrgetter

import torch
from torch import Tensor

from o2grad.internals.modes import unobserved

version: Callable[[Tensor], int] = attrgetter("_version")
"""How often a tensor has been changed in place, as far as autograd has seen."""
view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
"""The tensor that a view is of, or `None`."""


def sparse_indices(tensor: Tensor) -> Tensor:
    """The indices of a COO tensor as they are stored, whether it is coalesced or not."""
    return tensor._indices()


def set_version(tensor: Tensor, number: int) -> None:
    """Set the counter by which autograd notices changes in place."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


def _storage_users(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


@cache
def _users_of_a_lone_tensor() -> int:
    lone = torch.empty(1, device="cpu")
    return _storage_users(lone.untyped_storage())


def tensors_sharing(storage: torch.UntypedStorage) -> int:
    """How many tensors, views and NumPy arrays use this memory."""
    return _storage_users(storage) - _users_of_a_lone_tensor() + 1


def has_own_memory(tensor: Tensor) -> bool:
    """Whether the tensor is a strided view of one storage, which its operators work on."""
    return (
        torch._C._has_storage(tensor)
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
    )


def alias(tensor: Tensor) -> Tensor:
    """`detach`, which shares the version counter even if an `OperatorMode` calls it."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        if not has_own_memory(tensor):
            return tensor.detach()
        with unobserved():
            return tensor.detach()


def set_memory(tensor: Tensor, source: Tensor | None) -> None:
    """Point `tensor` at the memory of `source`, or at none, and keep its version counter."""
    with unobserved():
        tensor.data = tensor.new_empty(0) if source is None else source

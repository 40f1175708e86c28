"""Every private PyTorch name that o2grad uses. `tests/test_internals.py` pins each one."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _python_dispatch, _pytree

Node = Any
"""A `torch.autograd.graph.Node`, whose attributes differ from one operator to the next."""


# Nested containers, among them those that libraries register, such as Hugging Face's outputs.
tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
tree_map = _pytree.tree_map


class OperatorMode(_python_dispatch.TorchDispatchMode):
    """Sees each operator below autograd and autocast, in `__torch_dispatch__`."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first call would import the compiler, which takes seconds.


class ValueType(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def output_types(node: Node) -> list[ValueType]:
    """The types of the outputs of the forward operation behind `node`."""
    return [ValueType(tuple(m.shape), m.dtype, m.device) for m in node._input_metadata]


def birth(node: Node) -> int:
    """A number that grows with each node that a thread makes."""
    return int(node._sequence_nr())


def saved(node: Node, name: str) -> Any:
    """An argument or result that the forward operation stored for its backward."""
    return _signed(getattr(node, "_saved_" + name))


def _signed(value: Any) -> Any:
    # Negative axes and indices come back as unsigned 64-bit integers.
    if type(value) is tuple:
        return tuple(map(_signed, value))
    return value - 2**64 if type(value) is int and value >= 2**63 else value


@cache
def saved_names(kind: type) -> tuple[tuple[str, str], ...]:
    """For each tensor that such a node saves, the attributes of its slot and of its value."""
    raw = [name for name in dir(kind) if name.startswith("_raw_saved_")]
    public = issubclass(kind, torch.autograd.function.BackwardCFunction)
    return tuple((name, "saved_tensors" if public else name.removeprefix("_raw")) for name in raw)


def saved_slots(node: Node) -> Iterator[tuple[Any, Tensor | None]]:
    """The node's stored tensors as ``(SavedTensor, value)``.

    The value is `None` where hooks hold it, since unpacking may then run a recomputation.
    Tensors that autograd has freed, or has seen overwritten, are left for it to report.
    """
    for raw_name, name in saved_names(node.__class__):
        try:
            raw = getattr(node, raw_name)
            if type(raw) is not tuple:
                if raw.unpack_hook is not None:
                    yield raw, None
                elif (value := getattr(node, name)) is not None:
                    yield raw, value
            elif hooked := [slot for slot in raw if slot.unpack_hook is not None]:
                yield from ((slot, None) for slot in hooked)
            else:
                pairs = zip(raw, getattr(node, name), strict=True)
                yield from (pair for pair in pairs if pair[1] is not None)
        except RuntimeError:
            continue


def version(tensor: Tensor) -> int:
    return tensor._version


def set_version(tensor: Tensor, number: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


def sequence_number(node: Node | None = None) -> int:
    """When `node` was made, by a count of this thread's nodes; by default, the count so far."""
    return torch._C._autograd._get_sequence_nr() if node is None else node._sequence_nr()


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def plain_tensors() -> AbstractContextManager[Any]:
    """A context in which tensor subclasses behave as plain tensors."""
    context: AbstractContextManager[Any] = torch._C.DisableTorchFunctionSubclass()
    return context


def is_python(node: Node) -> bool:
    """Whether `node` belongs to a custom `torch.autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def run_node(node: Node, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Run one node's backward outside the engine, so that none of the user's hooks fire.

    The results follow `node.next_functions`, and may still be broadcast.
    """
    if not is_python(node):
        results = node(*gradients)
        return list(results) if isinstance(results, tuple) else [results]
    filled = [
        torch.zeros(kind.shape, dtype=kind.dtype, device=kind.device) if given is None else given
        for given, kind in zip(gradients, output_types(node), strict=True)
    ]
    results = node.apply(*filled)
    results = results if isinstance(results, tuple) else (results,)
    needed = (result for result, need in zip(results, node.needs_input_grad, strict=False) if need)
    return [None if child is None else next(needed) for child, _ in node.next_functions]


@cache
def has_onednn_matmul() -> bool:
    available = torch.backends.mkldnn.is_available()
    return bool(available) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_matmul(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right`` for float32 matrices on the CPU, by oneDNN."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(
        left, right.T, None, "none", [], ""
    )
    return product


def _storage_users(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


@cache
def _users_of_a_lone_tensor() -> int:
    lone = torch.empty(1, device="cpu")
    return _storage_users(lone.untyped_storage())


def tensors_sharing(storage: torch.UntypedStorage) -> int:
    """How many tensors, views and NumPy arrays use this memory."""
    return _storage_users(storage) - _users_of_a_lone_tensor() + 1


def checkpoint_frames(node: Node) -> list[object]:
    """For each tensor that the node would recompute, the checkpoint that holds the inputs."""
    hooks = [slot.unpack_hook for slot, value in saved_slots(node) if value is None]
    cells = [cell for hook in hooks for cell in getattr(hook, "__closure__", None) or ()]
    return [c.cell_contents for c in cells if type(c.cell_contents).__name__ == "_CheckpointFrame"]


def free_checkpoint(frame: Any, spent: int) -> None:
    """Drop a checkpoint's inputs, if its `spent` tensors are all that it has left to recompute."""
    if sum(holder() is not None for holder in getattr(frame, "weak_holders", ())) == spent:
        vars(frame).clear()

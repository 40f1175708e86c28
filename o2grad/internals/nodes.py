"""Autograd's nodes, and what they saved."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from o2grad.errors import MissingNameError

Node = Any
"""A `torch.autograd.graph.Node`, whose attributes differ from one operator to the next."""


class ValueType(NamedTuple):
    """All that a graph knows of a tensor whose value it did not save."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def output_types(node: Node) -> list[ValueType]:
    """The types of the outputs of the forward operation behind `node`."""
    return [ValueType(tuple(m.shape), m.dtype, m.device) for m in node._input_metadata]


def saved(node: Node, name: str) -> Any:
    """An argument or result that the forward operation stored for its backward."""
    try:
        return _signed(getattr(node, "_saved_" + name))
    except AttributeError:
        raise MissingNameError(f"{type(node).__name__}._saved_{name}") from None


def takes_a_mean(node: Node) -> bool:
    """Whether the node is that of `mean`, or of a loss function with ``reduction="mean"``."""
    return getattr(node, "_saved_reduction", None) == 1 or type(node).__name__.startswith("Mean")


def _signed(value: Any) -> Any:
    # Negative axes and indices come back as unsigned 64-bit integers.
    if type(value) is tuple:
        return tuple(map(_signed, value))
    return value - 2**64 if type(value) is int and value >= 2**63 else value


SavedNames = tuple[tuple[str, str], ...]
"""For each tensor that a node saves, the attributes of its `SavedTensor` and of its value."""


@cache
def saved_names(family: type, without: tuple[str, ...] = ()) -> SavedNames:
    """The `SavedNames` of a class of nodes, `without` some names such as ``"result1"``."""
    raw = [name for name in dir(family) if name.startswith("_raw_saved_")]
    raw = [name for name in raw if name.removeprefix("_raw_saved_") not in without]
    public = issubclass(family, torch.autograd.function.BackwardCFunction)
    return tuple((name, "saved_tensors" if public else name.removeprefix("_raw")) for name in raw)


def saved_tensors(node: Node, names: SavedNames | None = None) -> list[tuple[Any, Tensor | None]]:
    """The node's stored tensors, or those in `names`, as ``(SavedTensor, value)``.

    The value is `None` where hooks hold it, since unpacking may then run a recomputation.
    Tensors that autograd has freed, or has seen overwritten, are left out for it to report.
    """
    found: list[tuple[Any, Tensor | None]] = []
    for raw_name, name in saved_names(node.__class__) if names is None else names:
        try:
            raw = getattr(node, raw_name)
            if type(raw) is not tuple:
                if raw.unpack_hook is not None:
                    found.append((raw, None))
                elif (value := getattr(node, name)) is not None:
                    found.append((raw, value))
            elif hooked := [(each, None) for each in raw if each.unpack_hook is not None]:
                found += hooked
            else:
                pairs = zip(raw, getattr(node, name), strict=True)
                found += [pair for pair in pairs if pair[1] is not None]
        except RuntimeError:
            continue
    return found


def unpack_hooks(node: Node) -> list[Any]:
    """The unpack hook of each of the node's stored tensors that has one."""
    hooks = []
    for raw_name, _ in saved_names(node.__class__):
        try:
            raw = getattr(node, raw_name)
        except RuntimeError:  # Autograd has freed them, and will report that.
            continue
        hooks += [each.unpack_hook for each in raw] if type(raw) is tuple else [raw.unpack_hook]
    return [hook for hook in hooks if hook is not None]


def lost_tensors(node: Node) -> Literal["freed", "overwritten"] | None:
    """Why autograd would refuse to give out one of the node's stored tensors, if it would."""
    for raw_name, name in saved_names(node.__class__):
        held: list[Any] = []
        try:
            raw = getattr(node, raw_name)
            held += raw if type(raw) is tuple else [raw]
            if all(each.unpack_hook is None for each in held):
                getattr(node, name)
        except RuntimeError:
            return "overwritten" if any(each.data is not None for each in held) else "freed"
    return None


def saved_values(node: Node) -> list[Tensor]:
    """The node's stored tensors, unpacked."""
    found = [getattr(node, name) for _, name in saved_names(node.__class__)]
    flat = (item for value in found for item in (value if type(value) is tuple else [value]))
    return [value for value in flat if value is not None]


def sequence_number(node: Node | None = None) -> int:
    """How many nodes this thread had made before `node`; without one, how many it has made.

    The nodes of leaves have the highest number.
    """
    return torch._C._autograd._get_sequence_nr() if node is None else node._sequence_nr()


def is_python(node: Node) -> bool:
    """Whether `node` belongs to a custom `torch.autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def function_class(node: Node) -> Any:
    """The custom `Function` that `node` belongs to, or `None`."""
    return node._forward_cls if is_python(node) else None


def is_once_differentiable(node: Node) -> bool:
    """Whether `node` belongs to a custom `Function` whose backward has that decorator."""
    backward = function_class(node).backward if is_python(node) else None
    return getattr(backward, "__code__", None) is _ONCE_DIFFERENTIABLE


_ONCE_DIFFERENTIABLE = torch.autograd.function.once_differentiable(lambda _: None).__code__


def run_node(node: Node, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Run one node's backward outside the engine, so that none of the user's hooks fire.

    The results follow `node.next_functions`, and may still be broadcast.
    """
    if not is_python(node):
        results = node(*gradients)
        return list(results) if isinstance(results, tuple) else [results]
    filled = [
        torch.zeros(value_type.shape, dtype=value_type.dtype, device=value_type.device)
        if given is None
        else given
        for given, value_type in zip(gradients, output_types(node), strict=True)
    ]
    results = node.apply(*filled)
    results = results if isinstance(results, tuple) else (results,)
    needed = (result for result, need in zip(results, node.needs_input_grad, strict=False) if need)
    return [None if child is None else next(needed) for child, _ in node.next_functions]


def checkpoint_frames(node: Node) -> list[object]:
    """For each tensor that the node would recompute, the checkpoint that holds the inputs."""
    cells = [
        cell for hook in unpack_hooks(node) for cell in getattr(hook, "__closure__", None) or ()
    ]
    return [c.cell_contents for c in cells if type(c.cell_contents).__name__ == "_CheckpointFrame"]


def checkpoint_size(frame: Any) -> int:
    """How many saved tensors a checkpoint still stands for."""
    return sum(holder() is not None for holder in getattr(frame, "weak_holders", ()))


def free_checkpoint(frame: Any) -> None:
    """Drop a checkpoint's inputs and its function, as autograd does after the last backward."""
    vars(frame).clear()


def output_count(node: Node) -> int:
    """How many outputs the forward operation behind `node` has."""
    return len(node._input_metadata)


def output_type(node: Node, number: int) -> ValueType:
    """One entry of `output_types`."""
    value_type = node._input_metadata[number]
    return ValueType(tuple(value_type.shape), value_type.dtype, value_type.device)


def fit_gradient(gradient: Tensor, node: Node, number: int) -> Tensor:
    """Sum and cast a gradient to the type of the node's output, as the engine would."""
    value_type = node._input_metadata[number]
    if list(gradient.shape) != (shape := value_type.shape):
        gradient = gradient.sum_to_size(shape)
    same = gradient.dtype == value_type.dtype and gradient.device == value_type.device
    return gradient if same else gradient.to(value_type.device, value_type.dtype)

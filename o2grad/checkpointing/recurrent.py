"""Running PyTorch's recurrent kernels a stretch of time at a time, so that cuts fit in between."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from o2grad import internals

_KERNELS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_SHORTEST_STRETCH = 4

State = list[Tensor]
"""``[h]`` or ``[h, c]``, each layers × batch × features."""


class AlongTime(TorchFunctionMode):
    """A mode in which each recurrent kernel runs as several calls, on stretches of the sequence."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _KERNELS and not kwargs and torch.is_grad_enabled():
            return _in_stretches(func, args)
        return func(*args, **(kwargs or {}))


def _in_stretches(kernel: Callable[..., Any], args: Sequence[Any]) -> Any:
    """``kernel(*args)``, by calls on stretches of steps × batch × features."""
    packed = not isinstance(args[3], bool)
    if packed:
        data, sizes, initial, weights, biased, layers, dropout, train, both_ways = args
        batch_first, batches = False, sizes.tolist()
    else:
        data, initial, weights, biased, layers, dropout, train, both_ways, batch_first = args
        data = data.transpose(0, 1) if batch_first else data
        batches = [data.shape[1]] * len(data)
    drops = bool(train and dropout and layers > 1)
    # An accelerator's kernel draws masks of its own, which no other call reproduces.
    if (
        len(batches) < 2 * _SHORTEST_STRETCH
        or not data.numel()
        or (drops and data.device.type != "cpu")
    ):
        return kernel(*args)
    shapes = _stretches(batches)

    def split(sequence: Tensor) -> list[Tensor]:
        parts = sequence.split([steps * (batch if packed else 1) for steps, batch in shapes])
        return [p.unflatten(0, s) if packed else p for p, s in zip(parts, shapes, strict=True)]

    def flat(parts: Iterable[Tensor]) -> Iterator[Tensor]:
        return (part.flatten(0, 1) if packed else part for part in parts)

    def run_cells(parts: list[Tensor], cells: slice, backwards: bool) -> Iterator[Tensor]:
        """Run some of the layers' directions over the stretches, yielding outputs as they come.

        The last state is appended to `finals`.
        """
        each = len(weights) // (layers * (1 + both_ways))
        own = weights[cells.start * each : cells.stop * each]
        options = (own, biased, cells.stop - cells.start, 0.0, train, False, False)
        state = [tensor[cells] for tensor in (initial if kernel is torch.lstm else [initial])]
        for part in parts[::-1] if backwards else parts:
            active = [tensor[:, : part.shape[1]].contiguous() for tensor in state]
            given = active if kernel is torch.lstm else active[0]
            output, *reached = kernel(part.flip(0) if backwards else part, given, *options)
            yield output.flip(0) if backwards else output
            state = [_updated(old, new) for old, new in zip(state, reached, strict=True)]
        finals.append(state)

    # Where it can, each stretch passes through all layers, so no layer's whole output exists.
    depth = 1 if both_ways or drops else layers
    parts: Iterable[Tensor] = split(data)
    finals: list[State] = []
    for layer in range(0, layers, depth):
        if drops and layer:
            parts = split(torch.dropout(torch.cat([*flat(parts)]), dropout, True))
        inputs, cell = list(parts), layer * (1 + both_ways)
        parts = run_cells(inputs, slice(cell, cell + depth), False)
        if both_ways:
            onward, back = list(parts), list(run_cells(inputs, slice(cell + 1, cell + 2), True))
            parts = _side_by_side(onward, back)
    output = _gather(flat(parts), len(data))
    states = (torch.cat(tensors) for tensors in zip(*finals, strict=True))
    return output.transpose(0, 1) if batch_first else output, *states


def _side_by_side(onward: list[Tensor], back: list[Tensor]) -> Iterator[Tensor]:
    """Join the two directions' outputs, emptying both lists. `back` is in reverse order."""
    while back:
        yield torch.cat([onward.pop(0), back.pop()], -1)


class _KnownResult(internals.OperatorMode):
    """Lets autograd record a call of `operator` whose result is already there."""

    def __init__(self, operator: Any, result: Tensor) -> None:
        super().__init__()
        self._operator, self._result = operator, result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._result if func is self._operator else func(*args, **(kwargs or {}))


def _gather(parts: Iterator[Tensor], length: int) -> Tensor:
    """`torch.cat` to this `length`, but each part is freed before the next is computed.

    The values are copied without a graph. Autograd then records a `cat` of placeholders.
    """
    placeholders: list[Tensor] = []
    for part in parts:
        with torch.no_grad():
            if not placeholders:
                whole, done = part.new_empty(length, *part.shape[1:]), 0
            whole[done : (done := done + len(part))] = part
            placeholder = part.new_empty_strided(part.shape, [0] * part.dim())
        with _KnownResult(torch.ops.aten.clone.default, placeholder):
            placeholders.append(part.clone())
    with _KnownResult(torch.ops.aten.cat.default, whole):
        return torch.cat(placeholders)


def _stretches(batches: list[int]) -> list[tuple[int, int]]:
    """The steps and the batch size of each stretch. No packed sequence ends inside one."""
    longest = max(_SHORTEST_STRETCH, math.isqrt(len(batches)) // 3)
    runs = [(len(list(run)), batch) for batch, run in itertools.groupby(batches)]
    return [
        (min(longest, steps - done), batch)
        for steps, batch in runs
        for done in range(0, steps, longest)
    ]


def _updated(old: Tensor, new: Tensor) -> Tensor:
    """The `new` state, filled up with the `old` one for the packed sequences that have ended."""
    active = new.shape[1]
    return new if active == old.shape[1] else torch.cat([new, old[:, active:].to(new.dtype)], 1)

"""Telling a harmless infinite slope from a singularity.

An entry is *steep* if an operation's slope by it is not finite, as at the zeros in
``relu(x).sqrt()``. Operations take such a slope as zero. That is exact if no parameter moves the
entry, because a mask or a dead unit lies between them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from o2grad.backprop.sweep import connect
from o2grad.operations.node_view import Instruction, Slot


def first_singularity(instructions: Sequence[Instruction]) -> int | None:
    """The index of the first bound instruction with a steep entry that a parameter moves."""
    steep = [index for index, each in enumerate(instructions) if each.operation.steep]
    if not (steep and _moves(instructions, steep)):
        return None
    return next((index for index in steep if _moves(instructions, [index])), steep[0])


def _moves(instructions: Sequence[Instruction], steep: list[int]) -> bool:
    """Whether the steep entries of these instructions depend on any parameter."""
    marked: dict[Slot | None, Tensor] = {}
    starts = set(steep)
    for index in range(max(steep), -1, -1):
        operation, inputs, outputs = instruction = instructions[index]
        given = [marked.pop(slot, None) for slot in outputs]
        found = [*zip(inputs, _sources(instruction, given), strict=False)]
        if index in starts:
            found += zip(inputs, operation.steep, strict=True)
        for slot, entries in found:
            if slot is not None and entries is not None and entries.any():
                marked[slot] = marked.get(slot, 0) + entries
    return bool(marked)  # No instruction computes what is left, so it belongs to parameters.


def _sources(instruction: Instruction, marked: list[Tensor | None]) -> list[Tensor | None]:
    """The entries of the inputs on which the `marked` entries of the outputs depend.

    Marks are seeded tensors that are not zero at those entries.
    """
    operation, inputs, _ = instruction
    if all(entries is None for entries in marked):
        return []
    # A smooth function can be level at one point, as x² is. Only a NaN passes such a zero slope.
    is_linear = operation.linear_unless_curved and not connect(*instruction).curved
    cotangents = [None if m is None else _cotangent(m, is_linear) for m in marked]
    pulled = operation.pull(cotangents, [None] * len(inputs), [s is not None for s in inputs])
    return [None if each is None else (each != 0).to(each.dtype) for each in pulled]


def _cotangent(marked: Tensor, is_linear: bool) -> Tensor:
    """NaN at the marked entries, or for a linear map noise, which cancels only if all else does."""
    if not is_linear:
        return marked.masked_fill(marked != 0, torch.nan)
    generator = torch.Generator(marked.device).manual_seed(0)
    return torch.empty_like(marked).uniform_(1, 2, generator=generator) * marked

"""The tape of a Fisher matrix: the net without its curvature, and outer products at its end."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from o2grad.backprop.tape import Tape
from o2grad.blocks.loss_terms import Layouts
from o2grad.linalg.contract import BatchLayout
from o2grad.operations.layer import Layer
from o2grad.operations.node_view import Instruction, Slot
from o2grad.operations.operation import Operation, Seeded, Shape


class OuterProducts(Operation):
    """A scalar without a slope, whose curvature is ``Σ u uᵀ`` over each sample's own `vectors`.

    For each input, they are seeded values in which the samples lie as its layout says.
    """

    curved = True

    def __init__(self, vectors: Sequence[Tensor], layouts: Sequence[BatchLayout]) -> None:
        self._shapes: list[Shape] = [tuple(each.shape[1:]) for each in vectors]
        self._layouts = layouts
        self._vectors = [_by_sample(*pair) for pair in zip(vectors, layouts, strict=True)]
        if layouts and all(layout.outer == 1 for layout in layouts):
            self.independent_parts = layouts[0].number
        self.extra_flops = 4 * sum(each.numel() for each in vectors)

    def push(self, tangents: Seeded) -> Seeded:
        return [None]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        inputs = zip(tangents, self._layouts, self._vectors, strict=True)
        terms = [_by_sample(t, layout) @ u.mT for t, layout, u in inputs if t is not None]
        results: list[Tensor | None] = [None] * len(wanted)
        for index, u in enumerate(self._vectors):
            if terms and wanted[index]:
                product = torch.stack([term.to(u) for term in terms]).sum(0) @ u
                split = product.unflatten(2, (self._layouts[index].outer, -1))
                results[index] = split.permute(1, 2, 0, 3).reshape(-1, *self._shapes[index])
        return results


def _by_sample(seeded: Tensor, layout: BatchLayout) -> Tensor:
    """A seeded value as ``[sample, seed, entry]``."""
    return seeded.reshape(len(seeded), *layout).permute(2, 0, 1, 3).flatten(2)


def fisher_tape(tape: Tape, vectors: Mapping[Slot, Tensor], layouts: Layouts) -> Tape:
    """The tape of ``Σ Jᵀ u uᵀ J``, over each sample's `vectors` `u` at some slots."""
    instructions = [
        each._replace(operation=each.operation.linearised()) if each.operation.curved else each
        for each in tape.instructions
    ]
    calls = []
    for call in tape.calls:
        layer = instructions[call.instruction].operation
        assert isinstance(layer, Layer)
        calls.append(call._replace(layer=layer))
    _, dtype, device = scalar = tape.types[tape.roots[0]]._replace(shape=())
    extended, root = tape.with_slot(scalar)
    operation = OuterProducts(list(vectors.values()), [layouts[slot] for slot in vectors])
    instructions.append(Instruction(operation, tuple(vectors), (root,)))
    return replace(
        extended,
        instructions=tuple(instructions),
        calls=tuple(calls),
        roots=(root,),
        root_deltas=(torch.ones(1, dtype=dtype, device=device),),
        predictions=frozenset(vectors) or tape.predictions,
        derived_from=tape.origin,
    )

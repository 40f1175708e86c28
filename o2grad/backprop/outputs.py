"""The Hessian by the outputs of a layer's calls."""

from collections.abc import Hashable

import torch
from torch import Tensor

from o2grad.backprop.assemble import require_finite
from o2grad.backprop.sweep import Reach, Sweep, wire
from o2grad.backprop.tape import Tape
from o2grad.linalg.tiles import length, spans
from o2grad.modules.signatures import Signature
from o2grad.rules.step import Slot


def find_calls(tape: Tape, signature: Signature) -> dict[Slot, Hashable]:
    """The outputs of a module's calls in order, each with a key that holds across tapes."""
    found = []
    for operation, inputs, outputs in tape.origin.instructions:
        if isinstance(operation, signature.families) and outputs[0] is not None:
            view = None if (slot := inputs[signature.role]) is None else tape.views.get(slot)
            if view and view.parameter == signature.parameter:
                found.append(outputs[0])
    found.sort(key=tape.births.__getitem__)
    return {
        slot: (tape.batch, n) if tape.batch else tape.births[slot] for n, slot in enumerate(found)
    }


def add_output_block(tape: Tape, places: dict[Slot, int], result: Tensor, scale: float) -> None:
    """Add the Hessian by the slots in `places`, whose rows and columns start there."""
    wires = wire(tape.instructions, places)
    for source, start in places.items():
        sweep = Sweep(tape, Reach(wires, [source]), (), places)
        shape, dtype, device = tape.types[source]
        for span in spans(0, tape.sizes[source], sweep.chunk()):
            seeds = torch.zeros(length(span), tape.sizes[source], dtype=dtype, device=device)
            seeds.diagonal(span.start).fill_(scale)
            cotangents = sweep.run({source: seeds.view(length(span), *shape)})[1]
            rows = result[start + span.start : start + span.stop]
            for target, column in places.items():
                if (found := cotangents.get(target)) is not None:
                    require_finite(found.sum())
                    block = rows[:, column : column + tape.sizes[target]]
                    block.add_(found.reshape(block.shape).to(block))

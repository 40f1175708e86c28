"""The Hessian by the outputs of a layer's calls."""

from collections.abc import Collection, Hashable, Iterator

import torch

from o2grad.backprop.sweep import Reach, Sweep, Values, activate
from o2grad.backprop.tape import Tape
from o2grad.linalg.tiles import length, spans
from o2grad.operations.layer import WEIGHT
from o2grad.operations.linear import Linear
from o2grad.operations.node_view import Slot
from o2grad.operations.signatures import Signature


def find_calls(tape: Tape, signature: Signature) -> dict[Slot, Hashable]:
    """The outputs of a module's calls in order, each with a key that holds across tapes."""
    found = []
    for operation, inputs, outputs in tape.origin.instructions:
        if isinstance(operation, signature.families) and outputs[0] is not None:
            view = None if (slot := inputs[signature.role]) is None else tape.views.get(slot)
            if view and view.parameter == signature.parameter:
                # A tied decoder multiplies by the same weight, but the other way round.
                by_weight = isinstance(operation, Linear) and signature.role == WEIGHT
                if not by_weight or operation.arrange(view.strides).is_contiguous():
                    found.append(outputs[0])
    found.sort(key=tape.sequence_numbers.__getitem__)
    return {
        slot: (tape.batch, n) if tape.batch else tape.sequence_numbers[slot]
        for n, slot in enumerate(found)
    }


def output_rows(
    tape: Tape, slots: Collection[Slot], source: Slot
) -> Iterator[tuple[slice, Values]]:
    """The rows of `source` in chunks, with their columns for each of the `slots`."""
    sweep = Sweep(tape, Reach(activate(tape.instructions, slots), [source]), (), slots)
    shape, dtype, device = tape.types[source]
    for span in spans(0, tape.sizes[source], sweep.chunk()):
        seeds = torch.zeros(length(span), tape.sizes[source], dtype=dtype, device=device)
        seeds.diagonal(span.start).fill_(1)
        yield span, sweep.run({source: seeds.view(length(span), *shape)})[1]

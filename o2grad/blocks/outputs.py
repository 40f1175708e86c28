"""The Hessian by the outputs of a module's calls, which `Hessian.output_block` returns."""

from collections.abc import Collection, Hashable, Iterator

import torch

from o2grad.backprop.sweep import Reach, Sweep, Values, activate
from o2grad.backprop.tape import LayerCall, Tape
from o2grad.linalg.tiles import length, spans
from o2grad.operations.layer import WEIGHT
from o2grad.operations.linear import Linear
from o2grad.operations.node_view import Slot
from o2grad.operations.signatures import Signature
from o2grad.timing import progress


def find_calls(tape: Tape, signature: Signature) -> dict[Slot, Hashable]:
    """The outputs of a module's calls in order, each with a key that is the same in every tape."""
    calls = [call for call in tape.origin.calls if _matches(call, signature)]
    calls.sort(key=lambda call: call.sequence_number)
    return {
        call.output: (tape.batch, index) if tape.batch else call.sequence_number
        for index, call in enumerate(calls)
    }


def _matches(call: LayerCall, signature: Signature) -> bool:
    by_weight = signature.role == WEIGHT
    part = call.weight if by_weight else call.bias
    if part is None or part.parameter != signature.parameter:
        return False
    # A tied decoder multiplies by the same weight, but the other way round.
    transposed = by_weight and isinstance(call.layer, Linear) and not part.is_row_major
    return isinstance(call.layer, signature.families) and not transposed


def output_rows(
    tape: Tape, slots: Collection[Slot], source: Slot
) -> Iterator[tuple[slice, Values]]:
    """The Hessian's rows for the entries of `source`, in chunks, with the columns of each slot."""
    sweep = Sweep(tape, Reach(activate(tape.instructions, slots), [source]), (), slots)
    shape, dtype, device = tape.types[source]
    for span in progress.track(spans(0, tape.sizes[source], sweep.chunk())):
        seeds = torch.zeros(length(span), tape.sizes[source], dtype=dtype, device=device)
        seeds.diagonal(span.start).fill_(1)
        yield span, sweep.run({source: seeds.view(length(span), *shape)})[1]

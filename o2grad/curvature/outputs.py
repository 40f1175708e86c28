"""`Hessian.output_block`: the Hessian by the outputs of all the calls of one layer."""

from collections.abc import Hashable
from dataclasses import replace

from torch import Tensor

from o2grad.backprop.entrywise import peel
from o2grad.backprop.tape import Tape
from o2grad.blocks.outputs import find_calls, output_rows
from o2grad.blocks.sinks import first_two
from o2grad.curvature.operator import Operator
from o2grad.errors import O2Error, require_finite
from o2grad.memory import allocation
from o2grad.memory.budget import DryRun
from o2grad.operations.node_view import Slot
from o2grad.operations.signatures import Signature
from o2grad.timing import progress


def output_block(operator: Operator, name: str) -> Tensor:
    """One pass gives each call of the layer `name` its rows, and a second one fills them."""
    layout = operator.layout
    if operator.ranks.size > 1:
        raise O2Error("Each rank has outputs of its own. Take output_block() without a group.")
    if not isinstance(name, str) or (signature := layout.signatures.get(name)) is None:
        known = ", ".join(map(repr, list(layout.signatures)[:12])) or "none"
        raise O2Error(
            f"output_block() cannot tell the output of {name!r} in the graph. It takes a Linear, "
            "convolution, Embedding or normalisation layer with a trainable weight or bias of its "
            f"own, or a Sequential that ends in one. This model has: {known}."
        )

    def first_rows(tape: Tape) -> None:
        for source in (slots := _calls(tape, signature)):
            list(first_two(output_rows(tape, slots, source)))

    # Pieces would reorder the rows of a layer that runs twice, or whose first axis is time.
    dry_run = DryRun(
        ("outputs", name), first_rows, may_split=False, parameters=[signature.parameter]
    )
    # A call that several terms went through is one variable, and has its rows once.
    starts: dict[Hashable, int] = {}
    size = 0
    with progress.aside(), operator.tapes(dry_run) as tapes:
        for tape, _ in tapes:
            for slot, call in _calls(tape, signature).items():
                if call not in starts:
                    starts[call], size = size, size + tape.sizes[slot]
            what = f"The {size:,} × {size:,} Hessian by the output of {name!r}"
            count = size**2 * layout.dtype.itemsize
            allocation.require(count, layout.device, what, "Use fewer samples.")
            del tape
    if not starts:
        raise O2Error(f"The loss does not depend on a call of {name!r}. Name a layer that it uses.")
    result = operator.zeros(size, size)
    with operator.tapes(dry_run) as tapes:
        for tape, weight in tapes:
            calls = _calls(tape, signature).items()
            _add(result, tape, weight, {slot: starts[call] for slot, call in calls})
            del tape
    require_finite(result.sum())
    return result


def _calls(tape: Tape, signature: Signature) -> dict[Slot, Hashable]:
    """The layer's calls, also where its parameter is behind a preconditioner."""
    peeled = peel(tape.origin, [signature.parameter]).tape
    calls = find_calls(replace(peeled, derived_from=None), signature)
    # An output moves what the bias does, even where an input of zero hides the weight.
    tape.require_exact_by([c.bias.parameter for c in peeled.calls if c.bias and c.output in calls])
    return calls


def _add(result: Tensor, tape: Tape, weight: float, starts: dict[int, int]) -> None:
    """Add one tape's share. `starts` has the first row for the slot of each call's output."""
    for source, start in progress.track(starts.items()):
        for span, cotangents in output_rows(tape, starts, source):
            rows = result[start + span.start : start + span.stop]
            for target, column in starts.items():
                if (found := cotangents.get(target)) is not None:
                    block = rows[:, column : column + tape.sizes[target]]
                    block.add_(found.reshape(block.shape).to(block), alpha=weight)

"""`Hessian.output_block`, over all the calls that a layer's name stands for."""

from collections.abc import Hashable

from torch import Tensor

from o2grad.backprop.tape import Tape
from o2grad.blocks.outputs import find_calls, output_rows
from o2grad.blocks.sinks import first_steps
from o2grad.curvature.operator import Operator
from o2grad.errors import O2Error, require_finite
from o2grad.memory import allocation
from o2grad.memory.budget import DryRun


def output_block(operator: Operator, name: str) -> Tensor:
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
    # A call that several terms went through is one variable, and has its rows once.
    starts: dict[Hashable, int] = {}
    size = 0

    def place(tape: Tape, _: float) -> None:
        nonlocal size
        for slot, call in find_calls(tape, signature).items():
            if call not in starts:
                starts[call], size = size, size + tape.sizes[slot]
        what = f"The {size:,} × {size:,} Hessian by the output of {name!r}"
        allocation.require(
            size**2 * layout.dtype.itemsize, layout.device, what, "Use fewer samples."
        )

    def add(tape: Tape, scale: float) -> None:
        places = {slot: starts[call] for slot, call in find_calls(tape, signature).items()}
        for source, start in places.items():
            for span, cotangents in output_rows(tape, places, source):
                rows = result[start + span.start : start + span.stop]
                for target, column in places.items():
                    if (found := cotangents.get(target)) is not None:
                        block = rows[:, column : column + tape.sizes[target]]
                        block.add_(found.reshape(block.shape).to(block), alpha=scale)

    def rehearse(tape: Tape) -> None:
        for source in (slots := find_calls(tape, signature)):
            list(first_steps(output_rows(tape, slots, source)))

    # With the same work, both passes cut a loader's batches into the same pieces.
    dry_run = DryRun(("outputs", name), rehearse)
    operator.visit(place, dry_run)
    if not starts:
        raise O2Error(f"The loss does not depend on a call of {name!r}. Name a layer that it uses.")
    result = operator.zeros(size, size)
    operator.visit(add, dry_run)
    require_finite(result.sum())
    return result

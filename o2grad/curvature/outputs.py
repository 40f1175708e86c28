"""`Hessian.output_block`, over all the calls that a layer's name stands for."""

from collections.abc import Hashable

from torch import Tensor

from o2grad.backprop.outputs import add_output_block, find_calls
from o2grad.backprop.tape import Tape
from o2grad.curvature.operator import Operator
from o2grad.errors import O2Error
from o2grad.linalg import memory


def output_block(operator: Operator, name: str) -> Tensor:
    layout = operator.layout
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
        memory.require(size**2 * layout.dtype.itemsize, layout.device, what, "Use fewer samples.")

    def add(tape: Tape, scale: float) -> None:
        places = {slot: starts[call] for slot, call in find_calls(tape, signature).items()}
        add_output_block(tape, places, result, scale)

    operator.visit(place)
    if not starts:
        raise O2Error(f"The loss does not depend on a call of {name!r}. Name a layer that it uses.")
    result = operator.zeros(size, size)
    operator.visit(add)
    return result

"""Notes that the forward pass leaves on graph nodes, under these keys of `node.metadata`."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from o2grad.internals import Node
from o2grad.state.containers import find

WATCHERS = "o2grad.watchers"
"""On a loss: weak references to the watchers that asked for it."""
SPENT = "o2grad.spent"
"""On a loss after its backward: `None`, or a weak reference to the graph it was cut from."""
EXPOSED = "o2grad.exposed"
"""On the results of a model or a criterion: an `Exposed` for each such call."""
CRITERIA = "o2grad.criteria"
"""On the results of a criterion: a token for each such call, with its arguments that are leaves."""
PREDICTIONS = "o2grad.predictions"
"""On its arguments: that token, with the number of the node's output."""
CUSTOM = "o2grad.custom"
"""On the output of a custom layer: its `CustomCall`."""
KEEPERS = "o2grad.keepers"
"""On a node that cannot be sealed: weak references to the `OpaqueNodes` that keep its state."""
FINGERPRINT = "o2grad.witness"
"""On the same nodes: their `GradientFingerprint`."""
DETACHED = "o2grad.detached"
"""On a model's results: weak references to the modules whose detached results it was given."""
CALLS = "o2grad.calls"
"""On a model's results: for each forward pass, the `Call`s of some of its modules."""
ITERATIONS = "o2grad.iterations"
"""On a model's results and on losses: each spectral norm's `Iteration`, by its parameter's id."""
SCALED = "o2grad.scaled"
"""On a loss times a `GradScaler`'s factor: `True`, or `False` if only the values are equal."""
LIVE = "o2grad.live"
"""On a node whose backward with `create_graph` takes the replacement, if there is one."""
ONCE = "o2grad.once"
"""On a gradient that a `once_differentiable` function gave: the kind of that function's node."""
LISTENERS = "o2grad.listeners"
"""On a parameter's accumulator: its `Listeners`."""


class Exposed(NamedTuple):
    """What the user may change after a call: its tensors, and which parameters are frozen."""

    tensors: list[weakref.ref[Tensor]]
    frozen: list[Tensor]


def expose(results: Any, arguments: Any, parameters: Iterable[Tensor] = ()) -> None:
    outputs = find(Tensor, results)
    note = Exposed(
        [weakref.ref(tensor) for tensor in (*outputs, *find(Tensor, arguments))],
        [parameter for parameter in parameters if not parameter.requires_grad],
    )
    for output in outputs:
        if (node := output.grad_fn) is not None:
            notes(node).setdefault(EXPOSED, []).append(note)


def notes(node: Node) -> dict[str, Any]:
    return node.metadata

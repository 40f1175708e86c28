"""Notes that the forward pass leaves on graph nodes, under these keys of `node.metadata`."""

import weakref
from collections.abc import Iterable

from torch import Tensor

WATCHERS = "o2grad.watchers"
"""On a loss: weak references to the watchers that asked for it."""
EXPOSED = "o2grad.exposed"
"""Weak references to the inputs, outputs and targets that the user holds and may overwrite."""
CUSTOM = "o2grad.custom"
"""On the output of a custom layer: its `CustomCall`."""
SEAL = "o2grad.seal"
"""On a node that cannot be sealed: a weak reference to the `Seal` that holds its snapshot."""
WITNESS = "o2grad.witness"
"""On the same nodes: their `Witness`."""
LISTENERS = "o2grad.listeners"
"""On a parameter's accumulator: its `Listeners`."""


def expose(results: Iterable[Tensor], arguments: Iterable[Tensor]) -> None:
    results = list(results)
    references = [weakref.ref(tensor) for tensor in (*results, *arguments)]
    for result in results:
        if result.grad_fn is not None:
            result.grad_fn.metadata.setdefault(EXPOSED, []).append(references)  # type: ignore[attr-defined]

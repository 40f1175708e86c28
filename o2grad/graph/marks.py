"""Marks: what a training step notes on autograd's nodes, for a later read to find.

Each is an entry of `node.metadata`, so it lives exactly as long as its graph. These are the keys.
A mark must not refer to its own node or to a later tensor: Python cannot collect such a cycle.
"""

import weakref
from typing import Any, NamedTuple

from torch import Tensor

from o2grad.internals import Node

# On the results of a model or a criterion
EXPOSED = "o2grad.exposed"
"""An `Exposed` for each such call."""
CALLS = "o2grad.calls"
"""For each forward pass, the `ModuleCall`s by which an error names a layer."""
DETACHED = "o2grad.detached"
"""Weak references to the nets whose detached results the model was given."""
ITERATIONS = "o2grad.iterations"
"""Each spectral norm's `PowerIteration`, by the id of its parameter."""
CRITERIA = "o2grad.criteria"
"""A token for each call of a criterion, with those of its arguments that are leaves."""
PREDICTIONS = "o2grad.predictions"
"""On the other arguments of that call: the token, with the number of the node's output."""

# On losses
WATCHERS = "o2grad.watchers"
"""Weak references to the `Watcher`s of the models that watch it."""
HISTORY = "o2grad.history"
"""The `LossHistory` of a watched loss, or of a result of arithmetic on one."""
PRODUCED = "o2grad.produced"
"""If its backward may have bypassed the graph: a weak reference to the `ProducedGradients`."""
FACTOR = "o2grad.factor"
"""On a product with a constant scalar tensor, which may be a `GradScaler`'s: its `LossFactor`."""

# On other nodes
CUSTOM = "o2grad.custom"
"""On the output of a layer in `custom_layers`: its `CustomCall`."""
KEEPERS = "o2grad.keepers"
"""On an opaque node: weak references to the `OpaqueNodes` that keep the state that it ran in."""
FINGERPRINT = "o2grad.fingerprint"
"""On an opaque node: its `GradientFingerprint`."""
ALIVE = "o2grad.alive"
"""On a user of an opaque node: an object whose weak references show whether that user lives."""
LIVE = "o2grad.live"
"""On a node that has been given its live repair, or has been found to need none."""
ONCE = "o2grad.once"
"""On a gradient that a `once_differentiable` function gave: that function's class."""
CONE = "o2grad.cone"
"""In a repair, on a power at zero that stands for the tip of a cone, as a norm has."""
JUMP = "o2grad.jump"
"""In a repair, on a root at zero that stands for a jump, as an angle has at the origin."""
HOOKS = "o2grad.hooks"
"""On the node of a tensor with hooks: a weak reference to their table, by the output's number."""
LISTENERS = "o2grad.listeners"
"""On a parameter's accumulator: its `Listeners`."""


class Exposed(NamedTuple):
    """What the user can change after a call of a model or a criterion, unseen by the graph."""

    tensors: list[weakref.ref[Tensor]]
    """The call's arguments and results."""
    frozen: list[Tensor]
    """The parameters that did not require grad during the call."""


def expose(results: list[Tensor], arguments: list[Tensor], frozen: list[Tensor]) -> None:
    """Mark the results of a call with its `Exposed`."""
    exposed = Exposed([weakref.ref(tensor) for tensor in (*results, *arguments)], frozen)
    for result in results:
        if (node := result.grad_fn) is not None:
            on(node).setdefault(EXPOSED, []).append(exposed)


marked_classes: set[type] = set()
"""The classes of all nodes that `on` has seen. Reading `node.metadata` allocates a dictionary, so
a training step looks for marks only on nodes of these classes."""


def on(node: Node) -> dict[str, Any]:
    """The node's marks, for adding one that the `Survey` of a later backward must find."""
    marked_classes.add(type(node))
    return node.metadata

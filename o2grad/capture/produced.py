"""Noting what a backward really gave the parameters, where that may not be the graph's gradient.

A hook may change a gradient on its way, and a hook or a custom `Function` may run a backward of
its own. `backprop/bypass.py` refuses a read that would describe another gradient than training got.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from o2grad.capture.opaque import sketch
from o2grad.capture.record import Listeners, accumulator_of
from o2grad.capture.seal import Survey
from o2grad.graph import hooks, marks
from o2grad.graph.engine import Gradients
from o2grad.graph.walk import Root
from o2grad.internals import Node
from o2grad.state.precision import training_epsilon


class ProducedGradients:
    """What one backward gave the leaves, by their `id`. It is the mark `PRODUCED` of its roots."""

    def __init__(self, roots: Sequence[Root]) -> None:
        self.weights = [root.weight for root in roots]
        self.sketches: dict[int, Tensor] = {}
        """A `sketch` of each gradient before the leaf's own hooks, if the graph may have hooks."""
        self.epsilon = 0.0
        """The relative rounding error of those gradients, which TF32 raises."""
        self.nested: set[int] = set()
        """The parameters that got a gradient from another backward within this one."""
        for root in roots:
            _marks(root)[marks.PRODUCED] = self

    @staticmethod
    def of(roots: Sequence[Root]) -> "ProducedGradients | None":
        """That of the latest watched backward from exactly these roots, if it had to be noted."""
        first, *others = (_marks(root).get(marks.PRODUCED) for root in roots)
        is_same = first and len(first.weights) == len(roots) and all(o is first for o in others)
        return first if is_same else None

    @contextmanager
    def counting(self, survey: Survey, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Find `nested`. One backward runs each accumulator of its graph once at most."""
        leaves = {id(leaf.variable) for leaf in survey.leaves}
        nodes = {id(p): accumulator_of(p) for p in parameters if p.requires_grad}
        before = {key: Listeners.of(node).arrivals for key, node in nodes.items()}
        yield
        for key, node in nodes.items():
            if Listeners.of(node).arrivals - before[key] > (key in leaves):
                self.nested.add(key)

    @contextmanager
    def sketching(self, survey: Survey) -> Iterator[None]:
        """Find `sketches`, from what the nodes hand on to the leaves."""
        leaves = {leaf: id(leaf.variable) for leaf in survey.leaves}
        with ExitStack() as stack:
            for node in survey.nodes:
                if any(keys := [leaves.get(child) for child, _ in node.next_functions]):
                    stack.enter_context(hooks.own(node.register_hook(partial(self._add, keys))))
            yield

    def _add(self, keys: list[int | None], leaving: Gradients, _: Gradients) -> None:
        for key, gradient in zip(keys, leaving, strict=True):
            if key is not None and (found := sketch(gradient)) is not None:
                self.epsilon = max(self.epsilon, training_epsilon(found.dtype, found.device))
                self.sketches[key] = found + self.sketches[key] if key in self.sketches else found


def _marks(root: Root) -> dict[str, Any]:
    node: Node = root.edge[0]
    return node.metadata

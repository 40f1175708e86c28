"""Noting what a backward really gave the parameters, where that may not be the graph's gradient.

A hook may change a gradient on its way, and a hook or a custom `Function` may run a backward of
its own. `backprop/bypass.py` refuses a read that would describe another gradient than training got.
"""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from o2grad import internals
from o2grad.capture.opaque import sketch
from o2grad.capture.record import Listeners, accumulator_of
from o2grad.capture.seal import Survey
from o2grad.graph import hooks, marks
from o2grad.graph.engine import Gradients
from o2grad.graph.walk import Root
from o2grad.internals import Node
from o2grad.state.containers import alive
from o2grad.state.precision import training_epsilon


class ProducedGradients:
    """What the backward from `roots` gave the leaves, by their `id`. Its seal must hold it."""

    def __init__(self, roots: Sequence[Root], survey: Survey) -> None:
        self.roots = roots
        self.sketches: dict[int, Tensor] = {}
        """A `sketch` of each gradient before the leaf's own hooks, if the graph may have hooks."""
        self.epsilon = 0.0
        """The relative rounding error of those gradients, which TF32 raises."""
        self.nested: set[int] = set()
        """The parameters that got a gradient from another backward, or by a write to ``.grad``."""
        self._unsketched: set[int] = set()
        for node in (*survey.losses, *survey.nodes[: len(roots)]):
            node.metadata[marks.PRODUCED] = weakref.ref(self)

    @staticmethod
    def among(nodes: Iterable[Node]) -> list["ProducedGradients"]:
        """Those of the latest watched backwards through the losses among these `nodes`."""
        return alive({node.metadata.get(marks.PRODUCED) for node in nodes} - {None})

    @contextmanager
    def counting(self, survey: Survey, parameters: Iterable[Tensor]) -> Iterator[None]:
        """Find `nested`. One backward runs each accumulator of its graph once at most."""
        leaves = {id(leaf.variable) for leaf in survey.leaves}
        nodes = {id(p): accumulator_of(p) for p in parameters if p.requires_grad}
        before = {key: Listeners.of(node).arrivals for key, node in nodes.items()}
        # Data parallelism itself gives a gradient to a parameter that only other ranks use.
        is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        unreached = [n.variable for key, n in nodes.items() if is_alone and key not in leaves]
        old = [(p.grad, None if p.grad is None else internals.version(p.grad)) for p in unreached]
        yield
        for parameter, (gradient, version) in zip(unreached, old, strict=True):
            new = parameter.grad
            if new is not None and (new is not gradient or internals.version(new) != version):
                self.nested.update([id(parameter)] if new.to_dense().any() else [])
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
            if key is None or gradient is None or key in self._unsketched:
                continue
            if (found := sketch(gradient)) is None:  # A sparse part: the rest would mislead.
                self._unsketched.add(key)
                self.sketches.pop(key, None)
            else:
                self.epsilon = max(self.epsilon, training_epsilon(found.dtype, found.device))
                self.sketches[key] = found + self.sketches[key] if key in self.sketches else found

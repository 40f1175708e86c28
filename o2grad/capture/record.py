"""What a model remembers of its last watched backward, and when it forgets."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from o2grad.capture.seal import Seal, Survey
from o2grad.errors import O2Error
from o2grad.graph import marks
from o2grad.graph.walk import Root, edge_of
from o2grad.internals import Node
from o2grad.repairs import spectral
from o2grad.state.snapshot import trainable

_NO_BACKWARD = (
    "There is no watched backward to read. Compute the loss with model.criterion(output, target), "
    "or pass it through model.watch(loss), and call its backward() first."
)
_UNWATCHED = (
    "The last backward() through this model was of a loss that it did not watch, so an older "
    "Hessian would not match the gradients. Pass that loss through model.watch(loss), or compute "
    "it with model.criterion(output, target)."
)
_CHANGED = (
    "The model's parameters have been replaced, cast or moved since its last watched backward. "
    "Run forward and backward() again, or take model.hessian() before such a change."
)
_DISABLED = (
    "Second-order backpropagation is switched off, so no backward was watched. Call "
    "model.enable_o2backprop(), then run forward and backward() again."
)


@dataclass(frozen=True)
class Record:
    roots: list[Root]
    parameters: dict[str, Tensor]
    seal: Seal | None


def _accumulator(parameter: Tensor) -> Node:
    """The node that a backward ends in, also for a parameter that may be unfrozen later."""
    was_trainable = parameter.requires_grad
    try:
        return edge_of(parameter.requires_grad_())[0]
    finally:
        parameter.requires_grad_(was_trainable)


class Follower(Protocol):
    def around(
        self, roots: list[Root], survey: Survey, seal: Seal | None
    ) -> AbstractContextManager[None]:
        """A context for one backward, whose graph stays readable for as long as `seal` is held."""


wrapped_nets: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The nets that have been wrapped. From them `CGD` learns the order of a bare matrix's rows."""


def followers(survey: Survey) -> list[Follower]:
    """Those of the models that watch this loss, or whose parameters it reaches."""
    watchers = set(survey.watchers)
    for leaf in survey.leaves:
        if listeners := leaf.metadata.get(marks.LISTENERS):
            watchers.update(listeners.watchers)
    return list(dict.fromkeys(follower for watcher in watchers for follower in watcher.followers))


class Watcher:
    """One model's side of watching. Copies and pickles of it start with no record."""

    def __init__(self, module: nn.Module, enabled: bool = True) -> None:
        self.followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        wrapped_nets.add(module)
        self.module = module
        self.enabled = enabled
        self.replicated_by: nn.Module | None = None
        """The `DistributedDataParallel` that the model's last forward ran in."""
        self._record: Record | None = None
        self._absence = _NO_BACKWARD
        self._accumulators: list[Node] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, (self.module, self.enabled)

    def wrap(self, module: nn.Module) -> None:
        """Watch another net from now on."""
        self.clear()
        self.module = module
        wrapped_nets.add(module)

    def record(self) -> Record:
        if self._record is None:
            raise O2Error(self._absence if self.enabled else _DISABLED)
        # No backward is noticed at a new parameter, or at the new accumulator of a cast one.
        with torch.inference_mode(False):
            known = set(self._accumulators)
            if any(edge_of(p)[0] not in known for p in trainable(self.module).values()):
                raise O2Error(_CHANGED)
        return self._record

    def keep(self, roots: list[Root], seal: Seal | None, leaves: list[Node]) -> None:
        named = {n: p for n, p in self.module.named_parameters() if not nn.parameter.is_lazy(p)}
        self._record = Record(roots, {n: p for n, p in named.items() if p.requires_grad}, seal)
        spectral.note(self.module, named, (root.edge[0] for root in roots))
        met = {id(node.variable): node for node in leaves}
        accumulators = [
            met.get(id(p)) or _accumulator(p)
            for p in named.values()
            if p.requires_grad or (p.is_floating_point() and not p.is_inference())
        ]
        if accumulators != self._accumulators:
            self._listen_to(accumulators)

    def follow(self, follower: Follower) -> None:
        """Show `follower` each watched backward through this model, whichever model watches it."""
        self.followers.add(follower)
        if not self._accumulators:
            with torch.inference_mode(False):
                self._listen_to([_accumulator(p) for p in trainable(self.module).values()])

    def _listen_to(self, accumulators: list[Node]) -> None:
        for node in self._accumulators:
            Listeners.of(node).watchers.discard(self)
        self._accumulators = accumulators
        for node in accumulators:
            Listeners.of(node).watchers.add(self)

    def forget(self, absence: str = _NO_BACKWARD) -> None:
        self._record, self._absence = None, absence

    def clear(self) -> None:
        self.forget()
        if not self.followers:
            self._listen_to([])


class Listeners:
    """A hook on a parameter's accumulator that tells watchers of an unwatched backward.

    It sits on the graph node, not on the parameter, so the user's net holds nothing of ours.
    """

    def __init__(self) -> None:
        self.watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self.watched_backwards = 0

    @staticmethod
    def of(accumulator: Node) -> "Listeners":
        listeners: Listeners | None = accumulator.metadata.get(marks.LISTENERS)
        if listeners is None:
            listeners = accumulator.metadata[marks.LISTENERS] = Listeners()
            accumulator.register_prehook(listeners.notify)
        return listeners

    def notify(self, _: Any) -> None:
        if not self.watched_backwards:
            for watcher in self.watchers:
                watcher.forget(_UNWATCHED)


@contextmanager
def watched_backward(accumulators: Iterable[Node]) -> Iterator[None]:
    """Let a backward pass through these parameters without clearing any model's record."""
    found = [
        listeners for node in accumulators if (listeners := node.metadata.get(marks.LISTENERS))
    ]
    for listeners in found:
        listeners.watched_backwards += 1
    try:
        yield
    finally:
        for listeners in found:
            listeners.watched_backwards -= 1

"""What a model remembers of its last watched backward, and when it forgets."""

import weakref
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from o2grad import internals
from o2grad.capture import resizing
from o2grad.capture.inventory import Inventory
from o2grad.capture.seal import Seal, Survey
from o2grad.errors import O2Error
from o2grad.graph import hooks, marks
from o2grad.graph.walk import Root, edge_of
from o2grad.internals import Node
from o2grad.repairs import spectral
from o2grad.state.containers import alive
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
_COMPILED = (
    "The last loss was computed under torch.compile, whose graph cannot be read. Run the steps "
    "that you read under torch.compiler.set_stance('force_eager'), or use hessian_over()."
)
_DISABLED = (
    "Second-order backpropagation is switched off, so no backward was watched. Call "
    "model.enable_o2backprop(), then run forward and backward() again."
)

wrapped_nets: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The nets that have been wrapped. From them `CGD` learns the order of a bare matrix's rows."""


@dataclass(frozen=True)
class Record:
    """One watched backward: its losses, the parameters that were trainable, and its seal."""

    roots: list[Root]
    parameters: dict[str, Tensor]
    seal: Seal | None


class Follower(Protocol):
    """Sees each watched backward through a model, as `Lyapunov` does."""

    def around(
        self, roots: list[Root], survey: Survey, seal: Seal | None
    ) -> AbstractContextManager[None]:
        """A context for one backward, whose graph stays readable for as long as `seal` is held."""


class Leftovers(Protocol):
    """What an ordinary backward frees, but a sealed one leaves in the tensors that users keep."""

    def free(self) -> bool:
        """Free it, unless a seal still needs it. It returns whether it did."""


class Watcher:
    """The part of an `O2Model` that keeps the `Record` of its last watched backward.

    Copies and pickles of it start with no record.
    """

    def __init__(self, module: nn.Module, enabled: bool = True) -> None:
        self.module = module
        self.is_on = enabled
        self.followers: weakref.WeakSet[Follower] = weakref.WeakSet()
        self.replicated_by: nn.Module | None = None
        """The `DistributedDataParallel` that the model's last forward ran in."""
        self._record: Record | None = None
        self._absence = _NO_BACKWARD
        self._saw_compiled_loss = False
        self._inventory: Inventory | None = None
        self._listed: Inventory | None = None
        """The inventory whose parameters `_accumulators` are of."""
        self._accumulators: dict[int, Node] = {}
        """The nodes at which it listens for backwards, by the id of their parameter."""
        self._leftovers: list[Leftovers] = []
        self._alarm = resizing.ResizeAlarm(self.let_go_of_resized)
        wrapped_nets.add(module)
        if self.enabled:
            hooks.look_for_new()

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, (self.module, self.is_on)

    @property
    def enabled(self) -> bool:
        """Whether it is switched on, and this PyTorch has all that watching needs."""
        return self.is_on and internals.are_present()

    def takes_loss(self) -> bool:
        """Whether to watch a loss now. A compiled one cannot be read, so its graph stays whole."""
        if self.is_on and torch.compiler.is_dynamo_compiling():
            self._saw_compiled_loss = True
            return False
        return self.enabled

    def wrap(self, module: nn.Module) -> None:
        """Watch another net from now on."""
        self.clear()
        self.module = module
        wrapped_nets.add(module)

    def inventory(self) -> Inventory:
        """The net's present modules and parameters."""
        if self._inventory is None or not self._inventory.is_current():
            self._inventory = Inventory(self.module)
        return self._inventory

    def before_forward(self) -> Inventory:
        """The `inventory`, after letting go of parameters that were resized through ``.data``."""
        inventory = self.inventory()
        if [p.shape for p in inventory.parameters.values()] != inventory.shapes:
            self.let_go_of_resized()
            self._inventory = None
        return self._inventory or self.inventory()

    def let_go_of_resized(self) -> None:
        """If a parameter has been resized through ``.data``, drop all that has its old shape."""
        accumulators = list(self._accumulators.values())
        if any(map(resizing.is_outgrown, accumulators)):
            self.forget(_CHANGED)
            self._listen_to({})
            for accumulator in accumulators:  # Any of the others may be resized next.
                resizing.retire(accumulator)

    def record(self) -> Record:
        """The last watched backward. It raises, with the reason, if there is none to read."""
        if self._record is None:
            absence = _COMPILED if self._saw_compiled_loss else self._absence
            raise O2Error(absence if self.enabled else _DISABLED)
        # No backward is noticed at a new parameter, or at the new accumulator of a cast one.
        with torch.inference_mode(False):
            parameters = trainable(self.module).values()
            if any(edge_of(p)[0] is not self._accumulators.get(id(p)) for p in parameters):
                raise O2Error(_CHANGED)
        return self._record

    def keep(
        self, roots: list[Root], seal: Seal | None, leaves: list[Node], leftovers: list[Leftovers]
    ) -> None:
        """Record a backward that has just run, and listen for any later one that is not watched."""
        inventory = self.inventory()
        named = inventory.parameters
        self._record = Record(roots, {n: p for n, p in named.items() if p.requires_grad}, seal)
        self._leftovers += leftovers
        self._saw_compiled_loss = False
        if inventory.spectral_norms:
            spectral.note(self.module, inventory.spectral_norms, [root.edge[0] for root in roots])
        met = {id(node.variable): node for node in leaves}
        if inventory is not self._listed or met != self._accumulators:
            self._listed = inventory
            own = self._accumulators_of(list(named.values()), met)
            # A backward that passes all the parameters by, as in a frozen net, can be read by its
            # other leaves. Only there can a later one be noticed.
            self._listen_to(own | met if own.keys().isdisjoint(met) else own)

    def _accumulators_of(self, parameters: list[Tensor], met: dict[int, Node]) -> dict[int, Node]:
        """Those of all `parameters`, frozen or not, given those that a backward has just `met`."""
        used = {id(p): met.get(id(p)) or accumulator_of(p) for p in parameters if p.requires_grad}
        known = self._accumulators
        if not used.items() <= known.items():
            known = {}  # A cast or a move has replaced the frozen parameters' accumulators too.
        frozen = {
            id(p): known.get(id(p)) or accumulator_of(p)
            for p in parameters
            if not p.requires_grad and p.is_floating_point() and not p.is_inference()
        }
        return used | frozen

    def follow(self, follower: Follower) -> None:
        """Show `follower` each watched backward through this net, whichever model watches it."""
        self.followers.add(follower)
        with torch.inference_mode(False):
            present = {id(p): accumulator_of(p) for p in trainable(self.module).values()}
        if self._record is not None and not present.items() <= self._accumulators.items():
            self.forget(_CHANGED)
        self._listen_to(self._accumulators | present)

    def forget(self, absence: str = _NO_BACKWARD) -> None:
        """Drop the record. Until the next one, a read raises with the message `absence`."""
        self._record, self._absence = None, absence
        waiting, self._leftovers = self._leftovers, []
        self._leftovers += [leftovers for leftovers in waiting if not leftovers.free()]

    def clear(self) -> None:
        """Drop the record, and all else that is kept from one step to the next."""
        self.let_go_of_resized()
        self.forget()
        self._inventory = self._listed = None
        if not self.followers:
            self._listen_to({})

    def _listen_to(self, accumulators: dict[int, Node]) -> None:
        if accumulators == self._accumulators:
            return
        for node in self._accumulators.values():
            Listeners.of(node).watchers.discard(weakref.ref(self))
        self._accumulators = accumulators
        self._alarm.set(accumulators.values())
        for node in accumulators.values():
            listeners = Listeners.of(node)
            listeners.watchers = {weakref.ref(w) for w in (self, *alive(listeners.watchers))}


def accumulator_of(parameter: Tensor) -> Node:
    """The node that a backward ends in, also for a parameter that may be unfrozen later."""
    was_trainable = parameter.requires_grad
    try:
        return edge_of(parameter.requires_grad_())[0]
    finally:
        parameter.requires_grad_(was_trainable)


class Listeners:
    """A hook on a parameter's accumulator, which tells watchers of a backward that none watches.

    It sits on the graph's node and not on the parameter, so the user's net holds nothing of ours.
    """

    def __init__(self) -> None:
        self.watchers: set[weakref.ref[Watcher]] = set()
        self.watched_backwards = 0
        """The number of watched backwards that are now running through this parameter."""
        self.arrivals = 0
        """How many backwards of any kind have reached it."""

    @staticmethod
    def of(accumulator: Node) -> "Listeners":
        listeners: Listeners | None = accumulator.metadata.get(marks.LISTENERS)
        if listeners is None:
            listeners = accumulator.metadata[marks.LISTENERS] = Listeners()
            hooks.own(accumulator.register_prehook(listeners.notify))
        return listeners

    def notify(self, _: Any) -> None:
        self.arrivals += 1
        if not self.watched_backwards:
            for watcher in alive(self.watchers):
                watcher.forget(_UNWATCHED)


class GraphListeners:
    """The `Listeners` at a graph's parameters. In its block, they take a backward as watched."""

    def __init__(self, survey: Survey) -> None:
        self._watchers = survey.watchers
        self._listeners: list[Listeners] = [
            listeners for leaf in survey.leaves if (listeners := leaf.metadata.get(marks.LISTENERS))
        ]

    def __enter__(self) -> "GraphListeners":
        for listeners in self._listeners:
            listeners.watched_backwards += 1
        return self

    def __exit__(self, *_: object) -> None:
        for listeners in self._listeners:
            listeners.watched_backwards -= 1

    def followers(self) -> list[Follower]:
        """The followers of the models that watch the loss, or whose parameters it reaches."""
        listening = alive(set().union(*[listeners.watchers for listeners in self._listeners]))
        followed = (watcher for watcher in (*self._watchers, *listening) if watcher.followers)
        return list(dict.fromkeys(each for watcher in followed for each in watcher.followers))

"""Hooks on optimizers that check each of their steps, and find its tangent map."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from o2grad import internals
from o2grad.dynamics.cgd import CGD
from o2grad.dynamics.clipping import Clipping, Threshold
from o2grad.dynamics.ledger import Ledger
from o2grad.dynamics.optimizers import rule_for
from o2grad.dynamics.players import Players
from o2grad.dynamics.step import TangentStep
from o2grad.errors import O2Error
from o2grad.model import O2Model
from o2grad.state.modes import exact_arithmetic

StepArguments = tuple[tuple[Any, ...], dict[str, Any]]

_is_replay = ContextVar("is_replay", default=False)


@contextmanager
def replaying() -> Iterator[None]:
    """The block's steps will be undone, so the trackers that were made outside it ignore them."""
    token = _is_replay.set(True)
    try:
        yield
    finally:
        _is_replay.reset(token)


def is_replay() -> bool:
    """Whether this code runs within `replaying`."""
    return _is_replay.get()


class Training(NamedTuple):
    """What is trained, and by what. `clippings` has an entry for each optimizer."""

    models: list[O2Model]
    players: Players
    optimizers: list[Optimizer]
    clippings: list[Clipping | None]

    @staticmethod
    def of(
        caller: str, model: Any, optimizer: Any, clip_norm: Threshold, clip_value: Threshold
    ) -> "Training":
        """From the arguments that the user has given to the class named `caller`."""
        internals.require_names()
        models = _as_list(model, O2Model, caller)
        optimizers = _as_list(optimizer, Optimizer, caller)
        clippings = Clipping.declared(clip_norm, clip_value, len(optimizers))
        return Training(models, Players(models), optimizers, clippings)


class StepListener(Protocol):
    """What a `Tracker` hands each step's tangent map to, in the modes of `exact_arithmetic`."""

    def before_step(self, step: TangentStep) -> None:
        """The step has passed its checks. If this raises, it is not taken."""

    def after_step(self, step: TangentStep, optimizer: int) -> None:
        """The optimizer with this index has stepped."""


class Tracker:
    """Shows a listener the tangent map of each step of the optimizers.

    Every check runs before the step, so a refused step changes nothing.
    """

    def __init__(self, training: Training, listener: StepListener) -> None:
        _, players, optimizers, self._clippings = training
        self._players, self._optimizers, self._listener = players, optimizers, listener
        self._rules = [rule_for(optimizer) for optimizer in optimizers]
        self._check_optimizers()
        self._in_replay = is_replay()
        """If so, the steps have been checked before, and the dearer checks are left out."""
        self._ledger = Ledger(players, self._optimized, verifies=not self._in_replay)
        self._step: TangentStep | None = None
        self._after_last_step: list[Tensor] = []
        """Copies of the parameters as the last step left them."""
        self._moments: dict[tuple[Tensor, str], Tensor] = {}
        """Likewise of the optimizers' states, by their parameter and name."""
        self._placements = _placements(players)
        self._reached: dict[int, set[int]] = {}
        """For each player that has stepped, the players that its losses have reached."""
        players.follow(self._ledger)
        self._hooks = [optimizer.register_step_pre_hook(self._before) for optimizer in optimizers]
        self._hooks += [optimizer.register_step_post_hook(self._after) for optimizer in optimizers]

    def restart(self) -> None:
        """Forget the gradients and parameters seen so far, as when a checkpoint replaces them."""
        self._ledger.clear()
        self._step, self._after_last_step, self._moments = None, [], {}

    def mark_boundary(self) -> None:
        """Let no gradient from before now into a later step, and no unfollowed change either."""
        self._ledger.clear()
        if not self._in_replay:
            self._check_unmoved()
            self._after_last_step = self._after_last_step or self._copy_parameters()

    def _copy_parameters(self) -> list[Tensor]:
        return [parameter.detach().clone() for parameter in self._players.parameters]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._players.unfollow(self._ledger)
        self.restart()

    def _numbers(self, optimizer: Optimizer) -> list[int]:
        """The numbers of the players' parameters that this optimizer has."""
        known = self._players.numbers
        return [known[id(p)] for g in optimizer.param_groups for p in g["params"] if id(p) in known]

    def _optimized(self) -> list[int]:
        return [number for optimizer in self._optimizers for number in self._numbers(optimizer)]

    def _check_optimizers(self) -> None:
        if not all(map(self._numbers, self._optimizers)):
            raise O2Error(
                "An optimizer has none of the models' trainable parameters. Pass the optimizer "
                "that was made from model.parameters()."
            )
        if len(optimized := self._optimized()) > len(set(optimized)):
            raise O2Error("A parameter is listed twice in the optimizers. List each once.")

    def _before(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any
    ) -> StepArguments | None:
        self._step = None
        if is_replay() != self._in_replay:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            self._prepare(optimizer)
            return None

        # With a closure, the gradients exist only once that has run.
        def observed() -> Any:
            loss = closure()
            self._prepare(optimizer)
            return loss

        return (args[0],), kwargs | {"closure": observed}

    def _prepare(self, optimizer: Optimizer) -> None:
        """Check the step that is about to be taken, and read what its tangent map needs."""
        players, index = self._players, self._optimizers.index(optimizer)
        with exact_arithmetic(players.layout.device):
            self._check_unmoved()
            self._check_state(optimizer)
            groups = {
                self._number(parameter): group
                for group in optimizer.param_groups
                for parameter in group["params"]
                if parameter.grad is not None
            }
            sources, clips = self._ledger.sources(list(groups), self._clippings[index])
            reached: dict[int, set[int]] = {}
            for backward, numbers in sources.items():
                for player in {players.owners[number] for number in numbers}:
                    reached.setdefault(player, set()).update(backward.dependencies.players)
            players.check_coupled(self._reached | reached)
            self._reached |= reached

            updates = {}
            for number, group in groups.items():
                state = optimizer.state.get(parameter := players.parameters[number], {})
                updates[number] = self._rules[index](parameter, group, state)
            pending = self._ledger.pending(set(self._numbers(optimizer)))
            step = TangentStep(
                players,
                {backward.hessian: numbers for backward, numbers in sources.items()},
                clips,
                updates,
                put_aside=[backward.hessian for backward in pending if not backward.is_put_aside],
                waiting={b.hessian for b in sources if b.is_put_aside or b in pending},
            )
            self._listener.before_step(step)
            for backward in pending:
                backward.is_put_aside = True
            self._step = step

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        with exact_arithmetic(self._players.layout.device):
            step.pruning = optimizer._pruning if isinstance(optimizer, CGD) else None
            self._ledger.spend(self._numbers(optimizer))
            if not self._in_replay:
                self._after_last_step = self._copy_parameters()
                self._moments |= {key: value.clone() for key, value in moments(optimizer).items()}
            step.kept = {backward.hessian for backward in self._ledger.pending()}
            self._listener.after_step(step, self._optimizers.index(optimizer))

    def _number(self, parameter: Tensor) -> int:
        if (number := self._players.numbers.get(id(parameter))) is None:
            raise O2Error(
                f"The optimizer moves a parameter of shape {tuple(parameter.shape)} that was not "
                "a trainable one of the models at the start. Put it in a model, or make a new "
                "Lyapunov or TangentMap after unfreezing it."
            )
        return number

    def _check_state(self, optimizer: Optimizer) -> None:
        """Raise if the optimizer's state has been edited. Clearing it is a step like the first."""
        for key, now in moments(optimizer).items():
            left = self._moments.get(key)
            if left is not None and not torch.equal(now.to_dense(), left.to_dense()):
                raise O2Error(
                    f"The optimizer's {key[1]!r} has changed outside the steps that were followed, "
                    "and the tangent of that is unknown. Reset it with optimizer.state.clear(); "
                    "after loading a checkpoint, load the Lyapunov's state too."
                )

    def _check_unmoved(self) -> None:
        """Raise if anything but the followed steps has changed a parameter."""
        players = self._players
        if self._placements != _placements(players):
            raise O2Error(
                "The model has been cast or moved on the way. Make the Lyapunov or TangentMap "
                "afterwards."
            )
        for name, now, left in zip(
            players.names, players.parameters, self._after_last_step, strict=False
        ):
            if not torch.equal(now, left):
                raise O2Error(
                    f"{name!r} has changed outside the steps that were followed, as by weight "
                    "clipping or another optimizer, and the tangent of that is unknown. Pass every "
                    "optimizer; after loading a checkpoint, load the Lyapunov's state too."
                )


def moments(optimizer: Optimizer) -> dict[tuple[Tensor, str], Tensor]:
    """The parts of the optimizer's state that have tangents, by their parameter and name."""
    return {
        (parameter, name): value
        for parameter, state in optimizer.state.items()
        for name, value in state.items()
        if name != "step" and isinstance(value, Tensor)
    }


def _as_list(given: Any, kind: type, caller: str) -> list[Any]:
    items = list(given) if isinstance(given, list | tuple) else [given]
    items = [item.module if isinstance(item, DistributedDataParallel) else item for item in items]
    if not items or not all(isinstance(item, kind) for item in items):
        found = ", ".join(type(item).__name__ for item in items) or "an empty list"
        raise O2Error(
            f"{caller} needs an {kind.__name__} or a list of them, not {found}. Call it as "
            f"{caller}(O2Model(net, criterion), optimizer, ...)."
        )
    return items


def _placements(players: Players) -> list[tuple[torch.dtype, torch.device]]:
    return [(parameter.dtype, parameter.device) for parameter in players.parameters]

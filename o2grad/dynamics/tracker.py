"""Hooks on optimizers that carry tangents through each of their steps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from o2grad.dynamics.cgd import CGD
from o2grad.dynamics.estimators import Estimator
from o2grad.dynamics.ledger import Ledger
from o2grad.dynamics.optimizers import rule_for
from o2grad.dynamics.players import Players
from o2grad.dynamics.step import TangentProduct, TangentStep
from o2grad.errors import O2Error
from o2grad.state.modes import exact_arithmetic

StepArguments = tuple[tuple[Any, ...], dict[str, Any]]


class Tracker:
    """Moves an estimator's tangents with each step, and then calls ``on_step(optimizer's index)``.

    Every check runs before the step, so a refused step changes nothing.
    """

    def __init__(
        self,
        players: Players,
        optimizers: Sequence[Optimizer],
        estimator: Estimator,
        on_step: Callable[[int], None],
    ) -> None:
        self._players, self._optimizers = players, list(optimizers)
        self._estimator, self._on_step = estimator, on_step
        self._rules = [rule_for(optimizer) for optimizer in optimizers]
        self._check_optimizers()
        self._ledger = Ledger(players, self._optimized)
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
        players, estimator = self._players, self._estimator
        with exact_arithmetic(players.layout.device):
            self._check_unmoved()
            self._check_state(optimizer)
            groups = {
                self._number(parameter): group
                for group in optimizer.param_groups
                for parameter in group["params"]
                if parameter.grad is not None
            }
            sources = self._ledger.sources(list(groups))
            reached: dict[int, set[int]] = {}
            for backward, numbers in sources.items():
                for player in {players.owners[number] for number in numbers}:
                    reached.setdefault(player, set()).update(backward.dependencies.players)
            players.check_coupled(self._reached | reached)
            self._reached |= reached

            # A backward that a later player will use needs the tangents from before this step.
            for backward in self._ledger.pending(set(self._numbers(optimizer))):
                if backward.product is None:
                    backward.product = TangentProduct(backward.hessian, estimator).dense()
            rule, updates = self._rules[self._optimizers.index(optimizer)], {}
            for number, group in groups.items():
                parameter = players.parameters[number]
                updates[number] = rule(parameter, group, optimizer.state.get(parameter, {}))
            self._step = TangentStep(players, estimator, sources, updates)

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        with exact_arithmetic(self._players.layout.device):
            step.take(optimizer._pruning if isinstance(optimizer, CGD) else None)
            self._ledger.spend(self._numbers(optimizer))
            carried = (backward.product for backward in self._ledger.pending())
            self._estimator.renormalise([product for product in carried if product is not None])
            self._after_last_step = [parameter.clone() for parameter in self._players.parameters]
            self._moments |= {key: value.clone() for key, value in _moments(optimizer).items()}
            self._on_step(self._optimizers.index(optimizer))

    def _number(self, parameter: Tensor) -> int:
        if (number := self._players.numbers.get(id(parameter))) is None:
            raise O2Error(
                f"The optimizer moves a parameter of shape {tuple(parameter.shape)} that was not "
                "a trainable one of the models when the Lyapunov was made. Put it in a model, or "
                "make a new Lyapunov after unfreezing it."
            )
        return number

    def _check_state(self, optimizer: Optimizer) -> None:
        """Raise if the optimizer's state has been edited. Clearing it is a step like the first."""
        for key, now in _moments(optimizer).items():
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
                "The model has been cast or moved since the Lyapunov was made. Make it afterwards."
            )
        for name, now, left in zip(
            players.names, players.parameters, self._after_last_step, strict=False
        ):
            if not torch.equal(now, left):
                raise O2Error(
                    f"{name!r} has changed outside the steps that were followed, as by weight "
                    "clipping or another optimizer, and the tangent of that is unknown. Pass every "
                    "optimizer to Lyapunov; after loading a checkpoint, load its state too."
                )


def _moments(optimizer: Optimizer) -> dict[tuple[Tensor, str], Tensor]:
    """The parts of the optimizer's state that have tangents, by their parameter and name."""
    return {
        (parameter, name): value
        for parameter, state in optimizer.state.items()
        for name, value in state.items()
        if name != "step" and isinstance(value, Tensor)
    }


def _placements(players: Players) -> list[tuple[torch.dtype, torch.device]]:
    return [(parameter.dtype, parameter.device) for parameter in players.parameters]

"""Tracing each parameter's ``.grad`` back to the watched backwards that it is the sum of.

The tangent of a step needs the Hessians of exactly those losses.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad import internals
from o2grad.capture.seal import Seal, Survey
from o2grad.curvature.hessian import Hessian
from o2grad.dynamics.players import Players
from o2grad.errors import O2Error
from o2grad.graph.walk import Root
from o2grad.state.precision import training_epsilon

# A few earlier values of each .grad are kept, for loops that put a gradient aside and back again.
_REMEMBERED = 3
# A backward is forgotten after this many steps of other players. A gradient that leaks into another
# player is usually just zeroed, and each one that is kept holds a graph.
_MOST_AGE = 8
_NO_SUM = (
    "The gradient of {} is not the sum of watched backwards since its last step, so this step "
    "cannot be followed. Take every loss from model.criterion or model.watch, call zero_grad() "
    "between steps, and do not clip or rescale .grad, in a hook or otherwise: scale the loss."
)


class _Moment(NamedTuple):
    """Autograd's sequence numbers at one time. It counts its nodes in each thread.

    A backward with `create_graph` on a GPU makes its nodes in a thread of that device.
    """

    here: int
    on_devices: dict[torch.device, int]

    @staticmethod
    def now(players: Players) -> "_Moment":
        devices = {p.device for p in players.parameters if not p.is_cpu}
        count = internals.sequence_number
        return _Moment(count(), {d: internals.in_own_backward(count, d) for d in devices})

    def follows_any(self, numbers: list[int], players: Players) -> bool:
        """Whether a node with one of these sequence numbers was made before this moment."""
        if not (earlier := [number for number in numbers if number < self.here]):
            return False
        now = _Moment.now(players).on_devices
        since = [range(then, now.get(device, then)) for device, then in self.on_devices.items()]
        return not all(any(number in made for made in since) for number in earlier)


class WatchedBackward:
    """One watched backward, whose Hessian stays readable for as long as this object lives."""

    def __init__(
        self,
        players: Players,
        roots: list[Root],
        seal: Seal | None,
        last_steps: Mapping[int, _Moment],
    ) -> None:
        self._players, self._roots, self._seal = players, roots, seal
        self.dependencies = players.dependencies_of(roots)
        uses = self.dependencies.uses
        self.stale = [
            n for n in uses if n in last_steps and last_steps[n].follows_any(uses[n], players)
        ]
        """The parameters that have been stepped since the forward pass read them."""
        self.age = 0
        """The steps that other players have taken since."""
        self.product: Tensor | None = None
        """Its Hessian times the tangents, kept from before another player's step moved them."""

    @cached_property
    def hessian(self) -> Hessian:
        return self._players.hessian(self._roots, self._players.ranks())

    def rounding(self) -> float:
        """The size of the rounding error in the loss's gradient.

        Scaling the loss and scaling its gradient back changes nothing but that error.
        """
        differences = []
        for factor in (0.7, 1.3, 3.1):
            roots = [
                Root(edge, value, factor * (torch.ones_like(value) if weight is None else weight))
                for edge, value, weight in self._roots
            ]
            scaled = self._players.hessian(roots, self._players.ranks()).gradient
            differences.append((scaled / factor - self.hessian.gradient).norm().item())
        return max(differences)


class _PastGradient(NamedTuple):
    """A value that a ``.grad`` had, the backwards that add up to it, and its `_stamp` then."""

    value: Tensor
    backwards: tuple[WatchedBackward, ...]
    stamp: tuple[int, int] | None


GradientSources = dict[WatchedBackward, list[int]]
"""The backwards behind a step, each with the parameters whose ``.grad`` it went into."""


class Ledger:
    """Keeps, for each parameter, which watched backwards add up to its ``.grad``.

    `optimized` gives the numbers of the parameters that an optimizer has. Others are not traced.
    """

    def __init__(self, players: Players, optimized: Callable[[], Collection[int]]) -> None:
        self._players, self._optimized = players, optimized
        self._pasts = [deque[_PastGradient](maxlen=_REMEMBERED) for _ in players.parameters]
        self._last_steps: dict[int, _Moment] = {}
        """When each parameter was last stepped."""
        self._epsilon = 0.0
        """The coarsest rounding of any backward so far."""
        self._rounding = 0.0
        """The error in a gradient that rounding alone has been found to explain."""

    @contextmanager
    def around(self, roots: list[Root], survey: Survey, seal: Seal | None) -> Iterator[None]:
        """A context for one watched backward, which records the gradients that it changes."""
        numbers, parameters = self._players.numbers, self._players.parameters
        reached = [numbers[key] for leaf in survey.leaves if (key := id(leaf.variable)) in numbers]
        if not (reached := reached and list(set(reached).intersection(self._optimized()))):
            yield
            return
        epsilons = (training_epsilon(*kind) for kind in {(p.dtype, p.device) for p in parameters})
        self._epsilon = max(self._epsilon, *epsilons)
        backward = WatchedBackward(self._players, roots, seal, self._last_steps)
        # Holding the old tensor keeps its id from going to a new one.
        before = [
            (n, parameters[n].grad, _stamp(parameters[n]), self._accumulated(n)) for n in reached
        ]
        yield
        for number, _, stamp, earlier in before:
            gradient, now = parameters[number].grad, _stamp(parameters[number])
            if gradient is not None and now != stamp and earlier is not None:
                value = gradient.detach().to_dense().clone()
                self._pasts[number].appendleft(_PastGradient(value, (*earlier, backward), now))

    def _accumulated(self, number: int) -> tuple[WatchedBackward, ...] | None:
        """The backwards that a new one will be added to, or `None` if they are unknown.

        Zeros count as a backward's result if nothing has touched them since, and else as a reset.
        """
        parameter, pasts = self._players.parameters[number], self._pasts[number]
        untouched = pasts and pasts[0].stamp == _stamp(parameter)
        if parameter.grad is None or not (untouched or parameter.grad.to_dense().any()):
            return ()
        return self._backwards_behind(number)

    def _backwards_behind(self, number: int) -> tuple[WatchedBackward, ...] | None:
        """The backwards that add up to this ``.grad``, or `None` if none do."""
        if (gradient := self._players.parameters[number].grad) is None:
            return ()
        gradient = gradient.to_dense()
        for past in self._pasts[number]:
            if torch.equal(past.value, gradient):
                return past.backwards
        return None if gradient.any() else ()

    def sources(self, numbers: list[int]) -> GradientSources:
        """The backwards behind these parameters' gradients. Raises unless all can be followed."""
        players = self._players
        sources: GradientSources = {}
        for number in numbers:
            if (backwards := self._backwards_behind(number)) is None:
                raise self._no_sum(number)
            for backward in backwards:
                sources.setdefault(backward, []).append(number)
        if numbers and not sources:
            raise self._no_sum(numbers[0])
        for backward in sources:
            players.check_nothing_hidden(backward.dependencies)
            if backward.stale:
                raise O2Error(
                    f"{players.names[backward.stale[0]]!r} was stepped between a loss's forward "
                    "pass and its backward(). Repeat the forward pass after that step, or call "
                    "every backward() before the first step."
                )
        if sources:
            self._check_sum(sources)
        return sources

    def _no_sum(self, number: int) -> O2Error:
        """The error for a ``.grad`` that no watched backwards add up to."""
        name, gradient = self._players.names[number], self._players.parameters[number].grad
        if gradient is not None and not gradient.to_dense().isfinite().all():
            return O2Error(
                f"The gradient of {name!r} is not finite. Check the inputs for NaN, or lower the "
                "learning rate if training has diverged."
            )
        return O2Error(_NO_SUM.format(repr(name)))

    def _check_sum(self, sources: GradientSources) -> None:
        """Compare each ``.grad`` with the losses' own gradients, which a hook may have changed."""
        spans, parameters = self._players.spans, self._players.parameters
        excess: dict[int, Tensor] = {}
        scale = 0.0
        for backward, reached in sources.items():
            gradient = backward.hessian.gradient
            for number in reached:
                own, held = gradient[spans[number]], parameters[number].grad
                assert held is not None
                excess[number] = excess.get(number, held.to_dense().flatten()) - own
                scale += own.norm().item()
        errors = {number: difference.norm().item() for number, difference in excess.items()}
        error = math.hypot(*errors.values()) - math.sqrt(self._epsilon) * scale
        # Near a minimum a gradient is mostly rounding, which is measured only if this fails.
        if error > self._rounding:
            self._rounding = 100 * sum(backward.rounding() for backward in sources)
        if not error <= self._rounding:
            raise self._no_sum(max(errors, key=errors.__getitem__))

    def spend(self, numbers: list[int]) -> None:
        """Forget the gradients of these parameters, whose optimizer has just stepped."""
        now = _Moment.now(self._players)
        for number in numbers:
            self._pasts[number].clear()
            if self._players.parameters[number].grad is not None:
                self._last_steps[number] = now
        for backward in self.pending():
            backward.age += 1
        for pasts in self._pasts:
            while pasts and pasts[-1].backwards[0].age > _MOST_AGE:
                pasts.pop()

    def pending(self, spent: Collection[int] = ()) -> list[WatchedBackward]:
        """The backwards that a later step may still use, apart from the `spent` parameters' own.

        Their order is the same on all ranks.
        """
        others = (pasts for n, pasts in enumerate(self._pasts) if n not in spent)
        return list(dict.fromkeys(b for own in others for past in own for b in past.backwards))

    def clear(self) -> None:
        for pasts in self._pasts:
            pasts.clear()


def _stamp(parameter: Tensor) -> tuple[int, int] | None:
    """A value that changes whenever the parameter's ``.grad`` is replaced or written to."""
    gradient = parameter.grad
    return None if gradient is None else (id(gradient), internals.version(gradient))

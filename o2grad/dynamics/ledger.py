"""Tracing each parameter's ``.grad`` back to the watched backwards that it is the sum of.

The tangent of a step needs the Hessians of exactly those losses.
"""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad import internals
from o2grad.backprop.hook_source import only_looks
from o2grad.capture.seal import Seal, Survey
from o2grad.curvature.hessian import Hessian
from o2grad.dynamics.clipping import Clipping, ClipSlope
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
    "between steps, and do not change or rescale .grad, in a hook or with a GradScaler. Clipping "
    "by torch.nn.utils is followed if you declare it with clip_norm= or clip_value=."
)
_NOT_AS_DECLARED = (
    "The gradients are not those of the watched backwards after {}, so this step cannot be "
    "followed. Between the last backward and the step, call torch.nn.utils.clip_grad_norm_ (with "
    "the 2-norm) or clip_grad_value_ with that threshold, on all parameters of one optimizer or of "
    "several, and change .grad in no other way."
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
        self.is_hooked = any(_has_editing_hook(players.parameters[number]) for number in uses)
        """Whether a hook on a parameter may change what this backward leaves in its ``.grad``."""
        self.age = 0
        """The steps that other players have taken since."""
        self.is_put_aside = False
        """Whether another player's step has come between it and a step that may use it."""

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
    """A value that a ``.grad`` had, the backwards that add up to it, and its stamp then."""

    value: Tensor
    backwards: tuple[WatchedBackward, ...]
    stamp: tuple[int, int] | None


GradientSources = dict[WatchedBackward, list[int]]
"""The backwards behind a step, each with the parameters whose ``.grad`` it went into."""


class Ledger:
    """Keeps, for each parameter, which watched backwards add up to its ``.grad``.

    `optimized` gives the numbers of the parameters that an optimizer has. Others are not traced.
    Unless it `verifies`, it does not look for gradients that a hook has changed.
    """

    def __init__(
        self, players: Players, optimized: Callable[[], Collection[int]], verifies: bool = True
    ) -> None:
        self._players, self._optimized, self._verifies = players, optimized, verifies
        self._clipped_with: dict[int, dict[int, _PastGradient]] = {}
        """For a parameter that has yet to step, the gradients whose joint norm scaled its own."""
        self._pasts = [deque[_PastGradient](maxlen=_REMEMBERED) for _ in players.parameters]
        self._last_steps: dict[int, _Moment] = {}
        """When each parameter was last stepped."""
        self._epsilon = 0.0
        """The coarsest rounding of any backward so far."""
        self._rounding = 0.0
        """The error in a gradient that rounding alone has been found to explain."""
        self._slope_rounding = 0.0
        """The error in a gradient that `Operator.slope_rounding` was last found to explain."""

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
            (n, parameters[n].grad, gradient_stamp(parameters[n]), self._accumulated(n))
            for n in reached
        ]
        yield
        for number, _, stamp, earlier in before:
            gradient, now = parameters[number].grad, gradient_stamp(parameters[number])
            if gradient is not None and now != stamp and earlier is not None:
                value = gradient.detach().to_dense().clone()
                self._pasts[number].appendleft(_PastGradient(value, (*earlier, backward), now))
                self._clipped_with.pop(number, None)

    def _accumulated(self, number: int) -> tuple[WatchedBackward, ...] | None:
        """The backwards that a new one will be added to, or `None` if they are unknown.

        Zeros count as a backward's result if nothing has touched them since, and else as a reset.
        """
        parameter, pasts = self._players.parameters[number], self._pasts[number]
        untouched = pasts and pasts[0].stamp == gradient_stamp(parameter)
        if parameter.grad is None or not (untouched or parameter.grad.to_dense().any()):
            return ()
        return None if (past := self._past_behind(number)) is None else past.backwards

    def _past_behind(self, number: int) -> _PastGradient | None:
        """This parameter's ``.grad`` with the backwards that add up to it, or `None` if none do."""
        gradient = self._players.parameters[number].grad
        assert gradient is not None
        gradient = gradient.to_dense()
        for past in self._pasts[number]:
            if torch.equal(past.value, gradient):
                return past
        return None if gradient.any() else _PastGradient(gradient, (), None)

    def _unclipped(self, number: int) -> _PastGradient | None:
        """`_past_behind`, or for a ``.grad`` that has been changed, what its last backward left."""
        if self._players.parameters[number].grad is None:
            return None
        return self._past_behind(number) or next(iter(self._pasts[number]), None)

    def _undo_clip(
        self, own: dict[int, _PastGradient], clipping: Clipping
    ) -> tuple[dict[int, _PastGradient], list[ClipSlope]]:
        """All gradients that were clipped together with an optimizer's `own`, and the derivative.

        One norm may span several optimizers, as where Muon and AdamW share a model.
        """
        players = self._players

        def slopes(
            pasts: dict[int, _PastGradient], compared: Collection[int]
        ) -> list[ClipSlope] | None:
            return clipping.slopes(players, {n: past.value for n, past in pasts.items()}, compared)

        earlier = self._clipped_with.get(next(iter(own)), {})
        if own.keys() <= earlier.keys() and (found := slopes(earlier, own)):
            return earlier, found
        others = [n for n in self._optimized() if n not in own] if clipping.norm else []
        traced = {n: past for n in others if (past := self._unclipped(n)) is not None}
        owners = {players.owners[number] for number in own}
        for more in (
            traced,
            {n: past for n, past in traced.items() if players.owners[n] in owners},
        ):
            found = slopes(joint := own | more, joint) if more else None
            if found and any(slope.normal is not None for slope in found):
                self._clipped_with |= dict.fromkeys(more, joint)
                return joint, found
        if (found := slopes(own, own)) is None:
            raise self._no_sum(next(iter(own)), _NOT_AS_DECLARED.format(clipping))
        return own, found

    def sources(
        self, numbers: list[int], clipping: Clipping | None
    ) -> tuple[GradientSources, list[ClipSlope]]:
        """The backwards behind these parameters' gradients, and the derivative of their clipping.

        It raises unless all can be followed.
        """
        players = self._players
        pasts: dict[int, _PastGradient] = {}
        for number in numbers:
            if (past := (self._unclipped if clipping else self._past_behind)(number)) is None:
                raise self._no_sum(number)
            pasts[number] = past
        pasts, clips = self._undo_clip(pasts, clipping) if clipping and pasts else (pasts, [])
        sources: GradientSources = {}
        for number, past in pasts.items():
            for backward in past.backwards:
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
        if sources and self._verifies:
            self._check_sum(sources, pasts)
        return sources, clips

    def _no_sum(self, number: int, message: str = "") -> O2Error:
        """The error for a ``.grad`` that no watched backwards add up to."""
        name, gradient = self._players.names[number], self._players.parameters[number].grad
        if gradient is not None and not gradient.to_dense().isfinite().all():
            return O2Error(
                f"The gradient of {name!r} is not finite. Check the inputs for NaN, or lower the "
                "learning rate if training has diverged."
            )
        return O2Error(message or _NO_SUM.format(repr(name)))

    def _check_sum(self, sources: GradientSources, pasts: Mapping[int, _PastGradient]) -> None:
        """Compare each ``.grad`` with the losses' own gradients, which a hook may have changed."""
        spans = self._players.spans
        excess: dict[int, Tensor] = {}
        scale = 0.0
        for backward, reached in sources.items():
            gradient = backward.hessian.gradient
            for number in reached:
                own = gradient[spans[number]]
                excess[number] = excess.get(number, pasts[number].value.flatten()) - own
                scale += own.norm().item()
        errors = {number: difference.norm().item() for number, difference in excess.items()}
        error = math.hypot(*errors.values()) - math.sqrt(self._epsilon) * scale
        if not (error <= self._rounding or self._is_rounding(error, sources)):
            raise self._no_sum(max(errors, key=errors.__getitem__))

    def _is_rounding(self, error: float, sources: GradientSources) -> bool:
        """Whether rounding explains this `error` in some gradients, as it does near a minimum."""
        # `slope_rounding` can exceed a whole gradient, so it must not excuse a hook.
        if not any(backward.is_hooked for backward in sources):
            if error > self._slope_rounding:
                operators = (backward.hessian._operator for backward in sources)
                self._slope_rounding = 100 * sum(each.slope_rounding() for each in operators)
            if error <= self._slope_rounding:
                return True
        self._rounding = 100 * sum(backward.rounding() for backward in sources)
        return error <= self._rounding

    def spend(self, numbers: list[int]) -> None:
        """Forget the gradients of these parameters, whose optimizer has just stepped."""
        now = _Moment.now(self._players)
        for number in numbers:
            self._pasts[number].clear()
            self._clipped_with.pop(number, None)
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
        others: list[Iterable[_PastGradient]] = [
            *(pasts for n, pasts in enumerate(self._pasts) if n not in spent),
            *(joint.values() for n, joint in self._clipped_with.items() if n not in spent),
        ]
        return list(dict.fromkeys(b for own in others for past in own for b in past.backwards))

    def clear(self) -> None:
        self._clipped_with.clear()
        for pasts in self._pasts:
            pasts.clear()


def _has_editing_hook(parameter: Tensor) -> bool:
    """Whether a hook on the parameter may change its gradient."""
    hooks = internals.tensor_hooks(parameter).values()
    return bool(internals.accumulation_hooks(parameter)) or not all(map(only_looks, hooks))


def gradient_stamp(parameter: Tensor) -> tuple[int, int] | None:
    """A value that changes whenever the parameter's ``.grad`` is replaced or written to."""
    gradient = parameter.grad
    return None if gradient is None else (id(gradient), internals.version(gradient))

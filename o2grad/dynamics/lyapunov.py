"""`Lyapunov`: the Lyapunov exponents of a training run."""

import copy
import math
import warnings
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.optim import Optimizer

from o2grad.curvature.arguments import whole_number
from o2grad.curvature.layout import Layout
from o2grad.dynamics.clipping import Threshold
from o2grad.dynamics.estimators import Estimator, Growth, GrowthRates, WholeMap
from o2grad.dynamics.graded import orthonormal
from o2grad.dynamics.measures import orthonormal_columns
from o2grad.dynamics.step import TangentProduct, Tangents, TangentStep
from o2grad.dynamics.tracker import Tracker, Training
from o2grad.dynamics.updates import THETA
from o2grad.errors import O2Error
from o2grad.memory import allocation
from o2grad.model import O2Model
from o2grad.state.containers import replace
from o2grad.state.modes import exact_arithmetic

_VERSION = 1
# Matrices the size of the tangents that a step or a read holds at once, besides optimizer states.
_COPIES = {"rates": 4, "all": 14}


class HistoryEntry(NamedTuple):
    """The `exponents` of a run's first `step` steps."""

    step: int
    exponents: Tensor


Snapshot = HistoryEntry
"""The name under which pickles of version 0.1.0 hold the entries of a history."""


class Lyapunov:
    """Follows each ``optimizer.step()``, and measures how fast training drives nearby runs apart.

    The tangent map ``Y = ∂θ_t/∂θ_0`` says how a small change of the initial parameters has grown by
    step `t`, and the exponents are the rates of that growth. Train as usual, with each loss from
    `model.criterion` or `model.watch`. As a context manager, it calls `close` at the end.

    Args:
        model: The `O2Model`, or a list with one for each player of a game.
        optimizer: Its optimizer, or a list of several: `CGD`, or any of `torch.optim` but `LBFGS`.
        k: ``"all"`` keeps the whole map, in about 14 P² float64 entries, and gives
            ``log σ_i(Y) / t``. An integer keeps that many tangent vectors, at one Hessian product
            each per step, and gives their growth rates by QR.
        directions: P × k tangents to start from in place of random ones. With ``k="all"``, any
            number of columns, to whose span the map is restricted.
        every: The steps between entries of `history`. By default it is 1 for an integer `k`, and
            grows with time for ``"all"``.
        clip_norm: The threshold with which you call `clip_grad_norm_` before each step, or a list
            with one, or `None`, for each optimizer. Each step is checked against it.
        clip_value: Likewise for `clip_grad_value_`.
        burn_in: The number of first steps whose growth is not counted. With an integer `k`, the
            tangents turn towards the growing directions meanwhile, which lowers `bias`. With
            ``"all"``, the map starts after them.

    Attributes:
        k: As given.
        burn_in: As given.

    Raises:
        O2Error: If an argument is unfit, the optimizer is of another kind, or the tangents would
            not fit in memory. ``optimizer.step()`` raises it, before anything moves, for a step
            that cannot be followed: after undeclared clipping or an unwatched backward, say.

    Example:
        >>> model = O2Model(torch.nn.Linear(1, 1, bias=False))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
        >>> with Lyapunov(model, optimizer, k="all") as run:
        ...     for _ in range(3):
        ...         optimizer.zero_grad()
        ...         model.watch(model.module.weight.square().sum()).backward()
        ...         optimizer.step()
        >>> round(run.exponents().exp().item(), 6)  # Each step halves any difference.
        0.5
    """

    def __init__(
        self,
        model: O2Model | Sequence[O2Model],
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        k: int | Literal["all"],
        directions: Tensor | None = None,
        every: int | None = None,
        clip_norm: Threshold = None,
        clip_value: Threshold = None,
        burn_in: int = 0,
    ) -> None:
        training = Training.of("Lyapunov", model, optimizer, clip_norm, clip_value)
        self._players = training.players
        self.burn_in = whole_number(burn_in, "burn_in", 0)
        layout = self._players.layout
        whole = isinstance(k, str) and k == "all"
        self.k: int | Literal["all"] = (
            "all" if whole else whole_number(k, "k, unless it is 'all',", 1, layout.size)
        )
        self._every = None if every is None else whole_number(every, "every")
        self._random_start = not whole and directions is None
        with exact_arithmetic(layout.device):
            self._estimator = _make_estimator(layout, None if whole else int(self.k), directions)
        self._alignment = 0.0
        """About the squared cosine of the first tangent to the top direction, at `burn_in`."""
        self._counts = [0] * len(training.optimizers)
        # Flat arrays, because thousands of small tensors would fragment the heap.
        self._times, self._logs = array("q"), array("d")
        self._growth: Growth | None = None
        self._carrier = _Carrier(self._estimator, self._is_idle, self._count_step)
        self._tracker = Tracker(training, self._carrier)

    @property
    def steps(self) -> int:
        """The number of steps followed. In a game it counts rounds: the fewest of any optimizer."""
        return min(self._counts)

    @property
    def bias(self) -> float:
        """About how far random start directions put the exponents too low: ``½ log P / t``.

        It is 0 with ``k="all"`` or with given `directions`. `t` counts the steps after `burn_in`,
        and the bias is smaller the further the tangents have turned by then.
        """
        if not self._random_start:
            return 0.0
        if self.steps <= self.burn_in:
            return math.inf
        alignment = max(self._alignment, 1 / self._players.layout.size)
        return abs(math.log(alignment)) / 2 / (self.steps - self.burn_in)

    def exponents(self) -> Tensor:
        """The exponents per step, descending, in float64. Positive ones are chaotic.

        Those too small to resolve come last, as NaN. It gives a `RuntimeWarning` while `bias`
        exceeds half the size of the largest.

        Raises:
            O2Error: If no step has been followed yet, after `burn_in`.
        """
        exponents = self._read().logs / (self.steps - self.burn_in)
        if self.bias > abs(top := exponents[0].item()) / 2:
            warnings.warn(
                f"After {self.steps} steps the start-up bias of these rates, about "
                f"−{self.bias:.2g}, dominates the largest, {top:.2g}. Train for longer, pass "
                "a larger burn_in, or use TangentMap, which has no bias.",
                RuntimeWarning,
                stacklevel=2,
            )
        return exponents

    def directions(self, at: Literal["now", "start"] = "now") -> Tensor:
        """The direction of each exponent, as orthonormal float64 columns of length P.

        Args:
            at: ``"now"`` for where each direction points after the last step, or ``"start"`` for
                the change that it has grown from: of the initial parameters, or at `burn_in`.

        Raises:
            O2Error: If `at` is neither, or no step has been followed yet.
        """
        if at not in ("now", "start"):
            raise O2Error(f"at cannot be {at!r}. Pass 'now' or 'start'.")
        growth = self._read()
        return (growth.now if at == "now" else growth.start).clone()

    @property
    def history(self) -> list[HistoryEntry]:
        """``(step, exponents)`` for every `every`-th step after `burn_in`, and for the latest."""
        if self.steps <= self.burn_in:
            return []
        present = self._read().logs
        logs = present.new_tensor(self._logs).view(-1, len(present))
        past = [(t, row) for t, row in zip(self._times, logs, strict=True) if t < self.steps]
        return [
            HistoryEntry(t, row / (t - self.burn_in)) for t, row in (*past, (self.steps, present))
        ]

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that a resumed run needs. In a game, take it between rounds.

        `torch.load` reads it with ``weights_only=True``.
        """
        return {
            "version": _VERSION,
            "setup": self._setup(),
            "random_start": self._random_start,
            "alignment": self._alignment,
            "counts": list(self._counts),
            "times": torch.tensor(self._times, dtype=torch.int64, device="cpu"),
            "logs": torch.tensor(self._logs, dtype=torch.float64, device="cpu"),
            "estimator": copy.deepcopy(vars(self._estimator)),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue an earlier run. The models and optimizers load their own states.

        Args:
            state: The result of that run's `state_dict`.

        Raises:
            O2Error: If it is no such state, or that run had another `k` or `burn_in`, other
                parameter sizes or another number of optimizers.
        """
        keys = {"version", "setup", "random_start", "counts", "times", "logs", "estimator"}
        if not isinstance(state, Mapping) or state.get("version") != _VERSION or keys - set(state):
            raise O2Error(
                f"This is not a whole Lyapunov state of version {_VERSION}. Pass the result of "
                "state_dict(), from this or an earlier release."
            )
        if state["setup"] != self._setup():
            raise O2Error(
                f"The state is of a run with {state['setup']}, not {self._setup()}. Make the "
                "Lyapunov as that run did."
            )
        if not self._fits(state):
            raise O2Error(
                "This Lyapunov state is damaged: its tangents or its history are missing, or have "
                "other shapes than this run's. Pass the whole result of state_dict()."
            )
        with exact_arithmetic(device := self._players.layout.device):
            copied = replace(Tensor, lambda t: t.to(device, copy=True), dict(state["estimator"]))
        vars(self._estimator).update(copied)
        self._random_start, self._counts = state["random_start"], list(state["counts"])
        self._alignment = state.get("alignment", 0.0)
        self._times = array("q", state["times"].tolist())
        self._logs = array("d", state["logs"].tolist())
        self._growth = None
        self._carrier.restart()
        self._tracker.restart()

    def close(self) -> None:
        """Stop following the optimizers. The results stay readable."""
        self._tracker.close()
        self._carrier.restart()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _setup(self) -> dict[str, Any]:
        """What a run must have in common with this one for its state to be loaded."""
        sizes = [parameter.numel() for parameter in self._players.parameters]
        setup = {"k": self.k, "parameter sizes": sizes, "optimizers": len(self._counts)}
        return setup | ({"burn_in": self.burn_in} if self.burn_in else {})

    def _fits(self, state: Mapping[str, Any]) -> bool:
        """Whether a state with this run's setup has all of its parts, in the right shapes."""
        own, given = vars(self._estimator), state["estimator"]
        try:
            tangents, (rows, columns) = given["blocks"], own["blocks"][THETA].shape
            count = len(given["scales"])
            shape = rows, columns - own["count"] + count
            return (
                own.keys() <= given.keys()
                and count == given["count"]
                and all(block.shape == shape for block in (tangents[THETA], *tangents.values()))
                and (given["start"] is None or given["start"].shape == (rows, count))
                and len(state["counts"]) == len(self._counts)
                and len(state["logs"]) == count * len(state["times"])
            )
        except (KeyError, TypeError, AttributeError):
            return False

    def _read(self) -> Growth:
        """The growth so far, computed at most once for each step."""
        if not self.steps:
            raise O2Error(
                "No step has been followed yet. Call step() on each of the optimizers that were "
                "passed, after making the Lyapunov."
            )
        if self.steps <= self.burn_in:
            raise O2Error(
                f"All {self.steps} steps so far are within burn_in={self.burn_in}. Train on, or "
                "pass a smaller burn_in."
            )
        if self._growth is None:
            with exact_arithmetic(self._players.layout.device):
                self._growth = self._estimator.growth()
        return self._growth

    def _is_idle(self) -> bool:
        """Whether the whole map has yet to start."""
        return self.k == "all" and self.steps < self.burn_in

    def _count_step(self, optimizer: int) -> None:
        before, self._growth = self.steps, None
        self._counts[optimizer] += 1
        if self.steps == before or self.steps < self.burn_in:
            return
        if self.steps == self.burn_in:
            self._end_burn_in()
        elif self.steps % self._history_spacing() == 0:
            self._times.append(self.steps)
            self._logs.extend(self._estimator.logs())

    def _end_burn_in(self) -> None:
        if not isinstance(estimator := self._estimator, GrowthRates):
            return
        drawn = estimator.start
        estimator.restart(self._carrier.waiting_products())
        assert drawn is not None and estimator.start is not None
        # Most directions stay as they are, so what a tangent has turned by is what has grown.
        self._alignment = 1 - (drawn[:, 0] @ estimator.start[:, 0]).item() ** 2

    def _history_spacing(self) -> int:
        if self._every or self.k != "all":
            return self._every or 1
        # An SVD costs as much as many steps: eight for each doubling of time, fewer for large maps.
        counted = self.steps - self.burn_in
        doublings = max(counted.bit_length() - 4, 2 * self._estimator.count.bit_length() - 13, 0)
        return 2**doublings


class _Carrier:
    """Moves an estimator's tangents with each step, and then calls ``on_step(optimizer)``."""

    def __init__(
        self, estimator: Estimator, is_idle: Callable[[], bool], on_step: Callable[[int], None]
    ) -> None:
        self._estimator, self._is_idle, self._on_step = estimator, is_idle, on_step
        self.restart()

    def restart(self) -> None:
        """Drop all but the estimator's present tangents."""
        self._tangents = Tangents(self._estimator.blocks, isinstance(self._estimator, WholeMap))
        self._gradient: TangentProduct | Tensor | None = None

    def waiting_products(self) -> list[Tensor]:
        return list(self._tangents.products.values())

    def before_step(self, step: TangentStep) -> None:
        if not self._is_idle():
            self._gradient = step.begin(self._tangents)
            return
        # A gradient from before the map's start does not depend on the parameters there.
        for hessian in step.put_aside:
            self._tangents.products[hessian] = torch.zeros_like(self._tangents.blocks[THETA])

    def after_step(self, step: TangentStep, optimizer: int) -> None:
        tangents, gradient, self._gradient = self._tangents, self._gradient, None
        if gradient is None:
            tangents.keep_products(step.kept)
        else:
            step.finish(tangents, gradient)
            del gradient
            self._estimator.renormalise(self.waiting_products())
        self._on_step(optimizer)


def _make_estimator(layout: Layout, k: int | None, directions: Tensor | None) -> Estimator:
    """The estimator for `k` exponents, or for all if `k` is `None`."""
    size, device, start = layout.size, layout.device, None
    if directions is not None:
        start = orthonormal_columns(directions, "directions", size).to(device)
        if not start.shape[1] or k not in (None, start.shape[1]):
            raise O2Error(f"directions has {start.shape[1]} columns. Pass one for each exponent.")
    count = (k or size) if start is None else start.shape[1]
    needed = 8 * size * count * _COPIES["rates" if k else "all"]
    what = f"Following {count:,} tangents of {size:,} parameters"
    allocation.require(needed, device, what, "Pass a small integer k, or use TangentMap.")

    def random(columns: int) -> Tensor:
        generator = torch.Generator().manual_seed(0x5EED)
        draws = torch.randn(size, columns, generator=generator, dtype=torch.float64, device="cpu")
        return draws.to(device)

    if k is None:
        return WholeMap(start, random(2))
    return GrowthRates(orthonormal(random(k))[0] if start is None else start)

"""Lyapunov exponents of a training run."""

import copy
import math
import warnings
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from o2grad.curvature.arguments import whole_number
from o2grad.curvature.layout import Layout
from o2grad.dynamics.estimators import Estimator, Growth, GrowthRates, WholeMap
from o2grad.dynamics.graded import orthonormal
from o2grad.dynamics.measures import orthonormal_columns
from o2grad.dynamics.players import Players
from o2grad.dynamics.tracker import Tracker
from o2grad.errors import O2Error
from o2grad.memory import allocation
from o2grad.model import O2Model
from o2grad.state.modes import exact_arithmetic

_VERSION = 1
# Matrices the size of the tangents that a step or a read holds at once, besides optimizer states.
_COPIES = {"rates": 4, "all": 14}


class HistoryEntry(NamedTuple):
    step: int
    exponents: Tensor


Snapshot = HistoryEntry
"""The name under which pickles of version 0.1.0 hold the entries of a history."""


class Lyapunov:
    """Follows each ``optimizer.step()``, and measures how fast it drives nearby runs apart.

    With ``k="all"`` it keeps the whole tangent map ``Y = ∂θ_t/∂θ_0``, and gives ``log σ_i(Y) / t``.
    With an integer it keeps `k` tangents, and gives their QR growth rates. They start at random,
    or from the columns of `directions`. For a game, pass lists. `history` has every `every`-th
    step: by default each for an integer `k`, and ever fewer for ``"all"``.
    """

    def __init__(
        self,
        model: O2Model | Sequence[O2Model],
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        k: int | Literal["all"],
        directions: Tensor | None = None,
        every: int | None = None,
    ) -> None:
        models, optimizers = _listed(model, O2Model), _listed(optimizer, Optimizer)
        self._players = Players(models)
        layout = self._players.layout
        whole = isinstance(k, str) and k == "all"
        self.k = k if whole else whole_number(k, "k, unless it is 'all',", 1, layout.size)
        self._every = None if every is None else whole_number(every, "every")
        self._random_start = not whole and directions is None
        with exact_arithmetic(layout.device):
            self._estimator = _estimator(layout, None if whole else int(self.k), directions)
        self._counts = [0] * len(optimizers)
        # Flat arrays, because thousands of small tensors would fragment the heap.
        self._times, self._logs = array("q"), array("d")
        self._growth: Growth | None = None
        self._tracker = Tracker(self._players, optimizers, self._estimator, self._stepped)

    @property
    def steps(self) -> int:
        """The steps followed; in a game the rounds, which are those of the slowest optimizer."""
        return min(self._counts)

    @property
    def bias(self) -> float:
        """``½ log P / t``: about how far a random start puts the rates too low. Otherwise 0."""
        if not self._random_start:
            return 0.0
        return math.log(self._players.layout.size) / 2 / self.steps if self.steps else math.inf

    def exponents(self) -> Tensor:
        """Per step, descending, in float64. Those too small to resolve come last, as NaN."""
        exponents = self._read().logs / self.steps
        if self.bias > abs(top := exponents[0].item()) / 2:
            warnings.warn(
                f"After {self.steps} steps the start-up bias of these rates, about "
                f"−{self.bias:.2g}, dominates the largest, {top:.2g}. Train for longer, or use "
                "k='all'.",
                RuntimeWarning,
                stacklevel=2,
            )
        return exponents

    def directions(self, at: Literal["now", "start"] = "now") -> Tensor:
        """An orthonormal column for each exponent: where it points now, or where it started."""
        if at not in ("now", "start"):
            raise O2Error(f"at cannot be {at!r}. Pass 'now' or 'start'.")
        growth = self._read()
        return (growth.now if at == "now" else growth.start).clone()

    @property
    def history(self) -> list[HistoryEntry]:
        """Pairs of a step and the exponents up to it. The last is the present."""
        if not self.steps:
            return []
        present = self._read().logs
        logs = present.new_tensor(self._logs).view(-1, len(present))
        past = [(t, row) for t, row in zip(self._times, logs, strict=True) if t < self.steps]
        return [HistoryEntry(t, row / t) for t, row in (*past, (self.steps, present))]

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that a resumed run needs, which `torch.load` reads with `weights_only`."""
        return {
            "version": _VERSION,
            "setup": self._setup(),
            "random_start": self._random_start,
            "counts": list(self._counts),
            "times": torch.tensor(self._times, dtype=torch.int64, device="cpu"),
            "logs": torch.tensor(self._logs, dtype=torch.float64, device="cpu"),
            "estimator": copy.deepcopy(vars(self._estimator)),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue that run. The models and optimizers load their own states."""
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
        with exact_arithmetic(device := self._players.layout.device):
            vars(self._estimator).update(_copied(state["estimator"], device))
        self._random_start, self._counts = state["random_start"], list(state["counts"])
        self._times = array("q", state["times"].tolist())
        self._logs = array("d", state["logs"].tolist())
        self._growth = None
        self._tracker.restart()

    def close(self) -> None:
        """Stop following. The results stay readable."""
        self._tracker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _setup(self) -> dict[str, Any]:
        sizes = [parameter.numel() for parameter in self._players.parameters]
        return {"k": self.k, "parameter sizes": sizes, "optimizers": len(self._counts)}

    def _read(self) -> Growth:
        if not self.steps:
            raise O2Error(
                "No step has been followed yet. Call step() on each of the optimizers that were "
                "passed, after making the Lyapunov."
            )
        if self._growth is None:
            with exact_arithmetic(self._players.layout.device):
                self._growth = self._estimator.growth()
        return self._growth

    def _stepped(self, optimizer: int) -> None:
        before, self._growth = self.steps, None
        self._counts[optimizer] += 1
        if self.steps > before and self.steps % self._spacing() == 0:
            self._times.append(self.steps)
            self._logs.extend(self._estimator.logs())

    def _spacing(self) -> int:
        if self._every or self.k != "all":
            return self._every or 1
        # An SVD costs as much as many steps: eight for each doubling of time, fewer for large maps.
        doublings = max(self.steps.bit_length() - 4, 2 * self._estimator.count.bit_length() - 13, 0)
        return 2**doublings


def _listed(given: Any, kind: type) -> list[Any]:
    items = list(given) if isinstance(given, list | tuple) else [given]
    items = [item.module if isinstance(item, DistributedDataParallel) else item for item in items]
    if not items or not all(isinstance(item, kind) for item in items):
        found = ", ".join(type(item).__name__ for item in items) or "an empty list"
        raise O2Error(
            f"Lyapunov needs an {kind.__name__} or a list of them, not {found}. Call it as "
            "Lyapunov(O2Model(net, criterion), optimizer, k=...)."
        )
    return items


def _estimator(layout: Layout, k: int | None, directions: Tensor | None) -> Estimator:
    size, device, start = layout.size, layout.device, None
    if directions is not None:
        start = orthonormal_columns(directions, "directions", size).to(device)
        if not start.shape[1] or k not in (None, start.shape[1]):
            raise O2Error(f"directions has {start.shape[1]} columns. Pass one for each exponent.")
    count = (k or size) if start is None else start.shape[1]
    needed = 8 * size * count * _COPIES["rates" if k else "all"]
    what = f"Following {count:,} tangents of {size:,} parameters"
    allocation.require(needed, device, what, "Pass a small integer k.")

    def random(columns: int) -> Tensor:
        generator = torch.Generator().manual_seed(0x5EED)
        draws = torch.randn(size, columns, generator=generator, dtype=torch.float64, device="cpu")
        return draws.to(device)

    if k is None:
        return WholeMap(start, random(2))
    return GrowthRates(orthonormal(random(k))[0] if start is None else start)


def _copied(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {key: _copied(item, device) for key, item in value.items()}
    return value.to(device, copy=True) if isinstance(value, Tensor) else value

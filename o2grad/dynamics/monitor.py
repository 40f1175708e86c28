"""`Monitor`: the sharpness of the loss during training."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from o2grad import internals
from o2grad.curvature import preconditioning
from o2grad.curvature.arguments import positive, whole_number
from o2grad.curvature.dataset.items import check_loader
from o2grad.curvature.hessian import Hessian
from o2grad.dynamics import stability
from o2grad.dynamics.players import Players
from o2grad.dynamics.step_losses import StepLosses
from o2grad.dynamics.tracker import is_replay
from o2grad.errors import DivergedError, NotFiniteError, O2Error
from o2grad.linalg import tracking
from o2grad.linalg.tracking import Guard
from o2grad.model import O2Model
from o2grad.state.modes import exact_arithmetic
from o2grad.timing import progress

_VERSION = 1
# `tracking.follow` keeps one more vector, its guard, for the eigenvalue below those recorded. That
# is refined once in this many steps, since a Krylov space gains far more than single products do.
_SEARCH_STEPS = 8
# The guard then gets one product for each step between entries, but at most this many, as a random
# guard does.
_LONG_SEARCH = 16
_NO_LOSS = (
    "The Monitor has seen no watched backward before this step. Take the loss from "
    "model.criterion or model.watch, outside torch.compile, or pass the Monitor fixed `batches`."
)

Log = Callable[[dict[str, float]], object]


class Monitor:
    """Follows ``optimizer.step()``, and records the top of the Hessian's spectrum.

    Train as usual, with each loss from `model.criterion` or `model.watch`; the run is bit for bit
    the same. The Hessian is that of the step's own loss, summed over accumulated backwards. It is
    taken before the step, by those of the model's trainable parameters that the optimizer has. As a
    context manager, the monitor calls `close` at the end.

    Args:
        model: The `O2Model`.
        optimizer: Any optimizer of its parameters.
        every: The steps from one entry to the next. The first step has one.
        top: How many of the largest eigenvalues to follow.
        traces: Also record each layer's trace: from this many probes, or exactly if `True`.
        batches: A loader or a list, as for `O2Model.hessian_over`, to read in place of the step's
            own batches. That needs no watched loss, and also works under autocast.
        log: Gets each entry: a callable such as ``wandb.log``, or TensorBoard's `SummaryWriter`.
        tol: The largest residual of an eigenvalue, relative to the sharpness. The eigenvalue's
            error is usually below a third of that.

    Attributes:
        history: The entries, each a flat dict of numbers. ``"step"`` counts the steps before it.
            ``"sharpness"`` is the largest eigenvalue, and ``"eigenvalue_2"`` and so on the next.
            Adam and RMSprop add ``"preconditioned_sharpness"``. The key with ``"_residual"``
            appended bounds each one's distance from a true eigenvalue. ``"threshold"`` is where
            SGD's sharpness, or the preconditioned one, makes the step unstable. Traces are under
            ``"trace/<layer>"`` and ``"trace_error/<layer>"``. A loss that is not finite gives NaN.

    Raises:
        O2Error: If an argument is unfit. ``optimizer.step()`` raises it, after the step, if its
            gradients are from no watched backward, or if the graph cannot be read.

    >>> model = O2Model(torch.nn.Linear(1, 1, bias=False))
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    >>> monitor = Monitor(model, optimizer)
    >>> model.watch(3 * model.module.weight.square().sum()).backward()
    >>> optimizer.step()
    >>> monitor.history
    [{'step': 0, 'sharpness': 6.0, 'sharpness_residual': 0.0, 'threshold': 8.0}]
    """

    def __init__(
        self,
        model: O2Model,
        optimizer: Optimizer,
        *,
        every: int = 1,
        top: int = 1,
        traces: int | bool | None = None,
        batches: Iterable[Any] | None = None,
        log: Any = None,
        tol: float = 0.03,
    ) -> None:
        internals.require_names()
        inner: Any = model.module if isinstance(model, DistributedDataParallel) else model
        model = inner
        if not (isinstance(model, O2Model) and isinstance(optimizer, Optimizer)):
            raise O2Error(
                f"Monitor needs an O2Model and its optimizer, not a {type(model).__name__} and a "
                f"{type(optimizer).__name__}. Pass O2Model(net, criterion), and then its optimizer."
            )
        self._model, self._optimizer, self._log = model, optimizer, _as_callable(log)
        size = sum(p.numel() for p in self._optimized())
        self._every, self._top = whole_number(every, "every"), whole_number(top, "top", most=size)
        is_flag = traces is None or isinstance(traces, bool)
        self._probes = None if is_flag else whole_number(traces, "traces", least=2)
        self._has_traces, self._tol, self._batches = bool(traces), positive(tol, "tol"), batches
        self.history: list[dict[str, float]] = []
        self._step, self._vectors, self._guards = 0, dict[str, Tensor](), dict[str, Guard]()
        self._losses = StepLosses(optimizer)
        self._fixed: Hessian | None = None
        """The Hessian of the `batches`, from just before a step until just after it."""
        if batches is None:
            model._watcher.follow(self._losses)
        else:
            check_loader(batches)
        self._hooks = [
            optimizer.register_step_pre_hook(self._before),
            optimizer.register_step_post_hook(self._after),
        ]

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that a resumed run needs, which loads with ``weights_only=True``."""
        state = {"step": self._step, "history": self.history, "vectors": self._vectors}
        guards = {name: list(guard) for name, guard in self._guards.items()}
        return {"version": _VERSION, **copy.deepcopy(state), "guards": guards}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue an earlier run. The model and the optimizer load their own states.

        Args:
            state: The result of that run's `state_dict`.

        Raises:
            O2Error: If it is no such state.
        """
        match state:
            case {
                "version": 1,
                "step": int(step),
                "history": [*history],
                "vectors": {**vectors},
                "guards": {**guards},
            } if (
                step >= 0
                and all(isinstance(entry, Mapping) for entry in history)
                and all(isinstance(rows, Tensor) for rows in vectors.values())
                and all(isinstance(g, list) and len(g) == len(Guard()) for g in guards.values())
            ):
                self.history[:] = map(dict, history)
                self._vectors = copy.deepcopy(dict(state["vectors"]))
                self._guards = {name: Guard(*g) for name, g in state["guards"].items()}
                self._go_to(step)
            case _:
                raise O2Error(
                    f"This is not a whole Monitor state of version {_VERSION}. Pass the result of "
                    "state_dict(), from this or an earlier release."
                )

    def close(self) -> None:
        """Stop following the optimizer. The `history` stays."""
        for hook in self._hooks:
            hook.remove()
        self._model._watcher.followers.discard(self._losses)
        self._losses.kept.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _optimized(self) -> Sequence[Tensor]:
        own = {id(p) for group in self._optimizer.param_groups for p in group["params"]}
        if not (found := [p for p in self._model.module.parameters() if id(p) in own]):
            raise O2Error(
                "The optimizer has none of the model's parameters. Pass the one that was made "
                "from model.parameters()."
            )
        return found

    def _go_to(self, step: int) -> None:
        self._step, self._fixed = step, None
        self._losses.is_on = step % self._every == 0
        self._losses.mark(is_in_step=False)
        self._losses.kept.clear()

    def _before(self, *_: Any) -> None:
        if is_replay():
            return
        self._losses.mark(is_in_step=True)
        self._losses.drop_zeroed()
        if self._losses.is_on and self._batches is not None:
            with suppress(DivergedError, NotFiniteError):
                self._fixed = self._model.hessian_over(self._batches)

    def _after(self, *_: Any) -> None:
        # A subclass that calls `super().step()` runs the hooks twice.
        if is_replay() or not self._losses.is_in_step:
            return
        try:
            entry = self._entry() if self._losses.is_on else None
        finally:
            self._go_to(self._step + 1)
        if entry:
            self.history.append(entry)
            self._log(dict(entry))

    def _entry(self) -> dict[str, float] | None:
        """The entry of the step just taken, or `None` if that step had no loss and no gradient."""
        if self._batches is None and not self._losses.kept:
            if self._losses.has_gradient():
                raise O2Error(_NO_LOSS)
            return None
        entry = self._measurements()
        if (threshold := stability.threshold(self._optimizer)) is not None:
            entry["threshold"] = threshold
        return entry

    def _measurements(self) -> dict[str, float]:
        """The step's eigenvalues and traces. After divergence, NaN under the last entry's keys."""
        entry: dict[str, float] = {"step": self._step, "sharpness": math.nan}
        # A run that diverges goes on as it would without a monitor.
        with (
            suppress(DivergedError, NotFiniteError),
            progress.reading("Monitor", self._model._shows_progress()),
        ):
            if h := self._hessian():
                with exact_arithmetic(h._layout.device), progress.aside():
                    self._measure(h, entry)
                return entry
        return {key: math.nan for last in self.history[-1:] for key in last} | entry

    def _hessian(self) -> Hessian | None:
        """The Hessian of the step just taken, or `None` if its loss is not finite."""
        h = self._fixed
        if self._batches is None:
            players, kept = Players([self._model]), self._losses.kept
            first, *others = (players.hessian(roots, players.ranks()) for roots, _ in kept)
            h = sum(others, first)
        if h is None:
            return None
        own, layout = set(map(id, self._optimized())), h._layout
        names = [
            e.name for e, p in zip(layout.entries, layout.parameters, strict=True) if id(p) in own
        ]
        h = h.restrict(*names) if len(names) < len(layout.entries) else h
        return -h if all(group.get("maximize") for group in self._optimizer.param_groups) else h

    def _measure(self, h: Hessian, entry: dict[str, float]) -> None:
        names = ["sharpness", *(f"eigenvalue_{rank}" for rank in range(2, self._top + 1))]
        entry |= self._followed(h, names, None)
        if (scale := preconditioning.scale_so_far(self._optimizer, h._layout)) is not None:
            entry |= self._followed(h, ["preconditioned_sharpness"], scale)
        if self._has_traces:
            for layer, (value, error) in h.traces(self._probes, seed=self._step).items():
                entry |= {f"trace/{layer}": float(value), f"trace_error/{layer}": float(error)}

    def _followed(self, h: Hessian, names: list[str], scale: Tensor | None) -> dict[str, float]:
        """The largest eigenvalues under these `names`, with rows and columns times `scale`."""
        layout = h._layout
        shape = min(len(names) + 1, layout.size), layout.size
        count = 4 * tracking.MOST_BLOCKS * math.prod(shape) * layout.dtype.itemsize
        operator = h._operator.reserving(count, "This Monitor's search", "Pass a smaller `top`.")

        def times(rows: Tensor) -> Tensor:
            if scale is None:
                return operator.times(rows.T).T
            return operator.times((rows * scale).T).T.mul_(scale)

        generator = torch.Generator(layout.device).manual_seed(self._step)
        is_due = self._step % _SEARCH_STEPS < self._every
        patience = is_due * min(max(self._every, tracking.SHORT_SEARCH), _LONG_SEARCH)
        key = names[0]
        start, guard = self._vectors.get(key), self._guards.get(key, Guard())
        if start is None or start.shape != shape:
            start, patience = operator.zeros(*shape).normal_(generator=generator), _LONG_SEARCH
            guard = Guard()
        start = start.to(layout.device, layout.dtype)
        found, self._guards[key] = tracking.follow(
            times, start, guard, len(names), self._tol, patience, generator
        )
        self._vectors[key] = found.vectors
        entries: dict[str, float] = {}
        for name, value, residual in zip(names, found.values, found.residuals, strict=False):
            entries |= {name: value, f"{name}_residual": residual}
        return entries


def _as_callable(log: Any) -> Log:
    def write_scalars(entry: dict[str, float]) -> None:
        step = entry.pop("step")
        for name, value in entry.items():
            log.add_scalar(name, value, step)

    if hasattr(log, "add_scalar"):
        return write_scalars
    if not (log is None or callable(log)):
        raise O2Error(
            f"log cannot be {log!r}. Pass a function that takes a dict, such as wandb.log, or a "
            "SummaryWriter."
        )
    return log or (lambda entry: None)

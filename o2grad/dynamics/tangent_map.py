"""`TangentMap`: the derivative of a whole training run, read by passes forward and back."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from o2grad.curvature.arguments import as_columns, as_rows, one_of, positive, whole_number
from o2grad.dynamics import passes
from o2grad.dynamics.clipping import Threshold
from o2grad.dynamics.estimators import Growth
from o2grad.dynamics.recording import Recording
from o2grad.dynamics.singular import SingularSearch
from o2grad.dynamics.tracker import Training
from o2grad.errors import O2Error
from o2grad.memory.sizes import parse_bytes
from o2grad.model import O2Model
from o2grad.timing import progress


class TangentMap:
    """The derivative ``Y = ∂θ_T/∂θ_0`` of a training run's last parameters by its first.

    Making it runs ``step(0) … step(steps − 1)``, and leaves the model, the optimizer and the random
    generators as that loop would. The P × P matrix is never formed: each product with it is a pass
    over the run. Unlike `Lyapunov` with an integer `k`, it gives the top exponents without bias.

    `step` is called again: once for step 0 as a check, and in each pass for the steps that did not
    fit in the budget. Modules, optimizers, schedulers and generators that it names are rewound for
    that. They are put back afterwards, and so are its lists, counters and running averages. What it
    prints, or sends to a library's logger, appears again.

    Args:
        model: The `O2Model`, or a list with one for each player of a game.
        optimizer: Its optimizer, or a list of several: `CGD`, or any of `torch.optim` but `LBFGS`.
        step: A function that takes step `t` of training, from ``zero_grad()`` to
            ``optimizer.step()``, with each loss from `model.criterion` or `model.watch`. In a game
            it plays one round.
        steps: The number of steps, T.
        memory_budget: The most that the steps' tapes and the checkpoints may take, in bytes or as
            text such as ``"2GB"``. By default it is an eighth of the free memory, and on the CPU
            at most 256 MiB, unless the run needs more.
        clip_norm: The threshold with which `step` calls `clip_grad_norm_`, or a list with one, or
            `None`, for each optimizer. Each step is checked against it.
        clip_value: Likewise for `clip_grad_value_`.

    Raises:
        O2Error: If an argument is unfit, a step cannot be followed, `step` does not repeat, or the
            budget is too small. The steps up to there stay taken.

    Example:
        >>> model = O2Model(torch.nn.Linear(1, 1, bias=False))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
        >>> def step(t):
        ...     optimizer.zero_grad()
        ...     model.watch(model.module.weight.square().sum()).backward()
        ...     optimizer.step()
        >>> Y = TangentMap(model, optimizer, step, 3)
        >>> round((Y @ torch.ones(1)).item(), 6)  # Each step halves any difference.
        0.125
    """

    __array_ufunc__ = None

    def __init__(
        self,
        model: O2Model | Sequence[O2Model],
        optimizer: Optimizer | Sequence[Optimizer],
        step: Callable[[int], object],
        steps: int,
        *,
        memory_budget: int | str | None = None,
        clip_norm: Threshold = None,
        clip_value: Threshold = None,
    ) -> None:
        training = Training.of("TangentMap", model, optimizer, clip_norm, clip_value)
        if not callable(step):
            raise O2Error(
                f"step must be a function, not a {type(step).__name__}. Pass one that takes step "
                "t of training when it is called as step(t)."
            )
        if training.players.ranks().size > 1:
            raise O2Error(
                "TangentMap cannot repeat steps across the ranks of DistributedDataParallel. Run "
                "it in one process, or use Lyapunov."
            )
        count = whole_number(steps, "steps")
        budget = None if memory_budget is None else parse_bytes(memory_budget, "memory_budget")
        self._layout, self._model = training.players.layout, training.models[0]
        self._growth: Growth | None = None
        self._request: tuple[int, float] | None = None
        """The `k` and `tol` for which `_growth` was found."""
        with progress.reading("TangentMap()", self._shows_progress()):
            self._run = Recording(training, step, count, budget)

    @property
    def shape(self) -> torch.Size:
        """``(P, P)``, where P counts the trainable entries of all models."""
        return torch.Size([self._layout.size] * 2)

    @property
    def steps(self) -> int:
        """The number of steps, as given."""
        return self._run.count

    def __repr__(self) -> str:
        return f"TangentMap({self._layout.size} × {self._layout.size}, {self.steps} steps)"

    @progress.read(name="Y @ v")
    def __matmul__(self, v: Tensor) -> Tensor:
        """How the last parameters change if the first change by `v`, in float64.

        Args:
            v: A vector of P entries, or a P × k matrix. The result has the same shape.

        Raises:
            O2Error: If `v` is unfit, the result overflows, or `step` does not repeat.
        """
        columns = as_columns(v, self._layout.size, "Y @ v")
        return self._product(columns, backward=False).reshape(v.shape)

    @progress.read(name="v @ Y")
    def __rmatmul__(self, v: Tensor) -> Tensor:
        """The gradient by the first parameters of a quantity whose gradient by the last is `v`.

        Args:
            v: A vector of P entries, or a k × P matrix. The result has that shape, in float64.

        Raises:
            O2Error: If `v` is unfit, the result overflows, or `step` does not repeat.
        """
        rows = as_rows(v, self._layout.size, "v @ Y")
        return self._product(rows.T, backward=True).T.reshape(v.shape)

    @progress.read()
    def exponents(self, k: int, *, tol: float = 1e-2) -> Tensor:
        """The `k` largest Lyapunov exponents ``log σ_i(Y) / steps``, descending, in float64.

        The growth may be far beyond the range of float64. A direction that a step has wiped out
        has NaN. One that grows by less than about 1% in all may need a smaller `tol` to be found.

        Args:
            k: How many.
            tol: The residuals bound each exponent's error to this share of its size, or to
                ``0.1 · tol / steps`` if that is more. The true error is usually far smaller.

        Raises:
            O2Error: If an argument is unfit, rounding keeps the result from settling to `tol`, or
                `step` does not repeat.
        """
        layout = self._layout
        request = whole_number(k, "k", 1, layout.size), positive(tol, "tol")
        if self._growth is None or request != self._request:
            with torch.inference_mode(False):
                search = SingularSearch(
                    self._run, layout.size, layout.dtype, layout.device, request[1]
                )
                self._growth, self._request = search.top(request[0]), request
        return self._growth.logs / self.steps

    def directions(self, at: Literal["now", "start"] = "now") -> Tensor:
        """The directions of the latest `exponents`, as orthonormal float64 columns of length P.

        Args:
            at: ``"now"`` for where each direction points after the last step, or ``"start"`` for
                the change of the initial parameters that it has grown from.

        Raises:
            O2Error: If `at` is neither, or `exponents` has not been called.
        """
        one_of(at, "at", ("now", "start"))
        if self._growth is None:
            raise O2Error("The directions are found with the exponents. Call exponents(k) first.")
        return (self._growth.now if at == "now" else self._growth.start).clone()

    def _product(self, columns: Tensor, backward: bool) -> Tensor:
        with torch.inference_mode(False):
            columns = columns.to(self._layout.device, torch.float64, copy=True)
            result = passes.product(self._run, columns, backward) if columns.numel() else columns
        if not result.isfinite().all():
            raise O2Error(
                "This product has grown beyond the range of float64. Take fewer steps, or read "
                "exponents() and directions(), which have no such limit."
            )
        return result

    def _shows_progress(self) -> bool | None:
        return self._model._shows_progress()

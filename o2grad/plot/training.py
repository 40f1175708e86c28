"""Pictures of a training run's sharpness, and of the loss around a model's parameters."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from o2grad.curvature.arguments import as_columns, positive, whole_number
from o2grad.dynamics.monitor import Monitor
from o2grad.errors import DivergedError, O2Error
from o2grad.inference.structure import hessian_over, loss_of
from o2grad.model import O2Model
from o2grad.plot.axes import axes_or_new
from o2grad.state.snapshot import preserved
from o2grad.timing import progress

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def monitor(run: Monitor | Sequence[Mapping[str, float]], *, ax: "Axes | None" = None) -> "Axes":
    """Plot the sharpness over the steps, with the optimizer's stability threshold.

    Each eigenvalue has a band of its residual. For Adam and RMSprop the threshold is that of the
    preconditioned sharpness, which is plotted too, on a log axis.

    Args:
        run: A `Monitor` or one of its callbacks, or its `history`.
        ax: The matplotlib `Axes` to draw on; by default a new figure's.

    Returns:
        The `Axes`.

    Raises:
        O2Error: If `run` is none of those, its history is empty, or matplotlib is missing.
    """
    entries: Any = getattr(run, "history", run)
    if not (isinstance(entries, Sequence) and all(isinstance(e, Mapping) for e in entries)):
        raise O2Error(f"This plot needs a Monitor, not a {type(run).__name__}. Pass one.")
    history = [entry for entry in entries if "sharpness" in entry]
    if not history:
        raise O2Error("The history is empty. Take some steps before plotting it.")
    ax, keys = axes_or_new(ax), dict.fromkeys(itertools.chain(*history))

    def column(key: str) -> Any:
        return np.array([entry.get(key, np.nan) for entry in history])

    steps = column("step")
    marker = "o" if len(steps) == 1 else None
    for key in (key for key in keys if f"{key}_residual" in keys):
        values, residuals = column(key), column(f"{key}_residual")
        (line,) = ax.plot(steps, values, label=key.replace("_", " "), linewidth=1.2, marker=marker)
        ax.fill_between(
            steps,
            values - residuals,
            values + residuals,
            color=line.get_color(),
            alpha=0.2,
            linewidth=0,
        )
    if "threshold" in keys:
        ax.plot(steps, column("threshold"), "k--", lw=1, marker=marker, label="stability threshold")
    ax.set(xlabel="step", ylabel="eigenvalue")
    ax.set_yscale("log" if "preconditioned_sharpness" in keys else "linear")
    ax.legend()
    return ax


def landscape(
    model: O2Model,
    batches: Iterable[Any],
    directions: Tensor | None = None,
    *,
    radius: float = 1.0,
    points: int = 21,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot the loss in a plane through the model's parameters, which are put back afterwards.

    Args:
        model: A model with a criterion.
        batches: A loader or a list, as for `O2Model.hessian_over`, or one pair of tensors. Each
            point of the grid goes through them.
        directions: The plane's axes, as P × 2; by default the Hessian's two top eigenvectors.
        radius: How far to go along each direction, in multiples of it.
        points: The points of the grid along each direction.
        ax: The matplotlib `Axes` to draw on; by default a new figure's.

    Returns:
        The `Axes`. Where the loss is not finite, it is blank.

    Raises:
        O2Error: If an argument is unfit, or matplotlib is missing.
    """
    if not isinstance(model, O2Model):
        raise O2Error(f"This plot needs an O2Model, not a {type(model).__name__}. Wrap the net.")
    grid = np.linspace(-1, 1, whole_number(points, "points", 2)) * positive(radius, "radius")
    with progress.reading("plot.landscape()", model._shows_progress()):
        with progress.aside():
            h, labels = hessian_over(model, batches), ["first direction", "second direction"]
            if directions is None:
                values, directions = h.top(2, tol=1e-3)
                labels = [f"eigenvector with λ = {value:.3g}" for value in values.tolist()]
        directions = as_columns(directions, h.shape[0], "landscape(directions)")
        if directions.shape[1] != 2:
            raise O2Error(f"A plane needs two directions, not {directions.shape[1]}. Pass P × 2.")
        parameters = h._layout.parameters
        centre, losses = h.flatten(parameters), []
        with preserved(model):
            for second, first in progress.track(itertools.product(grid, grid)):
                moved = centre + directions.to(centre) @ centre.new_tensor([first, second])
                with torch.no_grad():
                    for parameter, value in zip(
                        parameters, h.unflatten(moved).values(), strict=True
                    ):
                        parameter.copy_(value)
                try:
                    losses.append(loss_of(hessian_over(model, batches)))
                except DivergedError:
                    losses.append(np.nan)
    ax = axes_or_new(ax)
    shown = ax.contourf(grid, grid, np.reshape(losses, (points, points)), levels=20)
    ax.figure.colorbar(shown, ax=ax, label="loss")
    ax.plot(0, 0, "w+")
    ax.locator_params(nbins=5)
    ax.set(xlabel=labels[0], ylabel=labels[1], aspect="equal")
    return ax

"""Plots of exponents, perturbations, subspaces and the distance between twins."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from o2grad import dynamics
from o2grad.curvature.arguments import whole_number
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.spectrum import Spectrum
from o2grad.dynamics.twins import Series
from o2grad.errors import O2Error
from o2grad.plot.axes import axes_or_new, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def exponents(
    run: dynamics.Lyapunov | Series, *, label: str | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Plot Lyapunov exponents by rank. The ranks of unresolved ones are shaded.

    Args:
        run: A `Lyapunov`, or its ``exponents()``.
        label: The curve's name in a legend.
        ax: The matplotlib `Axes` to draw on; by default a new figure's.

    Returns:
        The `Axes`.

    Raises:
        O2Error: If the run has no step yet, or matplotlib is missing.
    """
    values = _array(run.exponents() if isinstance(run, dynamics.Lyapunov) else run)
    ax = _by_rank(values, "Lyapunov exponent per step", label, ax)
    if unresolved := int(np.isnan(values).sum()):
        ends = (len(values) - unresolved + 0.5, len(values) + 0.5)
        ax.axvspan(*ends, color="0.85", zorder=0, label=f"{unresolved:,} unresolved")
        ax.legend()
    return ax


def local_exponents(
    hessian: Hessian | Spectrum | Tensor,
    lr: float,
    *,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot by rank how fast one step of SGD stretches each eigenvector: ``log |1 − lr λ|``.

    Args:
        hessian: A `Hessian`, a `Spectrum`, or a symmetric matrix.
        lr: The learning rate.
        label: The curve's name in a legend.
        ax: The matplotlib `Axes` to draw on; by default a new figure's.

    Returns:
        The `Axes`.

    Raises:
        O2Error: If `lr` is negative, the matrix is not symmetric and finite, or matplotlib is
            missing.
    """
    return _by_rank(_array(dynamics.local_exponents(hessian, lr)), "local exponent", label, ax)


def exponent_history(
    run: dynamics.Lyapunov | Sequence[tuple[int, Tensor]], top: int = 5, *, ax: "Axes | None" = None
) -> "Axes":
    """Plot the largest Lyapunov exponents over time, with any start-up bias shaded.

    Where the bias dwarfs the exponents, the axis is logarithmic beyond them.

    Args:
        run: A `Lyapunov`, or its `history`.
        top: How many exponents to plot.
        ax: The matplotlib `Axes` to draw on; by default a new figure's.

    Returns:
        The `Axes`.

    Raises:
        O2Error: If an argument is unfit, the history is empty, or matplotlib is missing.
    """
    history = run.history if isinstance(run, dynamics.Lyapunov) else run
    if not isinstance(history, Sequence):
        raise O2Error(f"A {type(run).__name__} has no history of exponents. Pass a Lyapunov.")
    top = whole_number(top, "top")
    if not history:
        raise O2Error("The history is empty. Take some steps before plotting it.")
    steps = np.array([step for step, _ in history])
    values = _array(torch.stack([row[:top] for _, row in history]))
    ax = axes_or_new(ax)
    ax.axhline(0, color="0.6", linewidth=0.8)
    ax.plot(steps, values, label=[f"$\\lambda_{{{i + 1}}}$" for i in range(values.shape[1])])
    if isinstance(run, dynamics.Lyapunov) and run.bias:
        bias = run.bias * (run.steps - run.burn_in) / (steps - run.burn_in)
        ax.fill_between(steps, -bias, color="0.9", label="start-up bias")
        reach = 1.1 * max(np.nan_to_num(abs(values)).max(), bias[-1])
        if bias[0] > 10 * reach:
            _compress_below(ax, reach, bias[0])
    ax.set(xlabel="step", ylabel="exponent per step")
    ax.set_xscale("log" if steps[-1] >= 20 * steps[0] else "linear")
    ax.legend()
    return ax


def twin_distances(distances: Mapping[str, Series], *, ax: "Axes | None" = None) -> "Axes":
    """Plot the distance between twins over time, on a log axis.

    Args:
        distances: For each curve's name, the distances after steps 1, 2 and so on.
        ax: The matplotlib `Axes` to draw on; by default a new figure's.

    Returns:
        The `Axes`.

    Raises:
        O2Error: If matplotlib is missing.
    """
    ax = axes_or_new(ax)
    curves = [_array(curve) for curve in distances.values()]
    lines = [ax.plot(np.arange(1, len(curve) + 1), curve)[0] for curve in curves]
    ax.set(xlabel="step", ylabel="distance", yscale="log")
    ax.legend(lines, [literal(str(name)) for name in distances])
    return ax


def distance_fit(
    steps: Series, distances: Series, fit: dynamics.DistanceFit, *, ax: "Axes | None" = None
) -> "Axes":
    """Plot the distance between twins, and the law that was fitted to it.

    Args:
        steps: The steps at which it was measured.
        distances: The distance at each.
        fit: The result of `o2grad.dynamics.fit_distance`.
        ax: The matplotlib `Axes` to draw on; by default a new figure's.

    Returns:
        The `Axes`.

    Raises:
        O2Error: If matplotlib is missing.
    """
    ax, times = axes_or_new(ax), _array(steps)
    ax.plot(times, _array(distances), label="measured")
    law = f"$d^2 = \\varepsilon^2 + at + bt^2$, $R^2$ = {fit.r_squared:.3f}"
    ax.plot(times, _array(fit(steps)), "k--", label=law)
    ax.set(xlabel="step", ylabel="distance")
    ax.legend()
    return ax


def subspace_similarity(subspaces: Mapping[str, Tensor], *, ax: "Axes | None" = None) -> "Axes":
    """Plot the similarity of each pair of subspaces, with that of random ones in brackets.

    Args:
        subspaces: For each name, the P × k columns that span a subspace.
        ax: The matplotlib `Axes` to draw on; by default a new figure's.

    Returns:
        The `Axes`.

    Raises:
        O2Error: If there is no subspace, the columns of one are dependent, or matplotlib is
            missing.
    """
    if not (spans := list(subspaces.values())):
        raise O2Error("There are no subspaces to compare. Pass {name: P × k tensor}.")
    table = np.eye(len(spans))
    for i, j in zip(*np.triu_indices(len(spans), 1), strict=True):
        table[i, j] = table[j, i] = dynamics.subspace_similarity(spans[i], spans[j])
    ax = axes_or_new(ax)
    ax.imshow(table, vmin=0, vmax=1, cmap="Blues")
    for (i, j), value in np.ndenumerate(table):
        chance = max(spans[i].numel(), spans[j].numel()) / len(spans[i]) ** 2
        text = "1" if i == j else f"{value:.2f}\n({chance:.2g})"
        ax.text(j, i, text, ha="center", va="center", color="white" if value > 0.6 else "black")
    names = [literal(str(name)) for name in subspaces]
    ax.set_xticks(range(len(names)), names, rotation=30, ha="right")
    ax.set_yticks(range(len(names)), names)
    ax.set_title("subspace similarity (at random)")
    return ax


def _compress_below(ax: "Axes", reach: float, depth: float) -> None:
    """Make the y axis linear within ±`reach`, and logarithmic from there down to −`depth`."""
    from matplotlib.ticker import MaxNLocator

    ax.set_yscale("symlog", linthresh=reach, linscale=2)
    near = np.asarray(MaxNLocator(4, steps=[1, 2, 5]).tick_values(-reach, reach))
    decades = np.arange(np.ceil(np.log10(2 * reach)), np.log10(depth))
    ticks = [*-(10**decades), *near[abs(near) <= reach]]
    ax.set_yticks(ticks, [f"{tick:g}".replace("-", "−") for tick in ticks])
    ax.set_ylim(-1.3 * depth, 2 * reach)


def _by_rank(values: NDArray[Any], what: str, label: str | None, ax: "Axes | None") -> "Axes":
    ax = axes_or_new(ax)
    ax.axhline(0, color="0.6", linewidth=0.8)
    ax.plot(np.arange(1, len(values) + 1), values, ".-", ms=3, label=label and literal(label))
    ax.set(xlabel="rank", ylabel=what)
    ax.locator_params(axis="x", integer=True)
    if label:
        ax.legend()
    return ax


def _array(values: Series) -> NDArray[Any]:
    try:
        return torch.as_tensor(values, dtype=torch.float64).detach().cpu().numpy()
    except (TypeError, ValueError) as error:
        raise O2Error(
            f"This plot needs numbers, not a {type(values).__name__}. Pass a tensor or a list."
        ) from error

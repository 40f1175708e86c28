"""Pictures of a Hessian, of its spectrum, of its estimated density and of its layers' traces."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from o2grad.curvature import explain
from o2grad.curvature.arguments import positive
from o2grad.curvature.estimates import Trace
from o2grad.curvature.hessian import Hessian
from o2grad.curvature.iterative import Density
from o2grad.curvature.spectrum import Spectrum
from o2grad.errors import O2Error
from o2grad.linalg.eigen import all_finite
from o2grad.linalg.wide import widened
from o2grad.plot.axes import axes_or_new, literal
from o2grad.timing import progress

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PIXELS = 800
MOST_LABELS = 30
TRACE_PROBES = 32
INCHES_PER_ROW = 0.18


def hessian(h: Hessian, ax: "Axes | None" = None) -> "Axes":
    """Plot a Hessian's entries on a symmetric log scale, with its layers labelled.

    Past 800 rows a pixel stands for several entries, and shows the largest in magnitude.

    Args:
        h: The `Hessian`, as from ``model.hessian()``. Its dense matrix is computed.
        ax: The matplotlib `Axes` to draw on; by default a new figure's.

    Returns:
        The `Axes`.

    Raises:
        O2Error: If `h` is no `Hessian`, its matrix does not fit in memory, or matplotlib is
            missing.
    """
    _expect(h, Hessian, "model.hessian()")
    matrix, size = h.to_dense(), h.shape[0]
    ax = axes_or_new(ax)
    from matplotlib.colors import SymLogNorm

    step = -(-size // PIXELS)
    high = F.max_pool2d(matrix[None], step, ceil_mode=True)[0]
    low = F.max_pool2d(matrix.neg_()[None], step, ceil_mode=True)[0]
    image = torch.where(high >= low, high, -low).cpu().numpy()
    limit = float(abs(image).max()) or 1.0
    norm = SymLogNorm(_decade(limit) / 1e3, vmin=-limit, vmax=limit)
    edge = len(image) * step
    shown = ax.imshow(image, cmap="RdBu_r", norm=norm, extent=(0, edge, edge, 0))
    ax.figure.colorbar(shown, ax=ax, label="second derivative")

    middles, names = [-math.inf], []
    for name, owned in h._layout.by_layer().items():
        span = h._layout.span_of(owned)
        if span.start:
            ax.axhline(span.start, color="black", linewidth=0.4)
            ax.axvline(span.start, color="black", linewidth=0.4)
        if (middle := (span.start + span.stop) / 2) - middles[-1] >= size / MOST_LABELS:
            middles.append(middle)
            names.append(_label(name))
    ax.set_xticks(middles[1:], names, rotation=90 if max(map(len, names)) > 3 else 0)
    ax.set_yticks(middles[1:], names)
    ax.set(xlim=(0, size), ylim=(size, 0), xlabel="layer", ylabel="layer")
    return ax


def spectrum(
    source: Hessian | Spectrum | Tensor, ax: "Axes | None" = None, *, by_layer: bool = False
) -> "Axes":
    """Plot the non-zero eigenvalues by rank, on a symmetric log axis.

    Args:
        source: A `Hessian`, a `Spectrum`, or a vector of eigenvalues.
        ax: The matplotlib `Axes` to draw on; by default a new figure's.
        by_layer: Whether to plot those of each layer's own block, side by side. It needs a
            `Hessian`.

    Returns:
        The `Axes`.

    Raises:
        O2Error: If `source` is none of those, or matplotlib is missing.
    """
    if by_layer:
        _expect(source, Hessian, "model.hessian(), since by_layer needs its layers")
        assert isinstance(source, Hessian)
        with progress.reading("plot.spectrum()", source._shows_progress(), explain.FOR_SPECTRUM):
            layers = progress.track(source.by_layer().items())
            values = {name: _eigenvalues(part) for name, part in layers}
    else:
        values = {"": _eigenvalues(source)}
    ax = axes_or_new(ax)
    if by_layer:
        _strips(ax, values)
    else:
        ordered, nullity = values[""]
        ax.plot(np.arange(1, len(ordered) + 1), ordered, ".", markersize=3)
        ax.set_xlabel(f"rank among the non-zero eigenvalues ({nullity:,} more are zero)")
    sizes = abs(np.concatenate([ordered for ordered, _ in values.values()]))
    # A few stray small ones should not stretch the axis.
    ax.set_yscale("symlog", linthresh=_decade(float(np.quantile(sizes, 0.02))) if len(sizes) else 1)
    ax.axhline(0, color="grey", linewidth=0.5)
    ax.autoscale(axis="y")
    ax.set_ylabel("eigenvalue")
    return ax


def density(
    source: Hessian | Density, ax: "Axes | None" = None, *, bandwidth: float | None = None
) -> "Axes":
    """Plot the estimated spectral density, blurred by a Gaussian.

    Args:
        source: A `Hessian`, or the result of its ``density()``.
        ax: The matplotlib `Axes` to draw on; by default a new figure's.
        bandwidth: The Gaussian's standard deviation; by default, 1% of the spectrum's width.

    Returns:
        The `Axes`.

    Raises:
        O2Error: If `source` is neither, `bandwidth` is not positive, or matplotlib is missing.
    """
    width = None if bandwidth is None else positive(bandwidth, "bandwidth")
    estimate = source.density() if isinstance(source, Hessian) else source
    _expect(estimate, Density, "h.density()")
    ax = axes_or_new(ax)
    nodes, weights = (
        widened(t.flatten()).cpu().numpy() for t in (estimate.nodes, estimate.weights)
    )
    nodes, weights = nodes[weights > 0], weights[weights > 0]
    width = width or 0.01 * (np.ptp(nodes) or abs(nodes).max() or 1)
    grid = np.linspace(nodes.min() - 6 * width, nodes.max() + 6 * width, 1000)
    if grid[1] - grid[0] > width:  # The peaks would fall between the points.
        grid = np.union1d(grid, nodes[:, None] + width * np.arange(-4, 5))
    peak = 1 / (width * math.sqrt(2 * math.pi))
    curve = peak * np.exp(-0.5 * ((grid[:, None] - nodes) / width) ** 2) @ weights
    ax.plot(grid, curve)
    # The outermost peaks are the lowest that matter: each may be a single eigenvalue's.
    floor = 0.01 * max(np.interp([nodes.min(), nodes.max()], grid, curve).min(), 1e-12 * peak)
    ax.set(yscale="log", ylim=(floor, 3 * curve.max()))
    ax.set(xlabel="eigenvalue", ylabel="estimated density")
    return ax


def traces(source: Hessian | Mapping[str, Trace], ax: "Axes | None" = None) -> "Axes":
    """Plot each layer's trace in a row of its own, with a bar of one standard error to each side.

    The axis is logarithmic if the traces span more than a decade, and symmetric about zero if they
    or their bars reach it. A new figure grows with the number of layers.

    Args:
        source: The result of ``h.traces()``, or a `Hessian`, whose traces are then estimated from
            32 probes.
        ax: The matplotlib `Axes` to draw on; by default a new figure's.

    Returns:
        The `Axes`.

    Raises:
        O2Error: If `source` is neither, or matplotlib is missing.
    """
    found = source.traces(TRACE_PROBES) if isinstance(source, Hessian) else source
    values, errors = _values_and_errors(found)
    rows = np.arange(len(values))
    ax = axes_or_new(ax, height=min(max(INCHES_PER_ROW * len(rows) + 1, 2.5), 40))
    ax.errorbar(values, rows, xerr=errors, fmt="o", markersize=4, elinewidth=1, capsize=2)

    sizes = np.maximum(abs(values), errors)
    # What is only rounding should not stretch the axis.
    sizes = sizes[sizes > 1e-7 * sizes.max()]
    is_wide, is_positive = len(sizes) and sizes.max() > 10 * sizes.min(), (values > errors).all()
    if is_wide and is_positive and len(sizes) == len(values):
        ax.set_xscale("log")
    else:
        if is_wide:
            ax.set_xscale("symlog", linthresh=_decade(sizes.min()))
        ax.axvline(0, color="grey", linewidth=0.5)
    ax.autoscale(axis="x")

    inches = ax.bbox.height / ax.figure.dpi
    step = math.ceil(len(rows) / max(inches / (0.6 * INCHES_PER_ROW), 1))
    ax.set_yticks(rows[::step], [_label(name) for name in found][::step], fontsize="small")
    ax.grid(color="0.9", linewidth=0.5)
    ax.set(ylim=(len(rows) - 0.5, -0.5), ylabel="layer")
    ax.set_xlabel("estimated trace ± standard error" if errors.any() else "trace")
    return ax


def _values_and_errors(found: Any) -> Any:
    """The result of `Hessian.traces` as two arrays."""
    try:
        table = np.array([(float(value), float(error)) for value, error in found.values()])
    except (AttributeError, TypeError, ValueError, RuntimeError):
        table = np.empty(0)
    is_named = len(table) and all(isinstance(name, str) for name in found)
    if not (is_named and np.isfinite(table).all() and (table[:, 1] >= 0).all()):
        raise O2Error(
            "This plot needs a finite (value, standard_error) for each layer's name. Pass a "
            "Hessian, or the result of its traces()."
        )
    return table.T


def _strips(ax: "Axes", values: Mapping[str, tuple[Any, int]]) -> None:
    """Plot each layer's eigenvalues, ascending, in a strip of its own."""
    for place, (ordered, _) in enumerate(values.values()):
        ax.plot(place + np.linspace(-0.4, 0.4, len(ordered)), ordered, ".", markersize=3)
    names = [_label(name) for name in values]
    ax.set_xticks(range(len(names)), names, rotation=90 if sum(map(len, names)) > 40 else 0)
    ax.set_xlabel("layer")


def _eigenvalues(source: Any) -> tuple[Any, int]:
    """The non-zero eigenvalues as an ascending array, and the number of zeros."""
    if isinstance(source, Spectrum):
        return source.values.cpu().numpy(), source.nullity
    values = source.eigvalsh() if isinstance(source, Hessian) else source
    if not isinstance(values, Tensor) or values.ndim != 1 or not all_finite(values):
        raise O2Error("Pass a Hessian, a Spectrum, or a vector of finite eigenvalues.")
    ordered = values.detach()[values != 0].sort().values
    return ordered.cpu().numpy(), len(values) - len(ordered)


def _decade(value: float) -> float:
    """The largest power of ten that is at most `value`."""
    return 10.0 ** math.floor(math.log10(value))


def _label(layer: str) -> str:
    return literal(layer) or "(root)"


def _expect(value: Any, kind: type, origin: str) -> None:
    if not isinstance(value, kind):
        raise O2Error(
            f"This plot needs a {kind.__name__}, not a {type(value).__name__}. Pass {origin}."
        )

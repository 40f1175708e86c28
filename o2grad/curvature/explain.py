"""The text that `Hessian.explain` returns, and the advice for reads that take minutes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from o2grad.curvature import iterative
from o2grad.curvature.arguments import one_of
from o2grad.curvature.forecast import Forecast, Forecaster, Line, forecast
from o2grad.curvature.frames import Frames
from o2grad.curvature.operator import Operator
from o2grad.memory import allocation
from o2grad.memory.sizes import format_bytes
from o2grad.timing.progress import duration, two_digits
from o2grad.tuning import tuning

FOR_MATRIX = (
    "With h = model.hessian(), h @ v and h.top(k) are far cheaper. At a small batch, so are the "
    "blocks of h.gauss_newton() and, in a ReLU net, one layer's own block."
)
FOR_DIAGONAL = "An unbiased estimate is far cheaper: pass probes=32."
FOR_SPECTRUM = (
    "h.top(k) and h.density() are far cheaper. At a small batch, so are the spectra of "
    "h.gauss_newton() and, in a ReLU net, of h.by_layer()."
)
FOR_SOLVE = "With method='iterative' and a tol, it needs only products."

# The products that `top(1)` and an iterative `solve` commonly take.
USUAL_TOP, USUAL_SOLVE = 40, 200
# A path is fast if it takes no more than a moment, or beats one product for each parameter by this.
MOMENT_COST, FAST_GAIN = 10**11, 5


class _Explained(NamedTuple):
    forecast: Callable[[Forecaster], Forecast]
    cheaper: str = ""
    row: Callable[[int, int], int] | None = None
    """For a read by layer, the entries of a layer's result, from its size and the Hessian's."""


_DIAGONAL = _Explained(Forecaster.diagonal, FOR_DIAGONAL, lambda own, whole: own)
_EIGENVALUES = _Explained(lambda each: each.spectrum(vectors=False), FOR_SPECTRUM)
READS = {
    "to_dense": _Explained(Forecaster.dense, FOR_MATRIX, lambda own, whole: own * whole),
    "block": _Explained(Forecaster.blocks, FOR_MATRIX, lambda own, whole: own * own),
    "by_layer": _Explained(Forecaster.spectra, FOR_SPECTRUM, lambda own, whole: own),
    **dict.fromkeys(["diagonal", "trace", "traces"], _DIAGONAL),
    **dict.fromkeys(["eigvalsh", "slogdet"], _EIGENVALUES),
    "eigh": _Explained(lambda each: each.spectrum(vectors=True), FOR_SPECTRUM),
    "solve": _Explained(lambda each: each.solve(USUAL_SOLVE)),
    "top": _Explained(lambda each: each.products(USUAL_TOP, held=USUAL_TOP // 2, is_guess=True)),
    "density": _Explained(lambda each: each.products(80, 10, iterative.VECTORS_IN_QUADRATURE)),
    **dict.fromkeys(["@", "h @ v", "matmul"], _Explained(lambda each: each.products(1))),
    "gradient": _Explained(Forecaster.gradient),
}


def describe(operator: Operator, shared: Frames | None, name: Any) -> str:
    """`Hessian.explain`, with its argument not yet checked."""
    read = READS[one_of(name, "read", READS)]
    forecaster, found = forecast(operator, shared, read.forecast)
    seconds = forecaster.seconds(found)
    if read.row is None:
        lines = _table(_by_stage(forecaster, found), "<<>>")
    else:
        lines = _table(_by_layer(forecaster, found, read.row, seconds), "<><>>>")
    size, itemsize = operator.layout.size, operator.layout.dtype.itemsize
    if found.refusal:
        lines.append(f"It would be refused. {found.refusal}")
    elif name == "to_dense" and size**2 * itemsize > allocation.free_bytes(operator.layout.device):
        lines.append("The result would not fit in memory.")
    if read.cheaper and seconds > tuning.advice_seconds:
        lines.append(read.cheaper)
    if read is _DIAGONAL and found.cost > MOMENT_COST:
        each = duration(forecaster.seconds_for(forecaster.product_cost()))
        lines.append(f"With probes, it takes about {each} for each.")
    time = f"about {two_digits(seconds)} seconds"
    time += f" ({duration(seconds)})" if seconds >= 120 else ""
    lines.append(f"{time}; peak memory besides the result: {format_bytes(found.peak)}")
    return "\n".join(lines)


def _by_stage(forecaster: Forecaster, found: Forecast) -> list[tuple[str, ...]]:
    table: list[tuple[str, ...]] = [("stage", "path", "seeds", "seconds")]
    for stage, line in found.lines.items():
        table.append((stage, " + ".join(line.paths), f"{line.seeds:,}", _seconds(forecaster, line)))
    return table


def _by_layer(
    forecaster: Forecaster, found: Forecast, row: Callable[[int, int], int], seconds: float
) -> list[tuple[str, ...]]:
    layout, product = forecaster.layout, forecaster.product_cost()
    table: list[tuple[str, ...]] = [("layer", "parameters", "path", "seeds", "bytes", "seconds")]
    total = 0
    for layer, own in layout.by_layer().items():
        line, count = found.lines[layer], row(own.size, layout.size) * layout.dtype.itemsize
        is_fast = line.cost <= max(MOMENT_COST, own.size * product / FAST_GAIN)
        verdict = "fast" if is_fast else "slow"
        paths = [path if path == "generic" else f"{verdict}, {path}" for path in line.paths]
        figures = f"{line.seeds:,}", format_bytes(count), _seconds(forecaster, line)
        table.append((layer or "(root)", f"{own.size:,}", " + ".join(paths) or "unused", *figures))
        total += count
    figures = f"{found.seeds:,}", format_bytes(total), two_digits(seconds)
    table.append(("total", f"{layout.size:,}", "", *figures))
    # Where all of it takes a moment, the layers' times are only noise.
    return table if found.cost > MOMENT_COST else [line[:-1] for line in table]


def _seconds(forecaster: Forecaster, line: Line) -> str:
    return two_digits(forecaster.seconds_for(line.cost))


def _table(rows: list[tuple[str, ...]], sides: str) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            f"{text:{side}{width}}" for text, side, width in zip(row, sides, widths, strict=False)
        )
        for row in rows
    ]

"""The table behind `Hessian.explain`."""

from collections import Counter

from o2grad.backprop.tape import Tape
from o2grad.blocks.plan import BlockRow, SeedPlan
from o2grad.curvature.operator import Operator, dense_dry_run
from o2grad.memory.allocation import format_bytes
from o2grad.memory.budget import PREPARATION

# Rehearsing a dense read of more bytes than this takes minutes, and nobody could store its result.
LARGEST_REHEARSED = 10**13


def describe(operator: Operator) -> str:
    layout = operator.layout
    layers = {entry.number: entry.layer for entry in layout.entries}
    paths: dict[str, dict[str, None]] = {layer: {} for layer in layers.values()}
    seeds: Counter[str | None] = Counter()

    width, peaks = layout.dtype.itemsize, []
    rehearsed = layout.size**2 * width <= LARGEST_REHEARSED
    dry_run = dense_dry_run(set(layers), lambda row, column: True) if rehearsed else PREPARATION

    def add(tape: Tape, _: float) -> None:
        peaks.append(operator.budget.forecast(tape, dry_run))
        for block_row in SeedPlan(tape, layout.offsets, lambda row, column: True).jobs:
            seeds[None] += block_row.seeds
            for layer in {layers[part.parameter] for part in block_row.source.windows}:
                paths[layer][_path(block_row)] = None
                seeds[layer] += block_row.seeds

    operator.visit(add, dry_run)
    table = [("layer", "parameters", "path", "seeds", "bytes")]
    for layer, owned in layout.by_layer().items():
        path = " + ".join(paths[layer]) or "unused"
        band = format_bytes(owned.size * layout.size * width)
        table.append((layer or "(root)", f"{owned.size:,}", path, f"{seeds[layer]:,}", band))
    total = format_bytes(layout.size**2 * width)
    table.append(("total", f"{layout.size:,}", "", f"{seeds[None]:,}", total))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = "\n".join(
        "  ".join(
            f"{cell:{side}{size}}" for cell, side, size in zip(row, "<><>>", widths, strict=True)
        )
        for row in table
    )
    peak = format_bytes(max(peaks, default=0)) if rehearsed else "not estimated at this size"
    return f"{lines}\npeak memory besides the result: {peak}"


def _path(block_row: BlockRow) -> str:
    if block_row.source.generic:
        return "generic"
    if block_row.samples is None:
        return "fast, per parameter"
    return "fast, per sample" if block_row.samples.number > 1 else "fast, per output"

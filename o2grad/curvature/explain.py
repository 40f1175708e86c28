"""The table that `Hessian.explain` returns."""

from collections import Counter

from o2grad.backprop.entrywise import peel
from o2grad.backprop.tape import Tape
from o2grad.blocks.plan import BlockRow, SeedPlan
from o2grad.blocks.samplewise import Samplewise
from o2grad.curvature.entries import dense_dry_run
from o2grad.curvature.layout import Layout
from o2grad.curvature.operator import Operator
from o2grad.memory.budget import PREPARATION
from o2grad.memory.sizes import format_bytes

# The dry run for a result of more bytes than this takes minutes, and nobody could store the result.
LARGEST_FORECAST = 10**13


def describe(operator: Operator) -> str:
    """Plan a dense read of each tape, and list each layer's path, seeds and bytes."""
    layout = operator.layout
    row_bytes = layout.size * layout.dtype.itemsize
    forecasts = layout.size * row_bytes <= LARGEST_FORECAST
    dry_run = dense_dry_run(set(layout.offsets), _everything) if forecasts else PREPARATION
    tally, peak = _SeedTally(layout), 0
    with operator.tapes(dry_run) as tapes:
        for tape, _ in tapes:
            peak = max(peak, operator.budget.forecast(tape, dry_run))
            tally.add(tape)
            del tape

    table = [("layer", "parameters", "path", "seeds", "bytes")]
    for layer, owned in layout.by_layer().items():
        path = " + ".join(tally.paths[layer]) or "unused"
        seeds, count = tally.seeds[layer], format_bytes(owned.size * row_bytes)
        table.append((layer or "(root)", f"{owned.size:,}", path, f"{seeds:,}", count))
    total = format_bytes(layout.size * row_bytes)
    table.append(("total", f"{layout.size:,}", "", f"{tally.total:,}", total))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = "\n".join(
        "  ".join(
            f"{text:{side}{width}}" for text, side, width in zip(line, "<><>>", widths, strict=True)
        )
        for line in table
    )
    forecast = format_bytes(peak) if forecasts else "not estimated at this size"
    return f"{lines}\npeak memory besides the result: {forecast}"


class _SeedTally:
    """Each layer's paths, in order of appearance, and its seeds. Layers may share seeds."""

    def __init__(self, layout: Layout) -> None:
        self._offsets = layout.offsets
        self._layers = {entry.number: entry.layer for entry in layout.entries}
        self.paths: dict[str, dict[str, None]] = {layer: {} for layer in self._layers.values()}
        self.seeds: Counter[str] = Counter()
        self.total = 0

    def add(self, tape: Tape) -> None:
        peeled = peel(tape, self._offsets).tape
        if samplewise := Samplewise.of(peeled, self._offsets):
            for part in samplewise.parts.values():
                layer, seeds = self._layers[part.parameter], part.size // part.shape[0]
                self.paths[layer]["fast, per sample"] = None
                self.seeds[layer] += seeds
                self.total += seeds
            return
        for block_row in SeedPlan(peeled, self._offsets, _everything).block_rows:
            self.total += block_row.seeds
            for layer in {self._layers[part.parameter] for part in block_row.source.slices}:
                self.paths[layer][_path(block_row)] = None
                self.seeds[layer] += block_row.seeds


def _everything(row: int, column: int) -> bool:
    return True


def _path(block_row: BlockRow) -> str:
    if block_row.source.generic:
        return "generic"
    if block_row.samples is None:
        return "fast, per parameter"
    return "fast, per sample" if block_row.samples.number > 1 else "fast, per output"

"""Beyond the paper: the largest exponent of a wide net against the learning rate."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from experiments.data import Data, Split
from experiments.runner import Run, Settings, Task
from experiments.training import Training
from o2grad import TangentMap

_SHARES = (0.001, 0.01, 0.03, 0.1, 0.3, 1)
# In float64, twins this close follow the tangent map, and their difference keeps about 7 digits.
_DISTANCE = 1e-7


class CloseTwins(Task):
    """Measures growth without derivatives, by a twin along each of the `directions`.

    After each step, a twin is pulled back to its first distance from the base run. The step's row
    has the log of the growth before that, so a column sums to that of the whole run.
    """

    def __init__(self, settings: Settings, data: Data, directions: dict[str, Tensor]) -> None:
        self.base = Training(settings, data)
        self.twins = {name: Training(settings, data) for name in directions}
        for name, direction in directions.items():
            self._place(self.twins[name], direction)
        runs = (self.base, *self.twins.values())
        for run in runs:
            run.model.disable_o2backprop()
        self.stateful = [part for run in runs for part in run.stateful]

    def _place(self, twin: Training, direction: Tensor) -> None:
        twin.move_to(self.base.position() + _DISTANCE / direction.norm() * direction)

    def step(self, number: int) -> dict[str, float]:
        row = self.base.step(number)
        for name, twin in self.twins.items():
            twin.step(number)
            difference = twin.position() - self.base.position()
            row[name] = (difference.norm() / _DISTANCE).log().item()
            self._place(twin, difference)
        return row

    def findings(self) -> dict[str, Any]:
        return self.base.findings()


def rates(run: Run, data: Data) -> None:
    """The largest exponent at six learning rates, by TangentMap and by twins, in float64."""
    data = Data(*(Split(images.double(), labels) for images, labels in data))
    all_rates = [run.settings.lr * share for share in _SHARES]
    summary = {f"{lr:g}": _at_rate(run, data, replace(run.settings, lr=lr)) for lr in all_rates}
    figure = Figure(figsize=(6.5, 3.8), layout="constrained")
    ax = figure.subplots()
    ax.set_yscale("symlog", linthresh=1 / (10 * run.settings.steps))
    for name, style in (("TangentMap", "-"), ("top twin", "o"), ("random twin", "x")):
        ax.plot(all_rates, [row[name] for row in summary.values()], style, label=name)
    ax.set(xlabel="learning rate", ylabel="exponent per step", xscale="log")
    ax.legend()
    run.report(figure, summary)


def _at_rate(run: Run, data: Data, settings: Settings) -> dict[str, float]:
    top = run.once(f"tangent map at {settings.lr:g}", partial(_top_exponent, settings, data))
    generator = torch.Generator().manual_seed(settings.seed + 1)
    random = torch.randn(len(top["direction"]), generator=generator, dtype=torch.float64)
    directions = {"top twin": top["direction"], "random twin": random}
    build = partial(CloseTwins, settings, data, directions)
    columns, findings = run.stage(f"twins at {settings.lr:g}", settings.steps, build)
    row = {"TangentMap": top["exponent"]} | {
        name: columns[name].mean().item() for name in directions
    }
    gap = abs(row["top twin"] / top["exponent"] - 1) if top["exponent"] else math.nan
    return row | {"relative gap": gap} | findings


def _top_exponent(settings: Settings, data: Data) -> dict[str, Any]:
    training = Training(settings, data)
    tangent_map = TangentMap(training.model, training.optimizer, training.step, settings.steps)
    exponent = tangent_map.exponents(1).item()
    return {"exponent": exponent, "direction": tangent_map.directions("start")[:, 0]}

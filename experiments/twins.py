"""Twins that share their minibatches and start a small step apart: the paper's Figure 3."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor

from experiments.data import Data
from experiments.runner import Run, Settings, Task
from experiments.training import Training
from o2grad import Lyapunov, plot
from o2grad.dynamics import PERTURBATIONS, fit_distance, perturbation


class TangentMapRun(Training):
    """A first run that follows the whole tangent map, whose directions perturb the twins."""

    def __init__(self, settings: Settings, data: Data) -> None:
        super().__init__(settings, data)
        self.lyapunov = Lyapunov(self.model, self.optimizer, k="all", every=settings.horizon + 1)
        self.stateful.append(self.lyapunov)

    def findings(self) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(self.settings.seed + 1)
        draw = partial(perturbation, epsilon=self.settings.epsilon, generator=generator)
        with self.lyapunov as run:
            shifts = {kind: draw(kind, run) for kind in PERTURBATIONS}
            return {"exponents": run.exponents(), "shifts": shifts}


class Twins(Task):
    """Trains a base run and a twin for each of the `shifts`, and records their distances.

    Up to the horizon, it also records the distance that the tangent map predicts along `max_chaos`.
    """

    def __init__(
        self, settings: Settings, data: Data, shifts: Mapping[str, Tensor], **options: Any
    ) -> None:
        self.base = Training(settings, data, **options)
        self.twins = {kind: Training(settings, data, **options) for kind in shifts}
        for kind, twin in self.twins.items():
            twin.move_to(twin.position() + shifts[kind])
            if not options:
                twin.model.disable_o2backprop()
        self.lyapunov = Lyapunov(
            self.base.model, self.base.optimizer, k=1, directions=shifts["max_chaos"]
        )
        runs = (self.base, *self.twins.values())
        self.stateful = [self.lyapunov, *(part for run in runs for part in run.stateful)]

    def step(self, number: int) -> dict[str, float]:
        if beyond := number >= self.base.settings.horizon:
            self.lyapunov.close()
        row = self.base.step(number)
        base = self.base.position()
        for kind, twin in self.twins.items():
            twin.step(number)
            row[kind] = (twin.position() - base).norm().item()
        growth = (self.lyapunov.exponents() * self.lyapunov.steps).exp().item()
        return row | {"linearised": math.nan if beyond else self.base.settings.epsilon * growth}

    def findings(self) -> dict[str, Any]:
        self.lyapunov.close()
        return self.base.findings()


def twins(run: Run, data: Data) -> None:
    """The distance of twins under the five perturbations, by SGD and by CGD (Figure 3)."""
    settings = run.settings
    steps, horizon, epsilon = settings.steps, settings.horizon, settings.epsilon
    earlier = run.stage("tangent map", horizon, partial(TangentMapRun, settings, data)).findings
    exponents, shifts = earlier["exponents"], earlier["shifts"]
    sgd = run.stage("SGD", steps, partial(Twins, settings, data, shifts))
    worst = {"max_chaos": shifts["max_chaos"]}
    cgd = run.stage("CGD", horizon, partial(Twins, settings, data, worst, prune_set="chaotic"))

    late = torch.arange(steps // 2 + 1, steps + 1)
    fits = {kind: fit_distance(late, sgd.columns[kind][late - 1], epsilon) for kind in shifts}
    figure = Figure(figsize=(9, 6.4), layout="constrained")
    (spectrum, early), (whole, law) = figure.subplots(2, 2)
    plot.exponents(exponents, ax=spectrum).set_title(f"Exponents after {horizon:,} steps")
    curves = {
        f"{name}, {label}": outcome.columns[column][:horizon]
        for name, outcome in (("SGD", sgd), ("CGD", cgd))
        for label, column in (("twin", "max_chaos"), ("tangent map", "linearised"))
    }
    plot.twin_distances(curves, ax=early).set_title("Along max_chaos")
    plot.twin_distances({kind: sgd.columns[kind] for kind in shifts}, ax=whole)
    whole.set(title="The five perturbations, by SGD", xscale="log")
    plot.distance_fit(late, sgd.columns["randn"][late - 1], fits["randn"], ax=law)
    law.set_title("randn, in the second half")

    marks = sorted({max(horizon // 4, 1), horizon, steps // 2, steps})
    summary = {"tangent map": _describe(exponents * horizon)}
    for name, (columns, findings) in (("SGD", sgd), ("CGD", cgd)):
        summary[name] = findings | {
            kind: {
                f"step {t}": curve[t - 1].item() for t in marks if curve[t - 1 : t].isfinite().any()
            }
            for kind, curve in columns.items()
            if kind in (*shifts, "linearised")
        }
    summary["fits"] = {kind: fit._asdict() for kind, fit in fits.items()}
    run.report(figure, summary)


def _describe(logs: Tensor) -> dict[str, Any]:
    """A summary of the tangent map's log singular values."""
    resolved = logs[~logs.isnan()]
    return {
        "largest log sigma": max(resolved.tolist(), default=math.nan),
        "smallest log sigma": min(resolved.tolist(), default=math.nan),
        "grown by 1% or more": int((resolved > 0.01).sum()),
        "shrunk by 1% or more": int((resolved < -0.01).sum()),
        "unresolved": len(logs) - len(resolved),
    }

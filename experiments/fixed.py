"""Pruning fixed global directions: those that grew most in an earlier run with the same seed."""

from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure

from experiments.data import Data
from experiments.pruning import draw, smooth
from experiments.runner import Run, Settings
from experiments.training import Training
from experiments.twins import Twins
from o2grad import TangentMap, plot


def fixed(run: Run, data: Data) -> None:
    """SGD against pruning the top --k finite-time directions, or as many random ones."""
    settings = run.settings
    earlier = run.once("tangent map", partial(_top_directions, settings, data))
    chaotic = earlier["directions"]
    random = torch.randn(chaotic.shape, generator=torch.Generator().manual_seed(settings.seed + 1))
    variants = {"SGD": {}, "global": {"prune_global": chaotic}, "random": {"prune_global": random}}
    shifts = {"max_chaos": settings.epsilon * chaotic[:, 0].to(data.train.images)}
    outcomes = {
        name: run.stage(name, settings.steps, partial(Twins, settings, data, shifts, **options))
        for name, options in variants.items()
    }
    distances = {name: outcome.columns["max_chaos"] for name, outcome in outcomes.items()}

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw(left, outcomes, "loss")
    plot.twin_distances(distances, ax=right).set_ylabel("distance of twins along max_chaos")
    logs = earlier["exponents"] * settings.horizon
    summary = {"log sigma": {"first": logs[0].item(), "last pruned": logs[-1].item()}}
    for name, (columns, findings) in outcomes.items():
        marks = sorted({min(settings.horizon, settings.steps), settings.steps})
        summary[name] = findings | {"final loss": smooth(columns["loss"])[-1].item()}
        summary[name] |= {f"distance at {t}": distances[name][t - 1].item() for t in marks}
    run.report(figure, summary)


def _top_directions(settings: Settings, data: Data) -> dict[str, Any]:
    """The largest exponents of SGD up to the horizon, and their directions at the start."""
    training = Training(settings, data)
    tangent_map = TangentMap(training.model, training.optimizer, training.step, settings.horizon)
    exponents = tangent_map.exponents(settings.k)
    return {"exponents": exponents, "directions": tangent_map.directions("start")}

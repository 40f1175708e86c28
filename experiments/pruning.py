"""Training with and without pruned curvature: the paper's Figures 1 and 2a."""

from functools import partial
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from experiments.data import Data
from experiments.runner import Outcome, Run
from experiments.training import Training

FIGURE_2A_STEPS = 18_240
# Training accuracy at `_MARKS`, read from the published figure, by the step at which CGD starts.
_MARKS = (2_000, 5_000, 7_500, 10_000, 15_000, 18_000)
_PUBLISHED = {
    None: (0.31, 0.51, 0.63, 0.72, 0.82, 0.86),
    2_000: (0.35, 0.36, 0.39, 0.41, 0.43, 0.45),
    5_000: (0.44, 0.53, 0.55, 0.56, 0.61, 0.63),
    10_000: (0.35, 0.47, 0.62, 0.72, 0.76, 0.78),
}
_WINDOW = 100
# Fixed, so that a run that diverges does not flatten the others. Guessing has a loss of 2.3.
_AXIS_TOPS = {"loss": 2.6, "accuracy": 1}


def pruning(run: Run, data: Data) -> None:
    """SGD against pruning the chaotic, positive and negative sets (Figure 1)."""
    variants = {name: {"prune_set": name} for name in ("chaotic", "pos", "neg")}
    outcomes = _train(run, data, {"SGD": {}, **variants})
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for ax, column in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        draw(ax, outcomes, column)
    summary = {}
    for name, (columns, findings) in outcomes.items():
        summary[name] = findings | {"final loss": smooth(columns["loss"])[-1].item()}
        if "pruned" in columns:
            summary[name]["mean pruned"] = columns["pruned"].nanmean().item()
            summary[name]["top eigenvalue"] = columns["top_eigenvalue"].nan_to_num().max().item()
        # CGD's count is NaN from the first step without a Hessian, whose loss may be finite.
        is_sound = (columns["loss"] + columns.get("pruned", 0)).isfinite()
        if lost := (~is_sound).nonzero().flatten().tolist():
            summary[name]["diverged at step"] = lost[0] + 1
    run.report(figure, summary)


def figure2a(run: Run, data: Data) -> None:
    """SGD against CGD from three later starts, which scale with --steps (Figure 2a)."""

    def scaled(step: int) -> int:
        return step * run.settings.steps // FIGURE_2A_STEPS

    variants = {f"CGD from {scaled(s)}": {"prune_start": scaled(s)} for s in _PUBLISHED if s}
    outcomes = _train(run, data, {"SGD": {}, **variants})
    figure = Figure(figsize=(6.5, 3.8), layout="constrained")
    draw(ax := figure.subplots(), outcomes, "accuracy")
    if (run.settings.data, run.settings.steps) == ("usps", FIGURE_2A_STEPS):
        for number, accuracies in enumerate(_PUBLISHED.values()):
            ax.plot(_MARKS, accuracies, "o", color=f"C{number}", markeredgecolor="black")
        ax.set_title("Lines: measured. Dots: the paper.")
    summary = {}
    for name, (columns, findings) in outcomes.items():
        curve = smooth(columns["accuracy"])
        marks = {f"step {scaled(m)}": curve[max(scaled(m) - 1, 0)].item() for m in _MARKS}
        summary[name] = marks | findings
    run.report(figure, summary)


def _train(run: Run, data: Data, variants: dict[str, dict[str, Any]]) -> dict[str, Outcome]:
    """Train once for each variant's options of CGD, or by SGD where it has none."""
    return {
        name: run.stage(name, run.settings.steps, partial(Training, run.settings, data, **options))
        for name, options in variants.items()
    }


def smooth(values: Tensor) -> Tensor:
    """The moving average over ±100 steps, or fewer in a short run."""
    reach = min(_WINDOW, len(values) // 10)
    pool = torch.nn.AvgPool1d(2 * reach + 1, 1, reach, count_include_pad=False)
    return pool(values[None])[0]


def draw(ax: Axes, outcomes: dict[str, Outcome], column: str) -> None:
    """Plot one column of each variant's results, smoothed."""
    for number, (name, (columns, _)) in enumerate(outcomes.items()):
        curve = smooth(columns[column])
        # Each line is thinner than the one before, since variants often coincide.
        ax.plot(range(1, len(curve) + 1), curve, linewidth=3 * 0.6**number, label=name)
    ax.locator_params(axis="x", nbins=5)
    ax.set(xlabel="step", ylabel=f"minibatch {column}", ylim=(0, _AXIS_TOPS[column]))
    ax.legend()

"""How long the locally chaotic subspace stays the same during training by SGD."""

import itertools
import math
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from experiments.data import Data
from experiments.runner import Run, Settings
from experiments.training import Training, minibatch
from o2grad.dynamics import stability, subspace_similarity

_MARKS = 11
# The subspace changes with the parameters and with the minibatch. A fixed one tells them apart.
_KINDS = ("each step's minibatch", "the first minibatch")


class Snapshots(Training):
    """Keeps the parameters at evenly spaced steps, and then compares their chaotic subspaces."""

    def __init__(self, settings: Settings, data: Data) -> None:
        super().__init__(settings, data)
        self.marks = sorted({i * (settings.steps - 1) // (_MARKS - 1) for i in range(_MARKS)})
        self.positions = nn.ParameterDict({str(mark): self.position() for mark in self.marks})
        self.stateful.append(self.positions)

    def step(self, number: int) -> dict[str, float]:
        if number in self.marks:
            self.positions[str(number)] = self.position()
        return super().step(number)

    def findings(self) -> dict[str, Any]:
        found = super().findings()
        own, fixed, following = [], [], []
        for mark in self.marks:
            self.move_to(self.positions[str(mark)].detach())
            own.append(self._chaotic_subspace(mark))
            fixed.append(self._chaotic_subspace(0))
            following.append(self._chaotic_subspace(mark + 1))
        return found | {
            "marks": self.marks,
            "tables": dict(zip(_KINDS, map(_table, (own, fixed)), strict=True)),
            "next minibatch": torch.tensor([*map(_similarity, own, following)]),
            "dimensions": torch.tensor([subspace.shape[1] for subspace in own]),
            "parameters": len(own[0]),
        }

    def _chaotic_subspace(self, step: int) -> Tensor:
        """The eigenvectors that SGD amplifies at the present parameters, on a step's minibatch."""
        images, labels = minibatch(self.data.train, self.settings, step)
        spectrum = self.model.hessian(self.model.criterion(self.model(images), labels)).eigh()
        values, threshold = spectrum.values, stability.threshold(self.optimizer)
        assert threshold is not None  # SGD with one group has one.
        return spectrum.vectors[:, (values < 0) | (values > threshold)]


def _similarity(v: Tensor, w: Tensor) -> float:
    return subspace_similarity(v, w) if v.numel() and w.numel() else math.nan


def _table(subspaces: list[Tensor]) -> Tensor:
    table = torch.empty(len(subspaces), len(subspaces))
    for (i, v), (j, w) in itertools.combinations_with_replacement(enumerate(subspaces), 2):
        table[i, j] = table[j, i] = _similarity(v, w)
    return table


def subspace(run: Run, data: Data) -> None:
    """The similarity of the locally chaotic subspace between steps of SGD."""
    found = run.stage("SGD", run.settings.steps, partial(Snapshots, run.settings, data)).findings
    marks, dimensions = found["marks"], found["dimensions"].double()
    larger = torch.maximum(dimensions[:-1], dimensions[1:])
    summary = {
        "mean dimension": dimensions.mean().item(),
        "at random": larger.mean().item() / found["parameters"],
        "the same parameters, the next minibatch": found["next minibatch"].nanmean().item(),
    }
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    for ax, (kind, table) in zip(figure.subplots(1, 2), found["tables"].items(), strict=True):
        image = ax.pcolormesh(marks, marks, table, vmin=0, vmax=1, cmap="Blues")
        ax.set(title=f"On {kind}", xlabel="step", ylabel="step", aspect="equal")
        summary[kind] = {
            "first and second mark": table[0, 1].item(),
            "last two marks": table[-2, -1].item(),
            "first and last mark": table[0, -1].item(),
        }
    figure.colorbar(image, label="similarity of the chaotic subspaces")
    run.report(figure, summary)

"""Beyond the paper: the edge of stability (Cohen et al., 2021 and 2022), followed by `Monitor`."""

import math
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn import functional

from experiments.data import Data
from experiments.runner import Run, Settings, Task
from experiments.training import classifier, minibatch
from o2grad import Monitor, O2Model

# Each optimizer, and the key of the `Monitor` that its stability threshold bounds.
_OPTIMIZERS = {
    "Gradient descent": (torch.optim.SGD, "sharpness"),
    "Adam": (torch.optim.Adam, "preconditioned_sharpness"),
}
_SHARES = (1, 1 / 2, 1 / 4)


def _squared_error(outputs: Tensor, labels: Tensor) -> Tensor:
    """Half the squared distance from one-hot labels. With cross-entropy the sharpness fades."""
    targets = functional.one_hot(labels, outputs.shape[1])
    return (outputs - targets).square().sum(1).mean() / 2


class FullBatch(Task):
    """Trains on one fixed batch. A step that the monitor skips has NaN for its sharpness."""

    def __init__(self, settings: Settings, data: Data, optimizer: str, lr: float) -> None:
        self.batch = minibatch(data.train, settings, 0)
        self.model = O2Model(classifier(settings), _squared_error)
        kind, self.key = _OPTIMIZERS[optimizer]
        self.optimizer = kind(self.model.parameters(), lr)
        self.monitor = Monitor(self.model, self.optimizer, every=settings.every)
        self.stateful = [self.model, self.optimizer, self.monitor]

    def step(self, number: int) -> dict[str, float]:
        self.optimizer.zero_grad()
        loss = self.model.criterion(self.model(self.batch.images), self.batch.labels)
        loss.backward()
        self.optimizer.step()
        entry = self.monitor.history[-1]
        entry = entry if entry["step"] == number else {}
        return {"loss": loss.item(), self.key: entry.get(self.key, math.nan)}

    def findings(self) -> dict[str, Any]:
        return {"threshold": self.monitor.history[-1]["threshold"]}


def edge(run: Run, data: Data) -> None:
    """The sharpness under full-batch gradient descent and Adam, at three rates each."""
    settings, summary = run.settings, {}
    figure = Figure(figsize=(9, 6), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True).T
    for (name, (_, key)), largest, (above, below) in zip(
        _OPTIMIZERS.items(), (settings.lr, settings.adam_lr), panels, strict=True
    ):
        for lr in (largest * share for share in _SHARES):
            stage = f"{name} at {lr:g}"
            build = partial(FullBatch, settings, data, name, lr)
            columns, findings = run.stage(stage, settings.steps, build)
            steps = torch.arange(0, settings.steps, settings.every)
            sharpness, threshold = columns[key][steps], findings["threshold"]
            (line,) = above.plot(columns["loss"], linewidth=0.8, label=f"η = {lr:g}")
            below.plot(steps, sharpness, color=line.get_color(), linewidth=0.8)
            below.axhline(threshold, color=line.get_color(), linestyle="--", linewidth=1)
            summary[stage] = _describe(sharpness * lr) | {
                "threshold times lr": threshold * lr,
                "final loss": columns["loss"][-1].item(),
            }
        above.set(title=name, ylabel="loss", yscale="log")
        above.legend()
        below.set(xlabel="step", ylabel=key.replace("_", " "), yscale="log")
    run.report(figure, summary)


def _describe(scaled: Tensor) -> dict[str, float]:
    """The first value of the sharpness times the rate, and its quantiles in the second half."""
    low, median, high = scaled[len(scaled) // 2 :].quantile(scaled.new_tensor([0.05, 0.5, 0.95]))
    found = {"at the start": scaled[0], "late median": median, "late 5%": low, "late 95%": high}
    return {name: value.item() for name, value in found.items()}

"""The paper's classifiers and their training. Runs with one seed share weights and minibatches."""

import itertools
import math
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from experiments.data import Data, Split
from experiments.formats import SIDE
from experiments.runner import Settings, Task
from o2grad import CGD, O2Model
from o2grad.errors import DivergedError, NotFiniteError

ACTIVATIONS = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}
MODELS = ("mlp", "cnn")


def classifier(settings: Settings) -> nn.Module:
    """The MLP or the CNN, with the initial weights of the settings' seed."""
    activation = ACTIVATIONS[settings.activation]
    torch.manual_seed(settings.seed)
    if settings.model == "mlp":
        hidden = nn.Linear(SIDE**2, settings.hidden)
        return nn.Sequential(nn.Flatten(), hidden, activation(), nn.Linear(settings.hidden, 10))
    layers: list[nn.Module] = []
    for fan_in, fan_out in itertools.pairwise([1, 4, 4, 8, 8]):
        layers += [nn.Conv2d(fan_in, fan_out, 3, padding=1), activation(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 10))


@lru_cache(maxsize=1)
def _shuffled(seed: int, epoch: int, count: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(count))


def minibatch(train: Split, settings: Settings, step: int) -> Split:
    """This step's minibatch. It depends on no random state, so a resumed run gets the same."""
    count, size = len(train.labels), settings.batch_size
    epoch, number = divmod(step, math.ceil(count / size))
    chosen = _shuffled(settings.seed, epoch, count)[number * size : (number + 1) * size]
    return Split(train.images[chosen], train.labels[chosen])


class Training(Task):
    """Trains the classifier by CGD with these `options`, or by SGD if there are none.

    The settings add their momentum to both, and their `k` and noise to CGD.
    """

    def __init__(self, settings: Settings, data: Data, **options: Any) -> None:
        self.settings, self.data = settings, data
        net = classifier(settings).to(data.train.images.dtype)
        self.model = O2Model(net, nn.CrossEntropyLoss())
        kind = CGD if options else torch.optim.SGD
        if options:
            options |= {"k": settings.k or None, "noise": settings.noise}
            options |= {"noise_fac": settings.noise_fac or None}
        self.optimizer = kind(self.model.parameters(), settings.lr, settings.momentum, **options)
        self._first_read = math.inf if "prune_global" in options else options.get("prune_start", 0)
        """The first step at which CGD needs the Hessian."""
        self.stateful = [self.model, self.optimizer]

    def step(self, number: int) -> dict[str, float]:
        images, labels = minibatch(self.data.train, self.settings, number)
        self.optimizer.zero_grad()
        logits = self.model(images)
        loss = self.model.criterion(logits, labels)
        loss.backward()
        row = {"loss": loss.item(), "accuracy": _accuracy(logits, labels)}
        if not isinstance(self.optimizer, CGD):
            self.optimizer.step()
            return row
        try:
            spectrum = self.model.hessian().eigh() if number >= self._first_read else None
        except (DivergedError, NotFiniteError):
            # Divergence is a result. The run goes on with NaN, as it does by SGD.
            self.move_to(self.position() * math.nan)
            return row | {"pruned": math.nan, "top_eigenvalue": math.nan}
        # CGD takes the seed of its noise from here, and twins must get the same noise.
        torch.default_generator.manual_seed(self.settings.seed)
        self.optimizer.step(hessian=spectrum)
        top = spectrum.values[-1].item() if spectrum and len(spectrum.values) else math.nan
        return row | {"pruned": self.optimizer.last_pruned, "top_eigenvalue": top}

    def position(self) -> Tensor:
        """A copy of the parameters, as one vector."""
        return parameters_to_vector(self.model.parameters()).detach()

    def move_to(self, position: Tensor) -> None:
        vector_to_parameters(position.clone(), self.model.parameters())

    @torch.no_grad()
    def findings(self) -> dict[str, Any]:
        return {
            f"{name} accuracy": _accuracy(self.model(images), labels)
            for name, (images, labels) in self.data._asdict().items()
        }


def _accuracy(logits: Tensor, labels: Tensor) -> float:
    """The share of right predictions, or NaN if training has diverged."""
    if not logits.isfinite().all():
        return math.nan
    return int((logits.argmax(1) == labels).sum()) / len(labels)

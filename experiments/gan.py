"""Beyond the paper: the exponents of a small GAN that learns a ring of Gaussians."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from experiments.runner import Run, Settings, Task
from o2grad import Lyapunov, O2Model, plot

_MODES, _WIDTH = 8, 0.1
# For each variant, whether it uses Adam, at a tenth of the rate, and whether players step together.
_VARIANTS = {
    "SGD together": (False, True),
    "SGD in turn": (False, False),
    "Adam in turn": (True, False),
}


def _draw(seed: int, step: int, count: int) -> tuple[Tensor, Tensor]:
    """One step's `count` real points, and as many noise vectors for the generator."""
    random = np.random.default_rng([seed, step])
    angles = random.integers(_MODES, size=count) * 2 * math.pi / _MODES
    jitter, noise = random.standard_normal((2, count, 2))
    real = np.stack([np.cos(angles), np.sin(angles)], 1) + _WIDTH * jitter
    return torch.tensor(real, dtype=torch.float64), torch.tensor(noise, dtype=torch.float64)


class Gan(Task):
    """Trains a generator and a critic, one round a step, and follows their whole tangent map."""

    def __init__(self, settings: Settings, adam: bool, together: bool) -> None:
        self.settings, self.together = settings, together
        torch.manual_seed(settings.seed)
        width, loss = settings.hidden, nn.BCEWithLogitsLoss()
        self.generator, self.critic = self.players = [
            O2Model(
                nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, n)), loss
            ).double()
            for n in (2, 1)
        ]
        self.optimizers = [
            torch.optim.Adam(player.parameters(), settings.lr / 10, betas=(0.5, 0.999))
            if adam
            else torch.optim.SGD(player.parameters(), settings.lr)
            for player in self.players
        ]
        self.lyapunov = Lyapunov(self.players, self.optimizers, k="all")
        self.stateful = [*self.players, *self.optimizers, self.lyapunov]

    def step(self, number: int) -> dict[str, float]:
        generator, critic, (opt_g, opt_d) = self.generator, self.critic, self.optimizers
        real, noise = _draw(self.settings.seed, number, self.settings.batch_size)
        ones = torch.ones_like(real[:, :1])
        opt_g.zero_grad()
        opt_d.zero_grad()
        fake = generator(noise)
        loss_d = critic.criterion(critic(real), ones) + critic.criterion(critic(fake), 0 * ones)
        loss_d.backward(inputs=list(critic.parameters()))
        if not self.together:
            opt_d.step()
        loss_g = generator.criterion(critic(fake), ones)
        loss_g.backward(inputs=list(generator.parameters()))
        if self.together:
            opt_d.step()
        opt_g.step()
        return {"generator_loss": loss_g.item(), "critic_loss": loss_d.item()}

    def findings(self) -> dict[str, Any]:
        real, noise = _draw(self.settings.seed, self.settings.steps, 400)
        with self.lyapunov as run:
            history = [tuple(entry) for entry in run.history]
        return {"history": history, "real": real, "fake": self.generator(noise).detach()}


def gan(run: Run) -> None:
    """All exponents of a small GAN, by SGD and Adam, with steps together and in turn."""
    figure = Figure(figsize=(9.5, 7), layout="constrained")
    summary = {}
    for (name, variant), axes in zip(
        _VARIANTS.items(), figure.subplots(len(_VARIANTS), 3), strict=True
    ):
        found = run.stage(name, run.settings.steps, partial(Gan, run.settings, *variant)).findings
        history = found["history"]
        exponents = history[-1][1]
        for kind in ("real", "fake"):
            axes[0].scatter(*found[kind].T, s=3, label=kind)
        axes[0].set(title=name, aspect="equal", xlim=(-2.5, 2.5), ylim=(-2.5, 2.5))
        axes[0].legend(loc="upper left", fontsize="x-small", handletextpad=0)
        # The first rounds' exponents are far larger, and would flatten the rest.
        plot.exponent_history([s for s in history if 20 * s[0] > run.settings.steps], 3, ax=axes[1])
        axes[1].set(xlabel="round", ylabel="exponent per round", xscale="linear")
        plot.exponents(exponents, ax=axes[2]).set_ylabel("exponent per round")
        summary[name] = {
            "largest": exponents[0].item(),
            "smallest resolved": min(exponents[~exponents.isnan()].tolist(), default=math.nan),
            "positive": int((exponents > 0).sum()),
            "unresolved": int(exponents.isnan().sum()),
            "parameters": len(exponents),
        }
    run.report(figure, summary)

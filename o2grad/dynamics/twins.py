"""Twin runs: how to start them apart, and the law that their distance follows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.curvature.arguments import as_columns, finite
from o2grad.dynamics.lyapunov import Lyapunov
from o2grad.errors import O2Error

PERTURBATIONS = ("max_chaos", "randn_chaos", "max_convergence", "randn_convergence", "randn")
# Exponents below this share of the largest in size have the sign of a float32 Hessian's rounding.
_NEUTRAL = 1e-6

Series = Tensor | Sequence[float]


def perturbation(
    kind: str, run: Lyapunov, epsilon: float = 0.1, *, generator: torch.Generator | None = None
) -> Tensor:
    """A flat vector of length `epsilon`, from the directions at the start of an earlier `run`.

    `kind` is one of `PERTURBATIONS`: the direction of the largest or of the smallest exponent, a
    random one among those with positive or with negative exponents, or any at random.
    """
    if kind not in PERTURBATIONS:
        raise O2Error(f"Unknown perturbation {kind!r}. Pass one of {PERTURBATIONS}.")
    if not isinstance(run, Lyapunov) or (kind != "randn" and run.k != "all"):
        raise O2Error(
            "The perturbations need the finite-time directions of the whole tangent map. Pass the "
            "Lyapunov(model, optimizer, k='all') of an earlier run."
        )
    length, layout = finite(epsilon, "epsilon", 0), run._players.layout
    device = layout.device if generator is None else generator.device

    def draw(count: int) -> Tensor:
        values = torch.randn(count, generator=generator, dtype=torch.float64, device=device)
        return values.to(layout.device)

    if kind == "randn":
        vector = draw(layout.size)
    elif kind.startswith("max"):
        vector = run.directions("start")[:, 0 if kind == "max_chaos" else -1]
    else:
        directions = run.directions("start")[:, _signed(run.exponents(), kind)]
        vector = directions @ draw(directions.shape[1])
    return (length / vector.norm() * vector).to(layout.dtype)


def _signed(exponents: Tensor, kind: str) -> Tensor:
    neutral = _NEUTRAL * exponents.nan_to_num().abs().max()
    chosen = exponents > neutral if kind == "randn_chaos" else exponents < -neutral
    # The sign of an unresolved exponent is known only if a larger one is negative already.
    if kind == "randn_convergence" and (exponents <= neutral).any():
        chosen |= exponents.isnan()
    if not chosen.any():
        sign = "positive" if kind == "randn_chaos" else "negative"
        raise O2Error(f"The run has no {sign} exponent, so there is no {kind}. Use another kind.")
    return chosen


class DistanceFit(NamedTuple):
    """``d² = epsilon² + a t + b t²``. Calling it with steps gives `d`."""

    epsilon: float
    a: float
    b: float
    r_squared: float
    """The share of the variance of d² that it explains."""

    def __call__(self, steps: Series) -> Tensor:
        t = torch.as_tensor(steps, dtype=torch.float64, device=getattr(steps, "device", "cpu"))
        return (self.epsilon**2 + self.a * t + self.b * t**2).sqrt()


def fit_distance(steps: Series, distances: Series, epsilon: float) -> DistanceFit:
    """The least-squares fit of ``d² = epsilon² + a t + b t²`` to the twins' distances.

    >>> fit = fit_distance([1, 2, 3], [6**0.5, 15**0.5, 28**0.5], epsilon=1)
    >>> round(fit.a, 9), round(fit.b, 9)
    (3.0, 2.0)
    """
    start = finite(epsilon, "epsilon", 0)
    t, d = (
        torch.as_tensor(x, dtype=torch.float64, device="cpu").detach() for x in (steps, distances)
    )
    if t.ndim != 1 or t.shape != d.shape or len(t[t != 0].unique()) < 2:
        raise O2Error(
            f"fit_distance got steps of shape {tuple(t.shape)} and distances of shape "
            f"{tuple(d.shape)}. Pass one distance for each step, and two or more steps after 0."
        )
    t, d = (as_columns(x, len(t), "fit_distance") for x in (t, d))
    unit = t.abs().max().item()
    powers, target = torch.cat([t / unit, (t / unit) ** 2], 1), d**2 - start**2
    solution = torch.linalg.lstsq(powers, target, driver="gels").solution
    residual = (powers @ solution - target).square().sum().item()
    variance = (target - target.mean()).square().sum().item()
    a, b = solution.flatten().tolist()
    explained = 1 - residual / variance if variance else float(not residual)
    return DistanceFit(start, a / unit, b / unit**2, explained)

"""Twins, two runs on the same minibatches: how to start them apart, and their distance's law."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from o2grad.curvature.arguments import as_columns, finite
from o2grad.dynamics.lyapunov import Lyapunov
from o2grad.dynamics.tangent_map import TangentMap
from o2grad.errors import O2Error

Perturbation = Literal["max_chaos", "randn_chaos", "max_convergence", "randn_convergence", "randn"]
PERTURBATIONS: tuple[Perturbation, ...] = get_args(Perturbation)
"""The kinds that `perturbation` takes."""
# Exponents below this share of the largest in size have the sign of a float32 Hessian's rounding.
_NEUTRAL = 1e-6

Series = Tensor | Sequence[float]


def perturbation(
    kind: Perturbation,
    run: Lyapunov | TangentMap,
    epsilon: float = 0.1,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """A change of the initial parameters that starts a twin apart from an earlier run.

    Args:
        kind: Its direction at the start of that run. ``"max_chaos"`` and ``"max_convergence"`` are
            those of the largest and the smallest exponent. ``"randn_chaos"`` and
            ``"randn_convergence"`` are random among those with positive and with negative
            exponents. ``"randn"`` is random among all.
        run: The earlier run's `Lyapunov`, made with ``k="all"`` unless `kind` is ``"randn"``.
            For that kind and ``"max_chaos"``, a `TangentMap` will do.
        epsilon: The length of the change.
        generator: The source of the random kinds; by default PyTorch's global one.

    Returns:
        A vector of P entries in the parameters' dtype, in the order of the Hessian's rows.

    Raises:
        O2Error: If `kind` is unknown, `run` is unfit, or no exponent has the sign asked for.
    """
    if kind not in PERTURBATIONS:
        raise O2Error(f"Unknown perturbation {kind!r}. Pass one of {PERTURBATIONS}.")
    if isinstance(run, TangentMap) and kind in ("max_chaos", "randn"):
        layout = run._layout
    elif isinstance(run, Lyapunov) and (kind == "randn" or run.k == "all"):
        layout = run._players.layout
    else:
        raise O2Error(
            "The perturbations need the finite-time directions of the tangent map. For "
            "'max_chaos', pass the TangentMap of an earlier run. The other directions need its "
            "Lyapunov(model, optimizer, k='all'), which fits a few thousand parameters."
        )
    length = finite(epsilon, "epsilon", 0)
    device = layout.device if generator is None else generator.device

    def draw(count: int) -> Tensor:
        values = torch.randn(count, generator=generator, dtype=torch.float64, device=device)
        return values.to(layout.device)

    if kind == "randn":
        vector = draw(layout.size)
    elif isinstance(run, TangentMap):
        if run._growth is None:
            run.exponents(1)
        vector = run.directions("start")[:, 0]
    elif kind.startswith("max"):
        vector = run.directions("start")[:, 0 if kind == "max_chaos" else -1]
    else:
        directions = run.directions("start")[:, _with_sign_of(run.exponents(), kind)]
        vector = directions @ draw(directions.shape[1])
    return (length / vector.norm() * vector).to(layout.dtype)


def _with_sign_of(exponents: Tensor, kind: str) -> Tensor:
    """A mask of the positive exponents for ``randn_chaos``, and else of the negative ones."""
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
    """The law ``d² = epsilon² + a t + b t²`` of the distance `d` between twins at step `t`.

    `fit_distance` returns it. Call it with steps to get `d` at each.

    Attributes:
        epsilon: The distance at the start.
        a: The coefficient of diffusion.
        b: The coefficient of drift.
        r_squared: The share of the variance of d² that the law explains.
    """

    epsilon: float
    a: float
    b: float
    r_squared: float

    def __call__(self, steps: Series) -> Tensor:
        """The distance that the law gives at each of the `steps`, in float64."""
        t = torch.as_tensor(steps, dtype=torch.float64, device=getattr(steps, "device", "cpu"))
        return (self.epsilon**2 + self.a * t + self.b * t**2).sqrt()


def fit_distance(steps: Series, distances: Series, epsilon: float) -> DistanceFit:
    """The least-squares fit of ``d² = epsilon² + a t + b t²`` to the distances between twins.

    Args:
        steps: The steps `t` at which the distance was measured, with two or more after 0.
        distances: The distance `d` at each.
        epsilon: The distance at the start, which is not fitted.

    Returns:
        A `DistanceFit`.

    Raises:
        O2Error: If there are too few steps, the lengths differ, or a value is not finite.

    Example:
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

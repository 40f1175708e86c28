"""Following the top eigenpairs of a symmetric matrix that changes a little from call to call.

This is Davidson's method without a preconditioner: the search space starts from the last vectors,
and grows by the residuals of those that have moved too far. One more vector, the *guard*, follows
the next eigenvalue, so that one which rises from below is there when it overtakes. The guard rests
while the others are still good and it cannot have caught up with them.

No residual leads into a block of the matrix that the vectors have no part in, such as the rows of
an embedding that only the new minibatch uses. Only a *search* finds those: the guard is mixed with
noise, and refined. A call searches if its caller asks, or if the followed values have just jumped.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.linalg import eigen
from o2grad.linalg.krylov import Times, inner, inverse, norms
from o2grad.linalg.wide import widened

# The search space is cut back to two blocks of vectors when it has this many.
MOST_BLOCKS = 10
# A call returns what it has after this many rounds of products. The residuals then show it.
MOST_ROUNDS = 200
# The fewest products that the guard gets in a search.
SHORT_SEARCH = 8
# The values have jumped if their sum has changed by this share of the largest. That call searches,
# and so do this many further ones.
_JUMP, _SEARCHES_AFTER_JUMP = 0.1, 4
# Before a search, the guard gets a random vector of this length, so that it lacks no direction.
_NOISE = 0.5
# A resting guard is taken to rise in each call by this share of the largest eigenvalue, and by
# twice as much as it last did.
_LEAST_RISE = 0.01
# The residual of a vector that is followed closely lies mostly in the bulk of the spectrum, where
# it changes the value little. So it may be this many times the error that is aimed at.
_SLACK = 3


class Guard(NamedTuple):
    """What is known of the eigenvalue below the followed ones, from the guard's last product."""

    value: float = math.nan
    error: float = math.inf
    rise: float = math.inf
    """How far the value may rise from one call to the next."""
    age: int = 0
    """The calls since that product."""
    followed_sum: float = math.nan
    """The sum of the followed values in the last call."""
    searches: int = 0
    """How many more calls must search, since those values have jumped."""

    @property
    def ceiling(self) -> float:
        """How high that eigenvalue may be by now."""
        return self.value + self.error + (self.age and self.age * self.rise)

    def renewed(self, value: float, error: float, top: float) -> "Guard":
        """After a new product, where `top` is the largest eigenvalue."""
        seen = math.inf if math.isnan(self.value) else max(value - self.value, 0) / self.age
        return self._replace(
            value=value, error=error, rise=_LEAST_RISE * abs(top) + 2 * seen, age=0
        )


class RitzPairs(NamedTuple):
    """Approximate eigenpairs, the largest first, with the norms of ``A v - λ v``."""

    values: list[float]
    residuals: list[float]
    vectors: Tensor
    """As rows."""


def follow(
    times: Times,
    start: Tensor,
    guard: Guard,
    count: int,
    tol: float,
    patience: int,
    generator: torch.Generator,
) -> tuple[RitzPairs, Guard]:
    """The `count` largest eigenpairs, and what the next call needs as its `guard`.

    The rows of `start` are the last call's vectors: `count` of them, and the guard's if the matrix
    has room for it. Each residual ends below `tol` times the size of the largest value. The guard
    gets at least `patience` further products, and more while it may reach above the last value.
    """
    guard = guard._replace(age=guard.age + 1)
    patience = max(patience, SHORT_SEARCH if guard.searches else 0)
    found, renewed = _refined(times, start, guard, count, tol, patience, generator)
    change = abs(sum(found.values[:count]) - guard.followed_sum)
    has_jumped = change >= _JUMP * abs(found.values[0])
    if has_jumped and not patience:
        found, renewed = _refined(times, found.vectors, guard, count, tol, SHORT_SEARCH, generator)
    searches = _SEARCHES_AFTER_JUMP if has_jumped else max(guard.searches - 1, 0)
    return found, renewed._replace(followed_sum=sum(found.values[:count]), searches=searches)


def _refined(
    times: Times,
    start: Tensor,
    guard: Guard,
    count: int,
    tol: float,
    patience: int,
    generator: torch.Generator,
) -> tuple[RitzPairs, Guard]:
    """One run of Davidson's method for `follow`, which is a search if there is `patience`."""
    if patience and len(start) > count:
        noise = torch.empty_like(start[-1:]).uniform_(-1, 1, generator=generator)
        start = torch.cat([start[:-1], start[-1:] + _NOISE * inverse(norms(noise)) * noise])
    block = count if not patience and math.isfinite(guard.ceiling) else len(start)
    fresh, resting = start[:block], start[block:]
    basis = images = start[:0]
    for round in range(MOST_ROUNDS):
        if len(fresh := _orthonormal(fresh, basis)):
            basis, images = torch.cat([basis, fresh]), torch.cat([images, times(fresh)])
        (values, residuals, vectors), errors, mixtures = _ritz_pairs(basis, images, block)
        limit, gap = tol / _SLACK * abs(values[0]), tol * _SLACK * abs(values[0])
        if not round:  # A poor start, as on a new minibatch, may be mixed with any eigenvector.
            is_close = max(residuals[:count]) <= gap
        bounds = [_error(residual, gap if is_close else 0) for residual in residuals]
        wanted = [index for index, bound in enumerate(bounds[:count]) if bound > limit]
        if len(values) > count:
            may_overtake = values[-1] + bounds[-1] > values[-2] + limit
            wanted += [count] if round < patience or may_overtake else []
        if len(resting) and (wanted or guard.ceiling > values[-1]):
            fresh, resting, block = torch.cat([errors[wanted], resting]), start[:0], len(start)
            continue
        if not (wanted and len(fresh)):
            break
        if len(basis) + len(wanted) > MOST_BLOCKS * block:
            basis, images = mixtures[: 2 * block] @ basis, mixtures[: 2 * block] @ images
        fresh = errors[wanted]
    if len(values) > count:
        guard = guard.renewed(values[-1], bounds[-1], values[0])
    return RitzPairs(values, residuals, torch.cat([vectors, resting])), guard


def _ritz_pairs(basis: Tensor, images: Tensor, count: int) -> tuple[RitzPairs, Tensor, Tensor]:
    """The `count` top pairs within `basis`, their ``A v - λ v``, and all pairs' coordinates."""
    values, mixtures = eigen.eigh(widened(inner(basis, images)))
    values, mixtures = values.flip(0)[:count].to(basis), mixtures.flip(1).T.to(basis)
    vectors = mixtures[:count] @ basis
    errors = (mixtures[:count] @ images).addcmul_(vectors, values[:, None], value=-1)
    return RitzPairs(values.tolist(), norms(errors)[:, 0].tolist(), vectors), errors, mixtures


def _error(residual: float, gap: float) -> float:
    """How far a Ritz value may lie below its eigenvalue, if the others are a `gap` further down.

    This is Temple's inequality. With no gap, the residual itself is the bound.
    """
    return residual**2 / gap if gap > residual else residual


def _orthonormal(rows: Tensor, basis: Tensor) -> Tensor:
    """Orthonormal rows for what `rows` add to the span of `basis`. Mere rounding is left out."""
    least = torch.finfo(rows.dtype).eps ** 0.5
    rows = rows * inverse(norms(rows))
    for _ in range(2):  # The second time removes the rounding of the first.
        rows = rows - inner(rows, basis) @ basis
        squares, mixtures = eigen.eigh(widened(inner(rows, rows)))
        kept = squares > least
        rows = (mixtures[:, kept] * squares[kept].rsqrt()).T.to(rows) @ rows
        if not kept.any() or squares[0] > 1 / 2:
            break
    return rows

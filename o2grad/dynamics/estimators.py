"""The two estimators, which turn the tangents that a run carries into its Lyapunov exponents."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.dynamics import graded
from o2grad.dynamics.updates import THETA
from o2grad.errors import O2Error
from o2grad.tuning import tuning

# Products may be in float32, so columns must stay within this factor of being orthonormal.
SLACK = 4.0
# A column that one step has shrunk by this factor is only rounding.
VANISHED = 1e-14


class Growth(NamedTuple):
    """How far some directions have grown, with each one's column at the `start` and `now`."""

    logs: Tensor
    """The log of each direction's growth, descending, with NaN for those that are unresolved."""
    now: Tensor
    start: Tensor


class Estimator(ABC):
    """Holds the tangents of the parameters and of each optimizer state, as float64 columns.

    `Lyapunov.state_dict` stores the attributes under their names, so those must stay.
    """

    def __init__(self, theta: Tensor, start: Tensor | None, count: int) -> None:
        self.blocks = {THETA: theta}
        """P × columns, for the parameters and for each state of the optimizer."""
        self.start = start
        """The first `count` columns of `theta` at the start; `None` stands for the identity."""
        self.count = count
        self.scales = theta.new_zeros(count)
        """The logs of the factors that have been divided out of the columns."""

    @abstractmethod
    def renormalise(self, carried: list[Tensor]) -> None:
        """After a step, orthonormalise the columns if they have drifted far enough.

        The `carried` matrices are linear in the columns, and are recombined in the same way.
        """

    @abstractmethod
    def growth(self) -> Growth:
        """The growth since the start."""

    def logs(self) -> list[float]:
        """``growth().logs``, which may come cheaper just after `renormalise`."""
        return self.growth().logs.tolist()

    def _stacked(self) -> Tensor:
        blocks = [block[:, : self.count] for block in self.blocks.values()]
        return torch.cat(blocks) if len(blocks) > 1 else blocks[0]

    def _replace(self, q: Tensor, r: Tensor, order: Tensor | slice, carried: list[Tensor]) -> None:
        """Take `q` as the columns, given ``columns[:, order] = q @ r``, and update `carried`."""
        for block, rows in zip(self.blocks.values(), q.chunk(len(self.blocks)), strict=True):
            block[:, : self.count] = rows
        for columns in (matrix[:, : self.count] for matrix in carried):
            columns.copy_(
                torch.linalg.solve_triangular(r, columns[:, order], upper=True, left=False)
            )


class GrowthRates(Estimator):
    """The logs of the diagonal of R in ``Y start = Q R`` (Benettin et al., 1980)."""

    def __init__(self, start: Tensor) -> None:
        # Hessian products take and give each column contiguously.
        super().__init__(
            start.T.clone(memory_format=torch.contiguous_format).T, start, len(start.T)
        )
        self._pivots: list[float] | None = None
        """R's diagonal for the parameters' block, if `renormalise` has found it cheaply."""

    def renormalise(self, carried: list[Tensor]) -> None:
        own, *others = (block.T @ block for block in self.blocks.values())
        pivots, longest = cholesky_pivots(sum(others, own))
        if min(pivots) > 1 / SLACK and longest < SLACK:
            pivots = cholesky_pivots(own)[0] if others else pivots
            self._pivots = pivots if min(pivots) > 1e-3 else None
            return
        q, r = graded.orthonormal(self._stacked())
        self.scales += self._logs_of(r)
        r.diagonal().clamp_min_(VANISHED)
        self._replace(q, r, slice(None), carried)
        self._pivots = None if others else [1.0] * self.count

    def restart(self, carried: list[Tensor]) -> None:
        """Count the growth from now on, along the directions that the columns have turned to."""
        self.start, r = graded.orthonormal(self.blocks[THETA])
        self.scales = 0 * (self.scales + self._logs_of(r))  # A vanished column stays NaN.
        r.diagonal().clamp_min_(VANISHED)
        for columns in (*self.blocks.values(), *carried):
            columns.copy_(torch.linalg.solve_triangular(r, columns, upper=True, left=False))
        self._pivots = None

    def logs(self) -> list[float]:
        if self._pivots is None or self.scales.isnan().any():
            return super().logs()
        pairs = zip(self.scales.tolist(), self._pivots, strict=True)
        return sorted((scale + math.log(pivot) for scale, pivot in pairs), reverse=True)

    def growth(self) -> Growth:
        assert self.start is not None
        q, r = graded.orthonormal(self.blocks[THETA])
        negated, order = (self.scales + self._logs_of(r)).neg().sort(stable=True)
        return Growth(-negated, q[:, order], self.start[:, order])

    def _logs_of(self, r: Tensor) -> Tensor:
        """The logs of R's diagonal; NaN from the first column that has vanished, onwards."""
        vanished = r.diagonal() < VANISHED * r.norm(dim=0).clamp_min(1)
        return r.diagonal().log().masked_fill(vanished.cumsum(0) > 0, math.nan)


def cholesky_pivots(gram: Tensor) -> tuple[list[float], float]:
    """R's diagonal and the longest column's length, from the columns' Gram matrix.

    That is far cheaper than a QR. The diagonal is a single zero if the factorisation fails.
    """
    factor, failed = torch.linalg.cholesky_ex(gram)
    return [0.0] if failed else factor.diagonal().tolist(), max(gram.diagonal().tolist()) ** 0.5


class WholeMap(Estimator):
    """The singular values of ``Y start``, which is kept as a graded product.

    A QR costs as much as hundreds of steps, so it waits until the columns may have grown apart by a
    factor of ``exp(tuning.tangent_spread)``.

    Two further columns, the `probes`, measure each step: how far it moves them is added to `clock`,
    and they are then reset. A QR is due when `clock` reaches `alarm`, which is adjusted by the
    spread that each QR finds. A small map's QR is cheap, so its `alarm` starts lower, and it never
    waits more than ``count / 2`` steps.
    """

    def __init__(self, start: Tensor | None, probes: Tensor) -> None:
        size = len(probes)
        count = size if start is None else start.shape[1]
        theta = probes.new_zeros(size, count + probes.shape[1])
        theta[:, count:] = self.probes = probes
        if start is None:
            theta.diagonal().fill_(1)
        else:
            theta[:, :count] = start
        super().__init__(theta, start, count)
        self.right = torch.eye(count, dtype=theta.dtype, device=theta.device)
        """The right factor of the graded product."""
        self.clock, self.waited = 0.0, 0
        self.alarm = tuning.tangent_spread / 2 * min(1, count / 1000)
        self.depth = math.inf
        """How far below the largest log σ the others can be trusted."""

    def renormalise(self, carried: list[Tensor]) -> None:
        probes = self.blocks[THETA][:, self.count :]
        self.clock += (probes - self.probes).norm().item() / self.probes.shape[1] ** 0.5
        probes.copy_(self.probes)
        self.waited += 1
        if not math.isfinite(self.clock):
            raise O2Error("The tangent of this step is not finite. Pass an eps above 0.")
        if self.clock < self.alarm and self.waited < self.count / 2:
            return
        found = graded.qr(self._stacked(), self.scales, self.right)
        self._replace(found.q, found.r, found.order, carried)
        self.scales, self.right = found.scales, found.right
        self.depth = min(self.depth, self.scales.max().item() - found.noise)
        if self.clock:
            self.alarm = min(
                2 * self.alarm, self.clock * tuning.tangent_spread / max(found.spread, 1e-9)
            )
        self.clock, self.waited = 0.0, 0

    def growth(self) -> Growth:
        now, logs, right, noise = graded.svd(
            self.blocks[THETA][:, : self.count], self.scales, self.right
        )
        top = max(logs[0].item(), self.scales.max().item())
        logs = logs.masked_fill(logs <= max(noise, top - self.depth), math.nan)
        return Growth(logs, now, right if self.start is None else self.start @ right)

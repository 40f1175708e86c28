"""The largest singular values of a run's tangent map, from passes forward and back over the run.

This is block Lanczos bidiagonalisation, written as a subspace that grows by its residuals. Rounding
hides from it whatever is far below the largest value. So the values are found in levels, each with
the directions of the earlier ones deflated along the way.
"""

import itertools
import math

import torch
from torch import Tensor

from o2grad.dynamics.estimators import Growth
from o2grad.dynamics.graded import orthonormal
from o2grad.dynamics.passes import ScaledColumns, deflated_product
from o2grad.dynamics.recording import Recording
from o2grad.errors import O2Error
from o2grad.memory import allocation
from o2grad.memory.heap import HeapTrimmer
from o2grad.timing import progress

# The columns that go along beside the wanted ones, since a close next value slows those down.
_SPARE = 2
# The subspace is halved when it has this many blocks.
_BLOCKS = 6
# The search gives up after this many rounds without a new smallest error.
_PATIENCE = 15
# The most rounds for which it looks for a value that hides behind many equal ones.
_MOST_LOOKS = 15


class SingularSearch:
    """Finds singular triplets of the P × P map of a `run`, whose products are in `dtype`."""

    def __init__(
        self, run: Recording, size: int, dtype: torch.dtype, device: torch.device, tol: float
    ) -> None:
        self._run, self._size, self._device, self._tol = run, size, device, tol
        self._range = torch.finfo(dtype).eps ** (1 / 3)
        """A level has the values down to this share of its largest."""
        self._generator = torch.Generator().manual_seed(0x5EED)
        none = torch.zeros(size, 0, dtype=torch.float64, device=device)
        self._found = Growth(none[0], none, none)
        self._passes = 0
        self._trim_heap = HeapTrimmer(2**24)

    def top(self, k: int) -> Growth:
        """The `k` largest, with their left vectors as `now` and their right ones as `start`."""
        needed = 8 * self._size * min(_BLOCKS * (k + _SPARE), self._size) * 5
        what = f"Finding {k:,} exponents of {self._size:,} parameters"
        allocation.require(needed, self._device, what, "Pass a smaller k.")
        while (count := len(self._found.logs)) < k:
            pairs = zip(self._found, self._level(k - count), strict=True)
            logs, now, start = (torch.cat(pair, -1) for pair in pairs)
            self._found = Growth(logs, orthonormal(now)[0], orthonormal(start)[0])
        order = self._found.logs.neg().argsort(stable=True)
        return Growth(*(part[..., order] for part in self._found))

    def _level(self, wanted: int) -> Growth:
        """The next values: at least one, and at most `wanted`."""
        known = self._found.start
        free = self._size - known.shape[1]
        width = min(wanted + _SPARE, free)
        basis = drawn = _beyond(known, self._random(width))
        images, scale = self._times(basis, backward=False)
        if scale == -math.inf or not images.any():
            unresolved = basis.new_full((wanted,), math.nan)
            return Growth(
                unresolved, _beyond(self._found.now, basis[:, :wanted]), basis[:, :wanted]
            )
        best, best_round = math.inf, 0
        for number in itertools.count():
            _, values, right = torch.linalg.svd(torch.linalg.qr(images, mode="r").R)
            left = orthonormal(images @ right[:width].T)[0]
            pulled, log = self._times(left, backward=True)
            pulled *= math.exp(log - scale)
            pulled -= known @ (known.T @ pulled)
            residuals = pulled - basis @ (basis.T @ pulled)
            count = int((values[:wanted] >= self._range * values[0]).sum())
            errors = self._errors(residuals[:, :count], values[:count], scale)
            if number < _MOST_LOOKS:
                errors *= _dilution(drawn.T @ basis @ right[:count].T, free)
            error = float(errors.max())
            if basis.shape[1] == free or (number and error <= self._tol):
                break
            if error < best or not number:
                best, best_round = error if number else math.inf, number
            elif number > best_round + _PATIENCE:
                raise O2Error(
                    f"The exponents do not settle to tol={self._tol:g}, but only to {best:.2g}. "
                    "Pass a larger tol, or train in float64."
                )
            progress.note("error", f"{error:.2g}")
            if basis.shape[1] >= _BLOCKS * width:
                kept = right[: _BLOCKS // 2 * width].T
                basis, images = basis @ kept, images @ kept
            new = _beyond(torch.cat([known, basis], 1), residuals)
            moved, log = self._times(new, backward=False)
            basis = torch.cat([basis, new], 1)
            images = torch.cat([images, moved * math.exp(log - scale)], 1)
        # The last pass back has taken the vectors half a round further.
        start, values, turn = torch.linalg.svd(pulled, full_matrices=False)
        now = left @ turn[:count].T
        return Growth(values[:count].log() + scale, now, start[:, :count])

    @staticmethod
    def _errors(residuals: Tensor, values: Tensor, scale: float) -> Tensor:
        """A bound on the error of each log σ, as a share of its size between 0.1 and 1."""
        sizes = (values.log() + scale).abs().clamp(0.1, 1)
        # The residual of the pass forward is zero, which tightens the bound by √2.
        return residuals.norm(dim=0) / values / sizes / math.sqrt(2)

    def _times(self, columns: Tensor, backward: bool) -> ScaledColumns:
        # The subspace's matrices keep growing, so none fits into the gap that the last one left.
        self._trim_heap()
        self._passes += 1
        progress.note("pass", str(self._passes))
        known = self._found.now if backward else self._found.start
        # The number of passes is not known. It is 10 to 20.
        with progress.part(1 / max(17 - self._passes, 4)):
            return deflated_product(self._run, known, columns, backward)

    def _random(self, count: int) -> Tensor:
        shape = self._size, count
        draws = torch.randn(shape, generator=self._generator, dtype=torch.float64, device="cpu")
        return draws.to(self._device)


def _dilution(overlaps: Tensor, size: int) -> Tensor:
    """By how much each vector's residual may understate its distance from a larger value.

    Where most directions stay as they are, so does a random one. It has only ``1 / √size`` of a
    growing direction, and so hardly any residual. A vector is suspect as far as its `overlaps` with
    the random columns exceed three times those by chance.
    """
    chance = math.sqrt(len(overlaps) / size)
    dilution: Tensor = overlaps.norm(dim=0) / (3 * chance)
    return dilution.clamp_min(1)


def _beyond(basis: Tensor, columns: Tensor) -> Tensor:
    """Orthonormal columns that extend `basis` by the span of `columns`, as far as there is room."""
    whole: Tensor = torch.linalg.qr(torch.cat([basis, columns], 1)).Q
    return whole[:, basis.shape[1] :].clone()

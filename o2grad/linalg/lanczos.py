"""Extreme eigenpairs from products: block Lanczos with thick restarts (Wu and Simon, 2000).

Unlike the textbook method, it does not stop at small residuals alone. It also rules out, up to a
small `RISK`, a more extreme eigenvalue that the basis has not yet found. A random first block does
that as the search goes. A search from given vectors is checked afterwards, with new random ones.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.errors import O2Error
from o2grad.linalg import eigen
from o2grad.linalg.krylov import NotConverged, Report, Times, inner, inverse, norms
from o2grad.linalg.tiles import spans
from o2grad.linalg.wide import wide_device
from o2grad.tuning import tuning

Key = Callable[[Tensor], Tensor]
"""Ranks eigenvalues: those with a larger key are wanted more."""
Provide = Callable[[int], Times]
"""Returns the matrix's product, after checking that the search may take this many bytes."""

# The search ends once the chance that it has passed over an eigenvalue is about this small.
RISK = 1e-4
# Rows whose Gram matrix has at most this condition number are made orthonormal in one round.
WELL_CONDITIONED = 16
# Each round gains half the digits, so this many fail only if the arithmetic is faulty.
MOST_ROUNDS = 16


class Goal(NamedTuple):
    """The `k` eigenvalues of largest `key`, with residuals of at most `tol` times the norm."""

    k: int
    key: Key
    tol: float
    max_steps: int
    roomy: bool
    """Whether the basis may be larger than it has to be."""
    exhaustive: bool = True
    """Whether to rule out eigenvalues that the start vectors lack."""


def extreme_pairs(
    provide: Provide,
    goal: Goal,
    start: Tensor,
    width: int,
    generator: torch.Generator,
    report: Report | None = None,
) -> tuple[Tensor, Tensor]:
    """The eigenvalues that `goal` asks for, and their eigenvectors as rows.

    The search multiplies `width` vectors at each step, and begins near the rows of `start`. Raises
    `NotConverged` if it stalls, or takes more than `goal.max_steps` steps.
    """
    search = _Search(provide, goal, start, width, generator)
    values, vectors = search.run(report)
    if len(start) and goal.exhaustive:
        if search.rules_out_others(width):
            return values, vectors
        start, width = start[:0], goal.k
    elif goal.exhaustive:
        # Each vector of a block finds one copy of a repeated eigenvalue, so there may be more.
        equal = (values[:, None] - values).abs() <= 2 * goal.tol * search.norm
        if width >= goal.k or not ((equal.sum(1) >= width) & ~equal[-1]).any():
            return values, vectors
        width = goal.k
    elif len(start) > width and search.has_left_out(start, values, vectors):
        width = len(start)
    else:
        return values, vectors
    del search, vectors
    return extreme_pairs(provide, goal, start, width, generator, report)


class _Search:
    """One run of block Lanczos.

    The basis's rows ``:_done`` have been multiplied by the matrix, and ``_done:_end`` are the next
    block. The block before that starts at `_recent`. The small matrices are in float64 and on the
    CPU, where their many operators cost a GPU no launches.
    """

    def __init__(
        self, provide: Provide, goal: Goal, start: Tensor, width: int, generator: torch.Generator
    ) -> None:
        self._goal, self._generator = goal, generator
        size, least = start.shape[1], goal.k + 5 * width
        usual = min(2 * goal.k + 8 * width, tuning.lanczos_most_entries // size)
        roomy = (
            min(tuning.lanczos_roomy_vectors, tuning.lanczos_roomy_entries // size)
            if goal.roomy
            else 0
        )
        capacity = min(max(least, usual, roomy), size + width)
        # A CPU works on long rows in parts that stay in its cache, and a GPU on whole ones.
        self._part = min(size, tuning.krylov_sum_terms) if start.is_cpu else size
        scratch = 6 * (max(goal.k, width) if start.is_cpu else width) * self._part
        entries = (capacity + goal.k + (4 if len(start) else 2) * width) * size + scratch
        self._times = provide(entries * start.element_size() + 40 * capacity**2)
        self._basis = start.new_empty(capacity, size)
        self._matrix = torch.zeros(capacity, capacity, dtype=torch.float64, device="cpu")
        """The matrix projected on the basis. Only its lower triangle is kept."""
        self._done = self._end = self._recent = 0
        self._eps = torch.finfo(start.dtype).eps
        self.norm = 0.0
        """A lower bound on the matrix's norm, to which the tolerance is relative."""
        first = _sums(start, width) if len(start) else self._random(width)
        coordinates = self._append(first, scale=16)
        self._is_witnessed = goal.exhaustive and not len(start)
        """Whether the first block is random, and must rule out other eigenvalues."""
        self._ends = [sign for sign in (1, -1) if goal.key(self._matrix.new_tensor(sign)) > 0]
        """The ends of the spectrum that are wanted: 1 for the top, and -1 for the bottom."""
        self._witnesses = self._matrix.new_zeros(len(self._ends), capacity, width)
        """``[end, basis vector, vector of the first block]``: the coordinates of vectors that
        overlap an eigenvector which the search has missed as the first block does."""
        self._witnesses[:, : self._end] = coordinates.T

    def run(self, report: Report | None) -> tuple[Tensor, Tensor]:
        k, _, tol, max_steps, *_ = self._goal
        steps = due = 0
        size, width = self._basis.shape[1], self._witnesses.shape[2]
        least_overlap = _least_overlap(width, size)
        while True:
            if self._end == self._done:  # The start vectors are zero, or lack enough directions.
                self._append(self._random(width), scale=16)
            self._step()
            steps += 1
            block, last = self._end - self._done, steps >= max_steps
            if not block and self._done < k and not last:
                continue
            full = self._end + block > len(self._basis)
            if self._done < max(due, k) and block and not (full or last):
                continue
            values, vectors, residuals = self._ritz_pairs()
            wanted = residuals[:k].clamp(min=self._eps * self.norm)
            worst = wanted.max().item()
            if report:
                report(worst / (self.norm or 1))
            small = len(wanted) == k and worst <= tol * self.norm
            if small and (
                not self._is_witnessed
                or (self._leak(values, vectors, k).norm(dim=(1, 2)) <= least_overlap).all()
            ):
                rows = vectors[:, :k].T.to(self._basis) @ self._basis[: self._done]
                return values[:k].to(rows), rows
            stalled = not small and worst <= self._eps * self.norm
            if last or stalled or not block:
                raise NotConverged.of(
                    f"The eigenpairs did not converge to tol={tol:.0e} in {steps:,} steps",
                    wanted / (self.norm or 1),
                    "Raise tol or max_steps, use float64, or take the exact h.eigh().",
                )
            if full:
                self._restart(values, vectors)
            if self._done**2 > size:  # The Ritz pairs now cost more than orthogonalising a block.
                due = self._done + self._done // 12

    def rules_out_others(self, count: int) -> bool:
        """Whether `count` random vectors show that no eigenvalue beats those that `run` found.

        That holds if ``threshold - H`` is positive definite beside the found vectors, or equally
        its Schur complement beside the whole basis. Conjugate gradients cannot shrink a residual's
        part along a negative direction without meeting one, so a tiny residual rules them out.
        """
        done, end, k, unit = self._done, self._end, self._goal.k, self.norm or 1
        known, block = self._basis[:done], self._basis[done:end]
        values, vectors, _ = self._ritz_pairs()
        couplings = self._matrix[done:end, :done] @ vectors[:, k:]
        threshold = self._threshold(values).item()

        def beside(rows: Tensor) -> Tensor:
            return rows.addmm_(inner(rows, known), known, alpha=-1)

        def times(sign: int, rows: Tensor) -> Tensor:
            correction = (couplings / (sign * threshold - values[k:]) @ couplings.T).to(rows)
            images = self._times(rows).addmm_(inner(rows, block) @ correction, block)
            return beside(images.div_(-sign * unit).add_(rows, alpha=threshold / unit))

        goal, steps = _least_overlap(count, known.shape[1]), self._goal.max_steps
        return all(
            _is_positive(partial(times, sign), beside(self._random(count)), goal, steps)
            for sign in self._ends
        )

    def has_left_out(self, start: Tensor, values: Tensor, vectors: Tensor) -> bool:
        """Whether a row of `start` has a large part beside the found pairs that would beat one."""
        for row in start.split(1):
            rest = row * inverse(norms(row))
            rest.addmm_(inner(rest, vectors), vectors, alpha=-1)
            if (square := norms(rest).square()) > 0.1:
                quotient = inner(self._times(rest), rest) / square
                if self._goal.key(quotient).item() > self._threshold(values).item():
                    return True
        return False

    def _threshold(self, values: Tensor) -> Tensor:
        """The key from which an eigenvalue is clearly more extreme than the `k`-th of `values`."""
        k, key, tol, *_ = self._goal
        return key(values[k - 1]) + max(2 * tol * self.norm, torch.finfo(values.dtype).tiny)

    def _leak(self, values: Tensor, vectors: Tensor, first: int) -> Tensor:
        """What is left of the witnesses without the Ritz vectors before `first`, in the next block.

        An eigenvector `u` of value `λ` overlaps a Ritz vector of value `θ` by
        ``uᵀ residual / (λ - θ)``. So this bounds the witnesses' overlap with any `u` beyond the
        found values. A random vector overlaps `u` by about ``1 / √P``, so a far smaller bound rules
        `u` out.
        """
        done, end = self._done, self._end
        gaps = values.new_tensor(self._ends)[:, None] * self._threshold(values) - values[first:]
        others = vectors[:, first:]
        moved = others @ (others.T @ self._witnesses[:, :done] / gaps.unsqueeze(2))
        return self._witnesses[:, done:end] + self._matrix[done:end, :done] @ moved

    def _step(self) -> None:
        """Multiply the next block, and append the new directions in its images."""
        done, end = self._done, self._end
        images = self._times(self._basis[done:end])
        # In exact arithmetic, the images have no part along earlier rows than these.
        near = self._basis[self._recent : end]
        overlaps = inner(images, near)
        self._matrix[self._recent : end, done:end] = found = overlaps.cpu().T
        self.norm = max(self.norm, found.abs().max().item())
        couplings = self._append(images.addmm_(overlaps, near, alpha=-1), self.norm)
        self._matrix[end : self._end, done:end] = couplings.T
        self._recent, self._done = done, end

    def _random(self, count: int) -> Tensor:
        """Random rows of norm one."""
        rows = self._basis.new_empty(count, self._basis.shape[1]).normal_(generator=self._generator)
        return rows.mul_(inverse(norms(rows)))

    def _append(self, rows: Tensor, scale: float) -> Tensor:
        """Append the directions in `rows` that exceed rounding errors relative to `scale`.

        It returns the coordinates of `rows` in those directions.
        """
        known, free = self._basis[: self._end], self._basis[self._end :]
        factor = torch.eye(len(rows), dtype=torch.float64, device="cpu")
        device = wide_device(rows.device)
        # In this unit, no square overflows or vanishes. That of a float32 never does.
        unit = (scale or 1) if rows.dtype == torch.float64 else 1

        def widened(part: Tensor) -> Tensor:
            return part.to(device).double()

        for _ in range(MOST_ROUNDS):
            if not len(rows):
                break
            # A single part is widened once for both of its uses.
            parts = rows.split(self._part, 1) if self._part < rows.shape[1] else (widened(rows),)
            # Orthonormalise by the Gram matrix, which is far faster than a QR of such long rows. It
            # resolves only half the digits, so nearly dependent rows take another round.
            wide = (each if unit == 1 else each / unit for each in map(widened, parts))
            squares, axes = eigen.eigh(reduce(Tensor.add_, (each @ each.T for each in wide)).cpu())
            least, most = squares[[0, -1]].tolist()
            lengths = squares.clamp_(min=most * torch.finfo(torch.float64).eps).sqrt_() * unit
            left, sizes, right = torch.linalg.svd(factor @ axes * lengths, full_matrices=False)
            rank = min(int((sizes > 2 * self._eps * scale).sum()), rows.shape[1] - self._end)
            factor, mix = (left * sizes)[:, :rank], right[:rank] / lengths @ axes.T
            rows, unit = free[:rank], 1
            for target, part in zip(rows.split(self._part, 1), parts, strict=True):
                target.copy_(mix.to(device) @ widened(part))
            del parts, part
            if most <= WELL_CONDITIONED * least:
                overlaps = inner(rows, known)
                rows.addmm_(overlaps, known, alpha=-1)
                if overlaps.cpu().square().sum() <= self._eps:
                    break
        else:
            raise O2Error(
                f"The search's vectors stay oblique, so products on {rows.device} have fewer "
                f"digits than {rows.dtype}. Remove any setting that forces TF32, or use float64."
            )
        self._end += len(rows)
        return factor

    def _ritz_pairs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Values, coordinates and residual norms, the most wanted first."""
        done = self._done
        lower = self._matrix[:done, :done].tril()
        values, vectors = eigen.eigh(lower + lower.tril(-1).T)
        self.norm = max(self.norm, values.abs().max().item())
        order = self._goal.key(values).argsort(descending=True, stable=True)
        values, vectors = values[order], vectors[:, order]
        unit, couplings = self.norm or 1, self._matrix[done : self._end, :done]
        return values, vectors, (couplings @ vectors / unit).norm(dim=0) * unit

    def _restart(self, values: Tensor, vectors: Tensor) -> None:
        """Shrink the basis to the most wanted Ritz vectors and the next block."""
        done, end, basis = self._done, self._end, self._basis
        block, count = end - done, self._goal.k
        keep = min(count + (len(basis) - 2 * block - count) // 2, done)
        rotation = vectors[:, :keep].T.to(basis)
        room = 2**20 if basis.is_cpu else 4 * self._witnesses.shape[2] * basis.shape[1]
        for part in spans(0, basis.shape[1], room // done):
            basis[:keep, part] = rotation @ basis[:done, part]
        basis[keep : keep + block] = basis[done:end].clone()
        couplings = self._matrix[done:end, :done] @ vectors[:, :keep]
        kept = vectors[:, :keep].T @ self._witnesses[:, :done]
        witnesses = torch.cat([kept, self._leak(values, vectors, keep)], 1)
        self._witnesses.zero_()[:, : keep + block] = witnesses
        self._matrix.zero_().diagonal()[:keep] = values[:keep]
        self._matrix[keep : keep + block, :keep] = couplings
        self._recent, self._done, self._end = 0, keep, keep + block


def _sums(start: Tensor, count: int) -> Tensor:
    """The rows of `start`, normalised and added up in `count` groups.

    The Krylov space of a sum of vectors near different eigenvectors soon separates them. So they
    all converge together, with little more than the products that one of them would take.
    """
    rows = start.new_zeros(count, start.shape[1])
    for index, (row, scale) in enumerate(zip(start, inverse(norms(start)), strict=True)):
        rows[index % count].addcmul_(row, scale)
    return rows


def _least_overlap(count: int, size: int) -> float:
    """The overlap with any one direction that `count` random unit vectors miss with `RISK`."""
    return math.pow(RISK * math.gamma(count / 2 + 1), 1 / count) * math.sqrt(2 / size)


def _is_positive(times: Times, residuals: Tensor, goal: float, max_steps: int) -> bool:
    """Whether conjugate gradients bring `residuals` to the norm `goal` in positive curvature."""
    directions, squares = residuals.clone(), norms(residuals).cpu().square()
    for _ in range(max_steps):
        if squares.sum() <= goal**2:
            return True
        images = times(directions)
        curvatures = (images * directions).sum(1, keepdim=True).cpu()
        if ((curvatures <= 0) & (squares > 0)).any():
            return False
        residuals.addcmul_(images, (squares * inverse(curvatures)).to(images), value=-1)
        del images
        before, squares = squares, norms(residuals).cpu().square()
        directions.mul_((squares * inverse(before)).to(residuals)).add_(residuals)
    return False

"""The spectrum of a Hessian of low rank, ``H = V S Vᵀ``, from the Gram matrix ``Vᵀ V``.

With ``Vᵀ V = Rᵀ R``, the eigenvalues that are not zero are those of the small matrix ``R S Rᵀ``.
Its eigenvector `y` gives the Hessian's, ``V S Rᵀ y / λ``.
"""

from functools import cached_property

import torch
from torch import Tensor

from o2grad.blocks.low_rank import add_products
from o2grad.blocks.sinks import Sink
from o2grad.curvature.factors import Factors
from o2grad.curvature.layout import Layout
from o2grad.curvature.spectrum import Spectrum, rounding
from o2grad.errors import require_finite
from o2grad.linalg import eigen
from o2grad.linalg.basis import Basis, Whole
from o2grad.linalg.damped import DampedSystem
from o2grad.linalg.frame import Frame
from o2grad.linalg.tiles import length
from o2grad.linalg.wide import wide_device, wide_norm, widened
from o2grad.memory.limits import Limits, applying
from o2grad.state import interrupts
from o2grad.state.modes import exact_arithmetic
from o2grad.timing import progress


class GramFactors:
    """``H = V S Vᵀ``, with the P × r `frame` ``V`` and the diagonal `signs` of ``S``.

    `noise` is the rounding error that was measured in ``V``, in the Frobenius norm. The work runs
    within the budget's `limits`.
    """

    def __init__(self, frame: Frame, signs: Tensor, noise: float, limits: Limits) -> None:
        self.frame, self.signs, self._noise, self._limits = frame, signs, noise, limits

    def times(self, vectors: Tensor) -> Tensor:
        with exact_arithmetic(self.signs.device), applying(self._limits):
            return self.frame.expand(self.signs.unsqueeze(1) * self.frame.project(vectors))

    def damped_system(self, error: float) -> DampedSystem:
        """That of ``V Vᵀ`` within `error`. It is the matrix unless some `signs` are negative."""
        with exact_arithmetic(self.signs.device), applying(self._limits):
            return DampedSystem.of(self.frame, self.signs.device, error)

    def solve(self, columns: Tensor, damping: float) -> Tensor | None:
        """``(H + damping·I)⁻¹ columns``, if that is known to be definite without eigenvalues."""
        if damping <= 0 or not (self.signs > 0).all():
            return None
        with exact_arithmetic(self.signs.device), applying(self._limits):
            if damping <= 2 * self._tolerance(self._system.norm):
                return None
            solution = self._system.solve(columns.to(self.signs.device), damping)
            return None if solution is None else solution.to(self.signs.dtype).to(self.signs.device)

    def fill(self, sink: Sink, layout: Layout) -> None:
        """Write the matrix to `sink`. `layout` tells the parameters among the frame's rows."""
        numbers = {span.start: entry.number for entry, span in layout.spans.items() if entry.size}
        with exact_arithmetic(self.signs.device), applying(self._limits):
            sink.begin(overwritten=False)
            for band, columns in zip(self.frame.bands, self.frame.columns, strict=True):
                rows = {numbers[start]: part for start, part in band.items()}
                add_products(sink, rows, self.signs[columns], untouched=not columns.start)

    def diagonal(self) -> Tensor:
        with exact_arithmetic(self.signs.device), applying(self._limits):
            result = self.signs.new_zeros(self.frame.size)
            for part, rows, columns in self.frame.placed():
                part.add_squares(result[rows], self.signs[columns])
            require_finite(result.sum())
            return result

    def with_core(self) -> Factors:
        """The same matrix as its own core, for a frame that has more columns than rows."""
        size = self.frame.size
        with exact_arithmetic(self.signs.device), applying(self._limits):
            core, total = self.signs.new_zeros(size, size), 0.0
            for band, columns in zip(self.frame.bands, self.frame.columns, strict=True):
                rows = core.new_zeros(length(columns), size)
                for start, part in band.items():
                    rows[:, start : start + part.size] = part.entries(slice(0, part.size))
                core.addmm_(rows.T * self.signs[columns], rows)
                total += wide_norm(rows).item() ** 2
            norm = wide_norm(core).item()
        noise = self._noise * ((norm if self._is_semidefinite else total) ** 0.5 + self._noise)
        return Factors(Basis(size, [Whole(0, size)]), core, noise)

    def eigenvalues(self) -> tuple[Tensor, float]:
        """The r eigenvalues in ascending order, and their tolerance."""
        with exact_arithmetic(self.signs.device), applying(self._limits):
            if self._is_semidefinite:
                squares = eigen.eigvalsh(self._gram)
                values, norm = (squares * self._wide_signs).sort().values, _largest(squares)
            else:
                root, norm = self._root
                values = eigen.eigvalsh(root * self._wide_signs @ root.T)
            return self._rounded(values), self._tolerance(norm)

    def decompose(self) -> Spectrum:
        """The raw spectrum, less the eigenvalues so small that their vectors would be noise."""
        with exact_arithmetic(self.signs.device), applying(self._limits):
            if self._is_semidefinite:
                squares, vectors = eigen.eigh(self._gram)
                values, norm = squares.clamp(min=0) * self._wide_signs, _largest(squares)
                coordinates = vectors.div_(squares.sqrt())
            else:
                root, norm = self._root
                values, vectors = eigen.eigh(root * self._wide_signs @ root.T)
                coordinates = (root * self._wide_signs).T @ vectors.div_(values)
            order = values.argsort()
            sizes = eigen.narrowed(values[order], self.signs.dtype).abs()
            kept = order[sizes > torch.finfo(self.signs.dtype).eps * norm]
            values, coordinates = self._rounded(values[kept]), self._rounded(coordinates[:, kept])
            return Spectrum(self.frame, values, coordinates, self._tolerance(norm))

    @cached_property
    def _wide_signs(self) -> Tensor:
        return widened(self.signs)

    @cached_property
    def _is_semidefinite(self) -> bool:
        return bool((self.signs == self.signs[:1]).all())

    @cached_property
    def _gram(self) -> Tensor:
        device = wide_device(self.signs.device)
        with progress.before(eigen.cost(self.frame.rank, vectors=False), torch.float64, device):
            gram = self.frame.gram(device)
        interrupts.deliver()
        return gram

    @cached_property
    def _system(self) -> DampedSystem:
        return DampedSystem(self._gram, self.frame.to(torch.float64, self._gram.device))

    @cached_property
    def _root(self) -> tuple[Tensor, float]:
        """``R``, and the norm of the Gram matrix."""
        # Where terms of both signs cancel, the root of a Gram matrix keeps only half of its digits.
        # That is enough for float32.
        if self.signs.dtype == torch.float64:
            root = self.frame.triangle(self.signs.device)
            return root, _largest(eigen.eigvalsh(root @ root.T))
        squares, vectors = eigen.eigh(self.frame.gram(self.signs.device))
        return vectors.mul_(squares.clamp(min=0).sqrt()).T, _largest(squares)

    def _tolerance(self, norm: float) -> float:
        """The rule of `spectrum.tolerance_of`, for a `V` whose largest singular value is √norm."""
        measured = self._noise * (norm**0.5 + self._noise)
        return max(rounding(self.frame.rank, self.signs.dtype) * norm, 2 * measured)

    def _rounded(self, tensor: Tensor) -> Tensor:
        return eigen.narrowed(tensor, self.signs.dtype).to(self.signs.device)


def _largest(squares: Tensor) -> float:
    return max(squares[-1].item(), 0.0) if len(squares) else 0.0

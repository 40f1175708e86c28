"""`Spectrum`: all the eigenpairs of a Hessian, kept in factored form.

A *raw* spectrum is that of the core as it was computed, with the eigenvalues that are only rounding
still among its `values`.
"""

import os
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from o2grad.curvature import storage
from o2grad.curvature.arguments import as_columns
from o2grad.curvature.factors import Factors
from o2grad.errors import O2Error
from o2grad.linalg import eigen
from o2grad.linalg.basis import Basis
from o2grad.linalg.deflation import NullSpaceDeflation
from o2grad.linalg.frame import Frame
from o2grad.linalg.tiles import spans
from o2grad.linalg.wide import widened
from o2grad.memory import allocation
from o2grad.state import interrupts
from o2grad.state.modes import exact_arithmetic
from o2grad.timing import progress
from o2grad.tuning import tuning

Function = Callable[[Tensor], Tensor]


def tolerance_of(factors: Factors, values: Tensor) -> float:
    """How close to zero an eigenvalue counts as zero.

    That is ``(8 + √r) ε ‖H‖``, or twice the measured rounding error where terms have cancelled.
    """
    norm = values.abs().max().item() if len(values) else 0.0
    return max(rounding(factors.basis.rank, values.dtype) * norm, 2 * factors.noise)


def rounding(rank: int, dtype: torch.dtype) -> float:
    """The error of the eigenvalues of a matrix of this size, relative to its norm."""
    return float((8 + rank**0.5) * torch.finfo(dtype).eps)


class Spectrum:
    """All the eigenpairs of a P × P Hessian, from `Hessian.eigh` or `Spectrum.load`.

    The eigenvectors stay factored and the null space implicit, so `apply` and `diagonal` give any
    function of the matrix without P × P memory. The constructor is private.

    Attributes:
        values: The eigenvalues further from zero than `tolerance`, ascending.
        tolerance: The rounding error of the eigenvalues. Those within it count as zero.

    >>> from o2grad import O2Model
    >>> net = torch.nn.Linear(3, 1, bias=False)
    >>> loss = (net.weight.square() * torch.tensor([2, 0, -1])).sum()
    >>> spectrum = O2Model(net).hessian(loss).eigh()
    >>> spectrum.values.round(), spectrum.nullity
    (tensor([-2.,  4.]), 1)
    >>> spectrum.diagonal(lambda value: 1 / (value + 4))
    tensor([0.1250, 0.2500, 0.5000])
    """

    _progress: bool | None = False
    """The model's setting of the bar when `Hessian.eigh` made this."""

    def __init__(
        self, basis: Basis | Frame, values: Tensor, coordinates: Tensor, tolerance: float
    ) -> None:
        # The eigenvectors are `basis`, P × r, times `coordinates`, r × len(values).
        self._basis, self._coordinates = basis, coordinates
        self.values, self.tolerance = values, tolerance

    @property
    def nullity(self) -> int:
        """The number of eigenvalues that count as zero, which is P less the length of `values`."""
        return self._basis.size - len(self.values)

    @cached_property
    @progress.read(name="vectors")
    def vectors(self) -> Tensor:
        """The eigenvectors, with a column for each of `values`. They are formed at first use.

        Raises:
            O2Error: If they do not fit in memory. `apply` and `diagonal` do without them.
        """
        size, values = self._basis.size, self.values
        what = f"The {size:,} × {len(values):,} matrix of eigenvectors"
        remedy = "Use apply(f, v) or diagonal(f), which do not form it, or h.top(k)."
        allocation.require(size * values.nbytes, values.device, what, remedy)
        with exact_arithmetic(values.device):
            with progress.part(1 / 2):
                vectors = self._basis.expand(self._coordinates)
            return _orthonormalised(vectors, values) if self._has_frame else vectors

    def __repr__(self) -> str:
        negative = int((self.values < 0).sum())
        return (
            f"Spectrum({negative} negative, {self.nullity} null, {len(self.values) - negative} "
            f"positive, tolerance {self.tolerance:.1e}, {self.values.dtype})"
        )

    @progress.read()
    def apply(self, f: Function, v: Tensor) -> Tensor:
        """The product ``f(H) v``, with ``f(0)`` on the null space.

        Args:
            f: Maps a tensor of eigenvalues, which includes zero if there is a null space.
            v: A vector of P entries, or a P × k matrix. The result has the same shape.

        Raises:
            O2Error: If `v` has another shape, or if it, `f` or the result is not finite.
        """
        columns = as_columns(v, self._basis.size, "apply(f, v)")
        with exact_arithmetic(self.values.device):
            columns = columns.to(self.values)
            gains, null_gain = self._evaluate(f)
            with progress.part(1 / 2):
                weights = self._project(columns)
            if self._has_frame:
                result = self._expand(weights * (gains - null_gain).unsqueeze(1))
                return without_overflow(result.add_(columns, alpha=null_gain)).reshape(v.shape)
            result = self._expand(weights * gains.unsqueeze(1))
            if null_gain:
                result.add_(columns - self._expand(weights), alpha=null_gain)
            return without_overflow(result).reshape(v.shape)

    @progress.read()
    def diagonal(self, f: Function) -> Tensor:
        """The P diagonal entries of ``f(H)``, with ``f(0)`` on the null space.

        Args:
            f: Maps a tensor of eigenvalues, which includes zero if there is a null space.

        Raises:
            O2Error: If a value of `f` or the result is not finite.
        """
        size = self._basis.size
        with exact_arithmetic(self.values.device):
            gains, null_gain = self._evaluate(f)
            if isinstance(self._basis, Frame):
                result = gains.new_full((size,), null_gain)
                for rows, tile in self._basis.tiles():
                    result[rows].addmv_((tile @ self._coordinates).square_(), gains - null_gain)
                return without_overflow(result)
            # The second column sums the squares alone. What they lack of one is the null space's.
            weights = torch.stack([gains, torch.ones_like(gains)], 1)
            sums = gains.new_zeros(size, 2)
            for part in progress.track(spans(0, len(gains), tuning.eigenvector_entries // size)):
                interrupts.deliver()
                sums.addmm_(self._basis.expand(self._coordinates[:, part]).square_(), weights[part])
            return without_overflow(sums[:, 0] + null_gain * (1 - sums[:, 1]).clamp_(min=0))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write this spectrum to a NumPy ``.npz`` file, for `load`.

        Args:
            path: The file, to which no suffix is added. An earlier one stays whole if this fails.

        Raises:
            O2Error: If the file cannot be written.
        """
        storage.save(path, self._basis, self.values, self._coordinates, self.tolerance)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> "Spectrum":
        """The spectrum that `save` wrote. Nothing in the file is executed.

        Args:
            path: The file.
            device: Where to put the tensors.

        Raises:
            O2Error: If the file is missing, damaged, or of another version of the format.
        """
        return cls(*storage.load(path, torch.device(device)))

    @property
    def _has_frame(self) -> bool:
        """Whether the eigenvectors come from a Gram matrix.

        That of ``λ`` is then orthogonal to the others only to about ``ε ‖H‖ / λ``. Weighted by
        ``f(λ) - f(0)`` it does no harm, so the null space is never projected out on its own.
        """
        return isinstance(self._basis, Frame)

    def _shows_progress(self) -> bool | None:
        return self._progress

    def _project(self, vectors: Tensor) -> Tensor:
        return self._coordinates.T @ self._basis.project(vectors)

    def _expand(self, weights: Tensor) -> Tensor:
        return self._basis.expand(self._coordinates @ weights)

    def _evaluate(self, f: Function) -> tuple[Tensor, float]:
        """`f` at `values`, and at zero if there is a null space."""
        gains = evaluate(f, torch.cat([self.values, self.values.new_zeros(min(self.nullity, 1))]))
        return gains[: len(self.values)], gains[-1].item() if self.nullity else 0.0


def evaluate(f: Function, points: Tensor) -> Tensor:
    """A user's function at some eigenvalues, checked to give a finite number for each."""
    if not callable(f):
        raise O2Error(f"f must be a function, not {f!r}. Pass one such as torch.sqrt.")
    gains = torch.as_tensor(f(points.clone()), device=points.device)
    if gains.is_complex() or gains.shape not in (points.shape, ()):
        raise O2Error(
            f"f returned {gains.dtype} values of shape {tuple(gains.shape)} for "
            f"{len(points)} eigenvalues. It must give one real number for each."
        )
    gains = gains.to(points.dtype).expand_as(points)
    if not (defined := gains.isfinite()).all():
        raise O2Error(
            f"f is not finite at the eigenvalue {points[~defined][-1].item():.3g}. Define it "
            "there, with a damping as in 1 / (x.abs() + 0.1), or with torch.where."
        )
    return gains


def eigenvalues(factors: Factors) -> Tensor:
    """The core's eigenvalues, ascending, without those that are known beforehand to be zero."""
    with exact_arithmetic(factors.core.device):
        return eigen.eigvalsh(NullSpaceDeflation(factors.basis, factors.core).small)


def decompose(factors: Factors, complete: bool = False) -> Spectrum:
    """The raw spectrum. Only if it is `complete` does it hold the core's known null vectors."""
    with exact_arithmetic(factors.core.device):
        interrupts.deliver()
        deflation = NullSpaceDeflation(factors.basis, factors.core)
        values, coordinates = eigen.eigh(deflation.small)
        coordinates = deflation.lift(coordinates)
        if complete and (null := deflation.dropped()).numel():
            cut = int((values < 0).sum())
            values = torch.cat([values[:cut], values.new_zeros(null.shape[1]), values[cut:]])
            coordinates = torch.cat([coordinates[:, :cut], null, coordinates[:, cut:]], 1)
    return Spectrum(factors.basis, values, coordinates, tolerance_of(factors, values))


def without_noise(raw: Spectrum) -> Spectrum:
    """The spectrum without the eigenpairs whose values are within its tolerance of zero."""
    with exact_arithmetic(raw.values.device):
        below = int((raw.values < -raw.tolerance).sum())
        above = int((raw.values <= raw.tolerance).sum())
        values, coordinates = (
            torch.cat([part[..., :below], part[..., above:]], -1)
            for part in (raw.values, raw._coordinates)
        )
        return Spectrum(raw._basis, values, coordinates, raw.tolerance)


def padded(values: Tensor, tolerance: float, size: int) -> Tensor:
    """All `size` eigenvalues in ascending order, with exact zeros for the null space."""
    below, above = values[values < -tolerance], values[values > tolerance]
    return torch.cat([below, values.new_zeros(size - len(below) - len(above)), above])


def all_values(raw: Spectrum) -> Tensor:
    return padded(raw.values, raw.tolerance, raw._basis.size)


def write_vectors(raw: Spectrum, out: Tensor) -> None:
    """Write a column for each of `all_values` into P × P zeros. `raw` must be complete."""
    basis, coordinates = raw._basis, raw._coordinates
    assert isinstance(basis, Basis)
    cut = int((raw.values < 0).sum())
    resume = cut + basis.size - basis.rank
    basis.add_expanded(out[:, :cut], coordinates[:, :cut])
    basis.write_complement(out[:, cut:resume])
    basis.add_expanded(out[:, resume:], coordinates[:, cut:])


def _orthonormalised(vectors: Tensor, values: Tensor) -> Tensor:
    """Nearly orthonormal `vectors`, each cleared in place of those with larger `values`."""
    cuts = spans(
        0,
        len(vectors),
        min(tuning.krylov_sum_terms, tuning.eigenvector_entries // max(len(values), 1)),
    )
    gram = widened(vectors.new_zeros(len(values), len(values)))
    for rows in cuts:
        interrupts.deliver()
        gram += widened(vectors[rows].T @ vectors[rows])
    order = values.abs().argsort(descending=True).to(gram.device)
    factor = torch.linalg.cholesky(gram[order][:, order], upper=True)
    back = order.argsort()
    correction = torch.linalg.inv(factor)[back][:, back].to(vectors)
    for rows in cuts:
        vectors[rows] = vectors[rows] @ correction
    return vectors


def without_overflow(result: Tensor) -> Tensor:
    """The `result` of a matrix function `f`. It raises an `O2Error` if an entry is not finite."""
    if not eigen.all_finite(result):
        raise O2Error(f"The result overflows {result.dtype}. Scale f down, or use float64.")
    return result

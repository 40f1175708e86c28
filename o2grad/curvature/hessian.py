"""`Hessian`, the lazy matrix, which hands each read to the module that does it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from o2grad.backprop import derived
from o2grad.blocks import sinks
from o2grad.curvature import (
    estimates,
    explain,
    inverse,
    iterative,
    kfac,
    outputs,
    preconditioning,
    spectrum,
)
from o2grad.curvature.arguments import (
    as_columns,
    as_rows,
    check_out,
    check_shape,
    fill_flat,
    finite,
    one_of,
    real,
    whole_number,
)
from o2grad.curvature.dataset.sharded import by_rows
from o2grad.curvature.exact import FactorisationCache
from o2grad.curvature.fisher import Squares, fisher
from o2grad.curvature.frames import Frames
from o2grad.curvature.kronecker import Kronecker
from o2grad.curvature.operator import Operator, empty_block
from o2grad.curvature.sample_gradients import SampleGradients
from o2grad.curvature.spectrum import Spectrum
from o2grad.errors import O2Error
from o2grad.state.modes import exact_arithmetic
from o2grad.timing import progress


class Hessian:
    """The exact P × P Hessian of a loss, of which each method computes only what it needs.

    Get one from `O2Model.hessian` or `O2Model.hessian_over`. It stays at the parameters of that
    loss, whatever happens to the model later. Its rows follow the trainable entries of
    ``net.parameters()``, each flattened row-major; `flatten` and `unflatten` convert.

    ``h @ v`` multiplies by a vector. ``h + g``, ``h - g``, ``-h``, ``c * h``, ``h / c`` and
    ``sum(hessians)`` are lazy too. Where a method takes a name, that is a parameter, or a layer or
    container with all that lies beneath it.

    Any read raises `O2Error` if a derivative is not finite, or if it does not fit in memory or in
    the model's ``memory_budget``.

    >>> from o2grad import O2Model
    >>> model = O2Model(torch.nn.Linear(2, 1))
    >>> h = model.hessian(model(torch.tensor([1.0, 2.0])).square().sum())
    >>> h.block("weight").tolist()
    [[2.0, 4.0], [4.0, 8.0]]
    >>> (h / 2) @ torch.ones(3)
    tensor([4., 8., 4.])
    >>> h.eigvalsh().round()
    tensor([ 0.,  0., 12.])
    """

    # Makes NumPy's scalars defer to `__rmul__`.
    __array_ufunc__ = None

    def __init__(self, operator: Operator, shared: Frames | None = None) -> None:
        self._operator, self._layout = operator, operator.layout
        self._shared = shared
        self._exact = FactorisationCache(operator, shared)

    @property
    def shape(self) -> torch.Size:
        """``(P, P)``, for P trainable entries."""
        return torch.Size([self._layout.size] * 2)

    @property
    def layers(self) -> list[str]:
        """The names of the layers that own the parameters, in the order of the rows."""
        return list(self._layout.by_layer())

    def __repr__(self) -> str:
        layout = self._layout
        return f"Hessian({layout.size} × {layout.size}, {len(self.layers)} layers, {layout.dtype})"

    @progress.read(explain.FOR_MATRIX)
    def to_dense(self, out: Tensor | None = None, *, sharded: bool = False) -> Tensor:
        """The P × P matrix, which is symmetric to rounding.

        Args:
            out: A tensor to write it into, with the parameters' dtype and device. It may be a view.
            sharded: Return a `DTensor` of which each rank holds some rows. The Hessian must come
                from ``hessian_over(batches, group=...)``.

        Raises:
            O2Error: If `out` does not suit, or if `sharded` is set with `out` or without a group.
        """
        layout = self._layout
        if sharded:
            if out is not None:
                raise O2Error("A sharded result cannot be written into `out`. Leave `out` out.")
            return by_rows(self._operator)
        if out is None:
            sink = empty_block(layout, layout, self._operator.pages)
        else:
            check_out(out, layout)
            sink = sinks.Matrix(out, layout.offsets, layout.offsets, is_zero=False)
        self._exact.fill(sink)
        return sink.matrix

    @progress.read(explain.FOR_MATRIX)
    def block(self, a: str, b: str | None = None) -> Tensor:
        """The dense block between two parts of the model, without the rest of the matrix.

        Args:
            a: The name of the rows: a layer, a container or a parameter.
            b: The name of the columns; by default `a`.

        Raises:
            O2Error: If a name has no parameter in this Hessian.
        """
        rows, columns = self._layout.select([a]), self._layout.select([a if b is None else b])
        compute = partial(self._operator.block, rows, columns)
        if self._operator.ranks.size > 1:
            return compute()  # The ranks' caches may differ, and none may skip a read.
        return self._operator.budget.cached((rows.entries, columns.entries), compute)

    def restrict(self, *names: str) -> "Hessian":
        """The lazy Hessian by some of the parameters alone, which keep their order.

        Args:
            *names: Layers, containers or parameters.

        Raises:
            O2Error: If there is no name, or one has no parameter in this Hessian.
        """
        if not names:
            raise O2Error("restrict() needs at least one name. Pass some of h.layers.")
        return Hessian(self._operator.replace(layout=self._layout.select(names)))

    def by_layer(self) -> dict[str, "Hessian"]:
        """Each layer's own block, as a lazy `Hessian` by the parameters that it owns directly.

        The layers share their backward passes where their blocks have low rank, as in a ReLU net or
        after `gauss_newton`. Reading all of them then costs little more than reading the first.

        >>> from o2grad import O2Model
        >>> net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 1))
        >>> h = O2Model(net).hessian(net(torch.ones(3)).square().sum())
        >>> {name: len(own.eigh().values) for name, own in h.by_layer().items()}
        {'0': 1, '1': 1}
        """
        layers = self._layout.by_layer()
        shared = Frames(self._operator, list(layers.values())) if len(layers) > 1 else None
        return {
            name: Hessian(self._operator.replace(layout=owned), shared)
            for name, owned in layers.items()
        }

    @progress.read(explain.FOR_DIAGONAL)
    def diagonal(self, probes: int | None = None, *, seed: int = 0) -> Tensor:
        """The diagonal, a vector of P entries, computed without the matrix.

        Args:
            probes: Without it the result is exact. With it the result is an unbiased estimate from
                this many random probes, each of which costs a few gradients.
            seed: The seed of the probes. The global generators are not used.

        Raises:
            O2Error: If an argument is out of range.
        """
        return estimates.diagonal(self._operator, self._exact.diagonal, probes, seed)

    @progress.read(explain.FOR_DIAGONAL)
    def trace(self, probes: int | None = None, *, seed: int = 0) -> Tensor:
        """The sum of the diagonal, as a scalar tensor.

        Args:
            probes: Without it the result is exact, and with it an estimate, as in `diagonal`.
            seed: The seed of the probes. The global generators are not used.

        Raises:
            O2Error: If an argument is out of range.
        """
        return estimates.trace(self._operator, self._exact.diagonal, probes, seed)

    @progress.read(explain.FOR_DIAGONAL)
    def traces(self, probes: int | None = None, *, seed: int = 0) -> dict[str, estimates.Trace]:
        """The trace of each layer's own block, all from one read.

        Args:
            probes: Without it the traces are exact. With two or more they are unbiased estimates,
                as in `diagonal`.
            seed: The seed of the probes. The global generators are not used.

        Returns:
            For each of `layers`, the pair ``(value, standard_error)``. The error of an exact value
            is zero.

        Raises:
            O2Error: If an argument is out of range.
        """
        return estimates.traces(self._operator, self._exact.diagonal, probes, seed)

    @property
    @progress.read(name="gradient")
    def gradient(self) -> Tensor:
        """The loss's gradient as a flat vector, computed anew whatever is in ``.grad``."""
        return self._operator.gradient()

    @progress.read(name="h @ v")
    def __matmul__(self, v: Tensor) -> Tensor:
        """The product ``H v``, computed without the matrix.

        Args:
            v: A vector of P entries, or a P × k matrix. The result has the same shape.

        Raises:
            O2Error: If `v` has another shape, or is not finite.
        """
        columns = as_columns(v, self._layout.size, "h @ v")
        return self._exact.times(columns).reshape(v.shape)

    @progress.read(name="v @ h")
    def __rmatmul__(self, v: Tensor) -> Tensor:
        """The product ``v H``, computed without the matrix.

        Args:
            v: A vector of P entries, or a k × P matrix. The result has the same shape.

        Raises:
            O2Error: If `v` has another shape, or is not finite.
        """
        rows = as_rows(v, self._layout.size, "v @ h")
        return self._exact.times(rows.T).T.reshape(v.shape)

    @progress.read(explain.FOR_SPECTRUM)
    def eigvalsh(self) -> Tensor:
        """All P eigenvalues, ascending. Those within `Spectrum.tolerance` of zero are exactly zero.

        Raises:
            O2Error: As `eigh` does.
        """
        with exact_arithmetic(self._layout.device):
            return spectrum.padded(*self._exact.eigenvalues, self._layout.size)

    @progress.read(explain.FOR_SPECTRUM)
    def eigh(self) -> Spectrum:
        """All eigenpairs, exactly, as a `Spectrum`, which holds the null space implicitly.

        They come from an eigenproblem that is far smaller than ``H`` for small batches. For one
        layer of a ReLU net, and after `gauss_newton`, it has a row for each output of each sample.

        Raises:
            O2Error: Before the work, if that eigenproblem cannot fit. Use `top` or `density`.
        """
        found = spectrum.without_noise(self._exact.eigenpairs)
        found._progress = self._shows_progress()
        return found

    @progress.read()
    def top(
        self,
        k: int,
        which: Literal["largest", "smallest", "magnitude"] = "largest",
        *,
        tol: float | None = None,
        start: Tensor | None = None,
        exhaustive: bool = True,
        max_steps: int = 1000,
        seed: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """The `k` most extreme eigenpairs, by block Lanczos, which needs only products.

        Args:
            k: How many. A repeated eigenvalue is found as often as it occurs.
            which: The end of the spectrum: the largest values, the smallest, or the largest in
                absolute value.
            tol: The largest residual ``‖H v - λ v‖`` allowed, relative to the Hessian's norm; by
                default 1e-5 in float32 and 1e-10 in float64.
            start: Vectors to start from, as the columns of a matrix, such as an earlier result.
            exhaustive: Whether to rule out more extreme eigenvalues than those found. `False` is
                faster and still gives true eigenpairs, but may pass over one that `start` lacks,
                or over a copy of a repeated one.
            max_steps: The most products with a block of vectors.
            seed: The seed of the random start vectors. The global generators are not used.

        Returns:
            The `k` eigenvalues, the most extreme first, and the P × k eigenvectors.

        Raises:
            O2Error: If an argument is out of range, or if the search has not converged. The error
                then has the `residuals`.

        >>> from o2grad import O2Model
        >>> net = torch.nn.Linear(3, 1, bias=False)
        >>> h = O2Model(net).hessian((net.weight.square() * torch.tensor([1, -4, 3])).sum())
        >>> h.top(2, "magnitude")[0].round()
        tensor([-8.,  6.])
        """
        return iterative.top(self._operator, k, which, tol, start, max_steps, seed, exhaustive)

    @progress.read()
    def density(self, steps: int = 80, probes: int = 10, *, seed: int = 0) -> iterative.Density:
        """An estimate of the distribution of the eigenvalues, by stochastic Lanczos quadrature.

        Args:
            steps: The products for each probe. More resolve finer detail.
            probes: The number of random vectors, at least two. More reduce the noise.
            seed: The seed of those vectors. The global generators are not used.

        Returns:
            A `Density`, with point masses `weights` at `nodes`.

        Raises:
            O2Error: If an argument is out of range.
        """
        return iterative.density(self._operator, steps, probes, seed)

    @progress.read(explain.FOR_SOLVE)
    def solve(
        self,
        b: Tensor,
        damping: float = 0,
        *,
        method: Literal["auto", "exact", "iterative"] = "auto",
        tol: float | None = None,
        max_steps: int = 2000,
        preconditioner: Kronecker | None = None,
    ) -> Tensor:
        """The solution ``x`` of ``(H + damping·I) x = b``. The matrix may be indefinite.

        Args:
            b: A vector of P entries, or a P × k matrix. The result has the same shape.
            damping: The number added to the diagonal.
            method: ``"exact"`` goes through `eigh`, and ``"iterative"`` runs MINRES on products.
                ``"auto"`` takes the cheaper one, and falls back on the first if that fits.
            tol: The relative residual at which MINRES stops; by default, when only rounding is
                left.
            max_steps: The most steps of MINRES.
            preconditioner: An approximation of this matrix, from `kronecker`. The solve is then
                iterative, and takes fewer steps to the same exact solution.

        Raises:
            O2Error: If the damped matrix is singular, if an argument is out of range, or if MINRES
                has not converged. The error then has the `residuals`.

        >>> from o2grad import O2Model
        >>> net = torch.nn.Linear(2, 1, bias=False)
        >>> h = O2Model(net).hessian(net.weight.square().sum())
        >>> h.solve(torch.tensor([4.0, 8.0]), damping=2)
        tensor([1., 2.])
        """
        columns, damping = as_columns(b, self._layout.size, "solve(b)"), finite(damping, "damping")
        one_of(method, "method", ("auto", "exact", "iterative"))
        tol = None if tol is None else finite(tol, "tol", least=0)
        max_steps = whole_number(max_steps, "max_steps")
        if preconditioner is not None:
            _check_preconditioner(preconditioner, self.shape, method)
            found = iterative.solve(
                self._operator, columns, damping, tol, max_steps, preconditioner
            )
            return found.reshape(b.shape)
        return self._exact.solve(columns, damping, method, tol, max_steps).reshape(b.shape)

    @progress.read(explain.FOR_SPECTRUM)
    def slogdet(self, damping: float = 0) -> inverse.SignedLog:
        """The determinant of ``H + damping·I``, as from `torch.linalg.slogdet`.

        Args:
            damping: The number added to the diagonal.

        Returns:
            ``(sign, logabsdet)``, which is ``(0, -inf)`` if the damped matrix is singular.

        Raises:
            O2Error: As `eigh` does, or if the rounding of the eigenvalues exceeds `damping` and
                would decide the result.
        """
        damping = finite(damping, "damping")
        with exact_arithmetic(self._layout.device):
            values, tolerance = self._exact.eigenvalues
            return inverse.slogdet(values, self._layout.size - len(values), tolerance, damping)

    def gauss_newton(self) -> "Hessian":
        """The generalised Gauss-Newton matrix ``Jᵀ Λ J``, as a lazy `Hessian`.

        ``J`` is the Jacobian of the criterion's arguments, and ``Λ`` the loss's Hessian by them. A
        term that bypasses those arguments, such as a weight penalty, is left out. The result's
        `gradient` is still the loss's.

        Raises:
            O2Error: If the loss did not come from the model's `criterion`.
        """
        return Hessian(self._operator.derive(derived.gauss_newton))

    @progress.read()
    def sample_gradients(self) -> SampleGradients:
        """Each sample's share of `gradient`, as a lazy N × P matrix.

        The samples lie along the batch's first axis. If they interact along that and not along the
        second, as in a recurrent net that has time first, they lie along the second.

        Raises:
            O2Error: If samples interact, as in BatchNorm in training mode or in a loss that is no
                sum or mean over them; or with a process group.
        """
        return SampleGradients(self._operator)

    @progress.read()
    def fisher(
        self, kind: Literal["empirical", "sampled"], *, samples: int = 1, seed: int = 0
    ) -> "Hessian":
        """A Fisher matrix, as a lazy `Hessian`. Weight penalties are left out.

        Args:
            kind: ``"empirical"`` is the sum or the mean, as the loss is, of ``g gᵀ`` over the
                gradients `g` of each sample's own loss. ``"sampled"`` is an unbiased estimate of
                `gauss_newton`, from random directions of each sample's outputs.
            samples: How many such directions each sample gets.
            seed: The seed of those directions. The global generators are not used.

        Raises:
            O2Error: If an argument is out of range. For ``"empirical"``, if samples interact. For
                ``"sampled"``, if the loss is not a convex `criterion`'s.
        """
        squares = Squares.checked(kind, samples, seed, ("empirical", "sampled"))
        return Hessian(fisher(self._operator, squares))

    @progress.read(kfac.FOR_KRONECKER)
    def kronecker(
        self,
        kind: Literal["exact", "empirical", "sampled"] = "exact",
        *,
        corrected: bool = False,
        samples: int = 1,
        seed: int = 0,
    ) -> Kronecker:
        """The Kronecker-factored approximation KFAC, with a block for each parameter.

        Args:
            kind: What it approximates: `gauss_newton` if ``"exact"``, which takes a backward pass
                for each output of a sample, and else that kind of `fisher`.
            corrected: Give EKFAC, which keeps KFAC's eigenvectors and takes the exact curvature
                along each as its eigenvalue. That needs a second pass over the data.
            samples: As in `fisher`.
            seed: As in `fisher`.

        Raises:
            O2Error: As `fisher` does, with ``"exact"`` like ``"sampled"``; if this Hessian has a
                negative factor; or if the factors do not fit.
        """
        squares = Squares.checked(kind, samples, seed, ("exact", "empirical", "sampled"))
        return kfac.kronecker(self._operator, squares, bool(corrected))

    def preconditioned(self, by: Tensor | torch.optim.Optimizer) -> "Hessian":
        """The lazy matrix ``D^-½ H D^-½``, which has the eigenvalues of ``D⁻¹ H``.

        That is the Hessian by the coordinates ``D^½ θ``, and its `gradient` is by those too.

        Args:
            by: The diagonal of ``D``, as P positive entries. Or an Adam or RMSprop optimizer: ``D``
                is then the denominator of its latest step, such as ``√v̂ + eps``.

        Raises:
            O2Error: If the vector has another shape or an entry that is not positive, or if the
                optimizer is of another kind, has made no step, or lacks one of the parameters.
        """
        return Hessian(preconditioning.preconditioned(self._operator, by))

    @progress.read()
    def output_block(self, a: str) -> Tensor:
        """The dense Hessian by one layer's output for the whole batch, flattened.

        If the layer ran several times, or in several batches, the rows of its calls follow one
        another.

        Args:
            a: The name of a `Linear`, convolution, `Embedding` or normalisation layer with a
                trainable parameter, or of a `Sequential` that ends in one.

        Raises:
            O2Error: If `a` is no such layer or the loss does not use it, or with a process group.
        """
        return outputs.output_block(self._operator, a)

    def to_scipy(self) -> Any:
        """This matrix as a `scipy.sparse.linalg.LinearOperator`, which works on NumPy arrays."""
        return iterative.to_scipy(self.__matmul__, self._layout)

    def __add__(self, other: "Hessian") -> "Hessian":
        """The lazy sum.

        Raises:
            O2Error: If the two differ in their parameters' names, shapes, dtype or device, or in
                their process groups.
        """
        if not isinstance(other, Hessian):
            return NotImplemented
        if not self._layout.is_like(other._layout):
            raise O2Error(
                f"Cannot add {self} and {other}: their parameters differ in name, shape, dtype or "
                "device. Take both from one model, and restrict them alike."
            )
        first, second = self._operator, other._operator
        if len({first.ranks.group, second.ranks.group} - {None}) > 1:
            raise O2Error("Cannot add Hessians over two process groups. Use one for both.")
        ranks = second.ranks if first.ranks.group is None else first.ranks
        return Hessian(replace(first.replace([*first.terms, *second.terms]), ranks=ranks))

    def __radd__(self, other: int) -> "Hessian":
        """This Hessian, if `other` is the zero that `sum` starts from."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: "Hessian") -> "Hessian":
        """The lazy difference, under the conditions of a sum."""
        return self + -other if isinstance(other, Hessian) else NotImplemented

    def __mul__(self, factor: float | Tensor) -> "Hessian":
        """The lazy product with a number, or with a tensor of one entry.

        Raises:
            O2Error: If `factor` is not finite.
        """
        if (scale := real(factor)) is None:
            return NotImplemented
        if not math.isfinite(scale):
            raise O2Error(f"Cannot scale a Hessian by {scale}. Use a finite factor.")
        terms = [term._replace(scale=scale * term.scale) for term in self._operator.terms]
        return Hessian(self._operator.replace(terms))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float | Tensor) -> "Hessian":
        """The lazy quotient by a number, or by a tensor of one entry.

        Raises:
            O2Error: If `divisor` is zero or NaN.
        """
        if (scale := real(divisor)) is None:
            return NotImplemented
        return self * (1 / scale if scale else math.inf)

    def __neg__(self) -> "Hessian":
        """The lazy negative."""
        return self * -1

    def flatten(self, tensors: Mapping[str, Tensor | None] | Iterable[Tensor | None]) -> Tensor:
        """A vector of P entries in the order of the rows, from one tensor per parameter.

        Args:
            tensors: A mapping by parameter name, whose other keys are ignored, or the tensors in
                order. `None` stands for zeros.

        Raises:
            O2Error: If a parameter has no tensor, or one of another shape.
        """
        return fill_flat(self._operator.zeros(self._layout.size), tensors, self._layout)

    def unflatten(self, v: Tensor) -> dict[str, Tensor]:
        """The parts of a flat vector by parameter name, each in its parameter's shape.

        Args:
            v: A vector of P entries, or a P × k matrix, whose columns become a last axis.

        Raises:
            O2Error: If `v` has another shape.
        """
        check_shape(v, self._layout.size, "unflatten(v)")
        spans = self._layout.spans.items()
        return {entry.name: v[span].reshape(entry.shape + v.shape[1:]) for entry, span in spans}

    def explain(self, read: str = "to_dense") -> str:
        """What a read would do, its estimated seconds, and its peak memory besides the result.

        The table has a line for each layer, or for each stage of the read. It gives the path, and
        the number of seeds, which are the directions that are sent through the net. A loader is
        judged by its first batch.

        Args:
            read: The name of a method, which is taken with its default arguments: ``"to_dense"``,
                ``"diagonal"``, ``"trace"``, ``"traces"``, ``"eigvalsh"``, ``"eigh"``,
                ``"slogdet"``, ``"solve"``, ``"top"``, ``"density"``, ``"gradient"`` or ``"@"``.
                ``"block"`` stands for each layer's own block, and ``"by_layer"`` for the
                eigenvalues of each.

        Raises:
            O2Error: If `read` is none of these.
        """
        return explain.describe(self._operator, self._shared, read)

    def _shows_progress(self) -> bool | None:
        return self._operator.shows_progress()


def _check_preconditioner(preconditioner: Any, shape: torch.Size, method: str) -> None:
    if not isinstance(preconditioner, Kronecker) or preconditioner.shape != shape:
        raise O2Error(
            f"The preconditioner must be a Kronecker of {shape[0]:,} rows, not {preconditioner!r}. "
            "Pass h.kronecker(), restricted like this Hessian."
        )
    if method == "exact":
        raise O2Error("method='exact' takes no preconditioner. Leave one of the two out.")

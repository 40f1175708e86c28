"""The lazy Hessian."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from o2grad.backprop import sinks
from o2grad.backprop.assemble import assemble
from o2grad.backprop.plan import Plan
from o2grad.backprop.products import Products
from o2grad.backprop.tape import Tape, exact_arithmetic
from o2grad.curvature.explain import describe
from o2grad.curvature.layout import Layout
from o2grad.curvature.progress import progress_bar
from o2grad.errors import O2Error
from o2grad.linalg import memory


class Term(NamedTuple):
    scale: float
    tape: Tape


class Hessian:
    """The exact Hessian of a loss, of which each method computes only what it needs.

    It comes from `O2Model.hessian`, and stays at the parameters of that moment. Rows follow the
    trainable entries of ``net.parameters()``, each flattened row-major.
    """

    # Makes NumPy's scalars defer to `__rmul__`.
    __array_ufunc__ = None

    def __init__(self, terms: Sequence[Term], layout: Layout, progress: bool = False) -> None:
        self._terms, self._layout, self._progress = tuple(terms), layout, progress

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self._layout.size] * 2)

    @property
    def layers(self) -> list[str]:
        """The names of the layers that own its parameters, in the order of the rows."""
        return list(self._layout.by_layer())

    def __repr__(self) -> str:
        layout = self._layout
        return f"Hessian({layout.size} × {layout.size}, {len(self.layers)} layers, {layout.dtype})"

    def to_dense(self, out: Tensor | None = None) -> Tensor:
        """The P × P matrix, written into `out` if that is given."""
        layout = self._layout
        if out is None:
            return self._block(layout, layout)
        expected = (self.shape, layout.dtype, layout.device)
        fits = isinstance(out, Tensor) and (out.shape, out.dtype, out.device) == expected
        if (
            not fits
            or out.requires_grad
            or out.is_sparse
            or (layout.size > 1 and 0 in out.stride())
        ):
            raise O2Error(
                f"`out` must be a dense {layout.dtype} tensor of shape {tuple(self.shape)} on "
                f"{layout.device} that needs no gradient. Pass such a tensor, or leave `out` out."
            )
        self._fill(sinks.Matrix(out, layout.offsets, layout.offsets, is_zero=False))
        return out

    def block(self, a: str, b: str | None = None) -> Tensor:
        """The rows of `a` and the columns of `b`, each a layer, a container or a parameter."""
        return self._block(self._layout.select([a]), self._layout.select([a if b is None else b]))

    def restrict(self, *names: str) -> "Hessian":
        """The Hessian by the named parameters alone, which keep their order."""
        if not names:
            raise O2Error("restrict() needs at least one name. Pass some of h.layers.")
        return Hessian(self._terms, self._layout.select(names), self._progress)

    def diagonal(self) -> Tensor:
        """The exact diagonal, without the matrix."""
        sink = sinks.Diagonal(self._zeros(), self._layout.offsets)
        self._fill(sink)
        return sink.vector

    def trace(self) -> Tensor:
        return self.diagonal().sum()

    @property
    def gradient(self) -> Tensor:
        """The loss's gradient as a flat vector, whatever has happened to ``.grad``."""
        with exact_arithmetic(self._layout.device):
            result = self._zeros()
            for term, products in zip(self._terms, self._products, strict=True):
                products.add_gradient(result, term.scale)
        return result

    def __matmul__(self, v: Tensor) -> Tensor:
        self._check_vectors(v, "h @ v")
        if not v.isfinite().all():
            raise O2Error("h @ v got a v with NaN or infinite entries. Pass finite ones.")
        with exact_arithmetic(self._layout.device):
            vectors = v.detach().unsqueeze(1) if v.ndim == 1 else v.detach()
            result = self._zeros(vectors.shape[1])
            for term, products in zip(self._terms, self._products, strict=True):
                products.add_product(result, vectors, term.scale)
            return result.reshape(v.shape)

    def __add__(self, other: "Hessian") -> "Hessian":
        if not isinstance(other, Hessian):
            return NotImplemented
        mine, theirs = self._layout, other._layout
        if (mine.entries, mine.dtype, mine.device) != (theirs.entries, theirs.dtype, theirs.device):
            raise O2Error(
                f"Cannot add {self} and {other}: their parameters differ in name, shape, dtype or "
                "device. Take both from one model, and restrict them alike."
            )
        return Hessian(self._terms + other._terms, mine, self._progress)

    def __radd__(self, other: int) -> "Hessian":
        """Lets `sum` start from its zero."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: "Hessian") -> "Hessian":
        return self + -other if isinstance(other, Hessian) else NotImplemented

    def __mul__(self, factor: float | Tensor) -> "Hessian":
        if (scale := _real(factor)) is None:
            return NotImplemented
        if not math.isfinite(scale):
            raise O2Error(f"Cannot scale a Hessian by {scale}. Use a finite factor.")
        terms = [Term(scale * term.scale, term.tape) for term in self._terms]
        return Hessian(terms, self._layout, self._progress)

    __rmul__ = __mul__

    def __truediv__(self, divisor: float | Tensor) -> "Hessian":
        if (scale := _real(divisor)) is None:
            return NotImplemented
        return self * (1 / scale if scale else math.inf)

    def __neg__(self) -> "Hessian":
        return self * -1

    def flatten(self, tensors: Mapping[str, Tensor | None] | Iterable[Tensor | None]) -> Tensor:
        """One vector from a tensor per parameter, by name or in order. `None` stands for zeros."""
        entries = self._layout.entries
        if isinstance(tensors, Mapping):
            if missing := [entry.name for entry in entries if entry.name not in tensors]:
                raise O2Error(
                    f"flatten() got nothing for {missing}. Add them, with None for zeros."
                )
            tensors = [tensors[entry.name] for entry in entries]
        given = list(tensors)
        if len(given) != len(entries):
            raise O2Error(
                f"flatten() got {len(given)} tensors for {len(entries)} parameters. Pass one for "
                "each, or a mapping such as dict(net.named_parameters())."
            )
        result = self._zeros()
        for (entry, span), tensor in zip(self._layout.spans.items(), given, strict=True):
            if tensor is None:
                continue
            if not isinstance(tensor, Tensor) or tensor.shape != entry.shape:
                raise O2Error(
                    f"flatten() needs a tensor of shape {tuple(entry.shape)} for {entry.name!r}, "
                    f"not {_describe(tensor)}. Check the order, or pass a mapping by name."
                )
            result[span] = tensor.detach().to_dense().reshape(-1)
        return result

    def unflatten(self, v: Tensor) -> dict[str, Tensor]:
        """Views of a flat vector by parameter name. The columns of a P × k matrix stay last."""
        self._check_vectors(v, "unflatten(v)")
        spans = self._layout.spans.items()
        return {entry.name: v[span].reshape(entry.shape + v.shape[1:]) for entry, span in spans}

    def explain(self) -> str:
        """A table of each layer's path, seeds and bytes in a dense read."""
        offsets = self._layout.offsets
        with exact_arithmetic(self._layout.device):
            plans = [Plan(term.tape, offsets, lambda row, column: True) for term in self._terms]
        return describe(plans, self._layout)

    @cached_property
    def _products(self) -> list[Products]:
        return [Products(term.tape, self._layout.offsets) for term in self._terms]

    def _zeros(self, *columns: int) -> Tensor:
        layout = self._layout
        with torch.inference_mode(False):
            return torch.zeros(layout.size, *columns, dtype=layout.dtype, device=layout.device)

    def _check_vectors(self, v: Any, call: str) -> None:
        size = self._layout.size
        if not isinstance(v, Tensor) or v.ndim not in (1, 2) or len(v) != size or v.is_complex():
            raise O2Error(
                f"{call} needs a real tensor of shape ({size},) or ({size}, k), not "
                f"{_describe(v)}. h.flatten() makes one from a tensor per parameter."
            )

    def _block(self, rows: Layout, columns: Layout) -> Tensor:
        sink = empty_block(rows, columns)
        self._fill(sink)
        return sink.matrix

    def _fill(self, sink: sinks.Sink) -> None:
        memory.keep_temporaries_mapped()
        with exact_arithmetic(self._layout.device), progress_bar(self._progress) as bar:
            for index, term in enumerate(self._terms):
                plan = Plan(term.tape, sink.parameters, sink.either)
                bar.extend(sum(job.seeds for job in plan.jobs))
                assemble(plan, sink, term.scale, index == 0, bar.advance)


def empty_block(rows: Layout, columns: Layout) -> sinks.Matrix:
    with torch.inference_mode(False):
        matrix, is_zero = memory.allocate(rows.size, columns.size, rows.dtype, rows.device)
    return sinks.Matrix(matrix, rows.offsets, columns.offsets, is_zero)


def _real(value: Any) -> float | None:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else None


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} one of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"

"""Repairs of norms and distances. At zero, only the square of one is smooth."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad import internals
from o2grad.graph import marks
from o2grad.graph.walk import before_reshapes, kind
from o2grad.internals import Node, saved
from o2grad.repairs.expansion import undefined_at
from o2grad.repairs.repair import Repair, of_saved

Measure = Callable[[Tensor], Tensor]
"""Reduces the last axis of some vectors to their norms, or to the squares of those."""

# Below this share of the squared lengths, |a|² + |b|² - 2ab would lose too many digits.
NEAR = 0.03


def _length(p: float, vectors: Tensor) -> Tensor:
    """The p-norm. A zero vector is harmless if it stays there, as in ``cdist(x, x)``."""
    is_zero = (vectors == 0).all(-1, keepdim=True)
    if not (1 < p < math.inf and is_zero.any()):
        return torch.linalg.vector_norm(vectors, p, -1)
    smooth = torch.linalg.vector_norm(vectors.masked_fill(is_zero, 1), p, -1)
    parts = (
        torch.view_as_real(vectors.resolve_conj()).flatten(-2) if vectors.is_complex() else vectors
    )
    return torch.where(is_zero[..., 0], undefined_at(is_zero, parts).sum(-1), smooth)


def _power_of_length(p: float, exponent: float, vectors: Tensor) -> Tensor:
    """A power of the p-norm above the second, which has no curvature at zero."""
    is_zero = (vectors == 0).all(-1, keepdim=True)
    lengths = torch.linalg.vector_norm(vectors.masked_fill(is_zero, 1), p, -1)
    # It has no curvature either. Unlike a constant, it shows a later root that the zero moves.
    at_zero = _squares(vectors.masked_fill(~is_zero, 0)) ** 2
    return lengths.pow(exponent).masked_fill(is_zero[..., 0], 0) + at_zero


def _squares(vectors: Tensor) -> Tensor:
    return (vectors * vectors.conj()).real.sum(-1)


def along(axes: Sequence[int], measure: Measure, x: Tensor) -> Tensor:
    """`measure` over some axes of `x`, or over all if none is given."""
    x = torch.atleast_1d(x)
    axes = tuple(axes) or tuple(range(x.ndim))
    return measure(x.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes)))


def _between(measure: Measure, a: Tensor, b: Tensor) -> Tensor:
    return measure(a.unsqueeze(-2) - b.unsqueeze(-3))


def _within(measure: Measure, x: Tensor) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return measure(x[first] - x[second])


def _euclidean(measure: Measure, a: Tensor, b: Tensor) -> Tensor:
    """Pairwise distances by a matrix product, with differences only for the pairs that are near."""
    batches = torch.broadcast_shapes((1,), a.shape[:-2], b.shape[:-2])
    a, b = (points.expand(*batches, -1, -1).flatten(0, -3) for points in (a, b))
    lengths = _squares(a)[:, :, None] + _squares(b)[:, None]
    squares = lengths - 2 * a @ b.mT
    near = squares <= NEAR * lengths
    result = squares if measure is _squares else squares.masked_fill(near, 1).sqrt()
    if not near.any():
        return result
    batch, row, column = pairs = near.nonzero(as_tuple=True)
    return result.index_put(pairs, measure(a[batch, row] - b[batch, column]))


class _Norm(NamedTuple):
    """How a node computes a p-norm.

    Up to its shape, the output is ``apply(measure, *values)``. The node saves those as `names`.
    """

    p: float
    apply: Callable[..., Tensor]
    names: tuple[str, ...] = ("self",)

    def repair(self, node: Node, measure: Measure, shape: Sequence[int]) -> Repair:
        def function(*values: Tensor) -> Tensor:
            return self.apply(measure, *values).reshape(shape)

        return of_saved(node, function, *self.names)


def _order(node: Node) -> float:
    return 2 if (p := saved(node, "p")) is None else p


def _cdist(node: Node) -> _Norm:
    return _Norm(p := _order(node), _euclidean if p == 2 else _between, ("x1", "x2"))


def _dist(measure: Measure, a: Tensor, b: Tensor) -> Tensor:
    return along((), measure, a - b)


def _deviation(node: Node) -> _Norm:
    correction = 1 if (given := saved(node, "correction")) is None else given

    def of_rows(measure: Measure, rows: Tensor) -> Tensor:
        # Equal entries become exact zeros, which their rounded mean would not make them.
        rows = rows - rows[..., :1]
        return measure((rows - rows.mean(-1, keepdim=True)) / (rows.shape[-1] - correction) ** 0.5)

    axes = saved(node, "dim") or ()
    return _Norm(2, lambda measure, x: along(axes, partial(of_rows, measure), x))


_DISTANCES: dict[str, Callable[[Node], _Norm]] = {
    "CdistBackward0": _cdist,
    "EuclideanDistBackward0": lambda node: _Norm(2, _euclidean, ("x1", "x2")),
    "PdistBackward0": lambda node: _Norm(_order(node), _within),
}
_NORMS: dict[str, Callable[[Node], _Norm]] = {
    "LinalgVectorNormBackward0": lambda node: _Norm(
        saved(node, "ord"), partial(along, saved(node, "dim") or ())
    ),
    "NormBackward0": lambda node: _Norm(_order(node), partial(along, ())),
    "NormBackward1": lambda node: _Norm(_order(node), partial(along, saved(node, "dim"))),
    "DistBackward0": lambda node: _Norm(_order(node), _dist, ("self", "other")),
    "StdBackward0": _deviation,
}
_SQUARED: dict[str, Callable[[Node], _Norm]] = {
    **_DISTANCES,
    **_NORMS,
    "AbsBackward0": lambda node: _Norm(2, lambda measure, x: measure(x[..., None])),
    # The square of a root is the identity, for which any value will do.
    "SqrtBackward0": lambda node: _Norm(2, lambda _, root: root, ("result",)),
}


def _has_equal_entries(node: Node) -> bool:
    """Whether the node takes the deviation of equal entries, which rounding may leave above 0."""
    if kind(node) not in ("StdBackward0", "StdMeanBackward0"):
        return False
    axes, x = saved(node, "dim") or (), saved(node, "self").detach()
    return bool(along(axes, lambda rows: (rows == rows[..., :1]).all(-1), x).any())


def distance(node: Node) -> Repair | None:
    """A norm or a distance. PyTorch's own norms will do unless one of them is zero."""
    norm = _SQUARED[kind(node)](node)
    if kind(node) in _NORMS:
        if not 1 < norm.p < math.inf:
            return None
        if saved(node, "result").all() and not _has_equal_entries(node):
            return None
    return norm.repair(node, partial(_length, norm.p), internals.output_type(node, 0).shape)


def deviation_and_mean(node: Node) -> Repair | None:
    """`std_mean`, if a deviation is zero."""
    if saved(node, "result0").all() and not _has_equal_entries(node):
        return None
    norm, shape = _deviation(node), internals.output_type(node, 0).shape

    def both(x: Tensor) -> list[Tensor]:
        means = along(saved(node, "dim") or (), partial(torch.mean, dim=-1), x)
        return [norm.apply(partial(_length, 2), x).reshape(shape), means.reshape(shape)]

    return of_saved(node, both, "self")


def modulus(node: Node) -> Repair | None:
    """`abs` of a complex zero, which is the tip of a cone and not a kink between flat sides."""
    if not internals.output_type(*node.next_functions[0]).dtype.is_complex:
        return None
    if saved(node, "self").all():
        return None
    return of_saved(node, lambda x: _length(2, x[..., None]), "self")


def distance_unless_zero(node: Node) -> Repair | None:
    """`distance` for training, whose gradients the infinite curvature at zero would make NaN."""
    return distance(node) if _order(node) == 1 or saved(node, "result").all() else None


def squared_distance(node: Node) -> Repair | None:
    """``norm(x) ** 2`` is smooth also at zero, as are ``(norm(x) / width) ** 2`` and ``** 3``."""
    edges = node.next_functions
    base = before_reshapes(edges[0])[0]
    sides = {"DivBackward0": 1, "MulBackward0": 2}.get(kind(base), 0)
    inner = [before_reshapes(edge)[0] for edge in base.next_functions[:sides]] if sides else [base]
    if (source := next((n for n in inner if kind(n) in _SQUARED), None)) is None:
        return None
    exponent = 2 * (edges[0] == edges[1]) if len(edges) == 2 else saved(node, "exponent")
    if exponent.real < 2 or any(marks.PREDICTIONS in n.metadata for n in (base, source)):
        return None
    norm, shape = _SQUARED[kind(source)](source), internals.output_type(node, 0).shape
    has_zero = not saved(node, "self").all() or _has_equal_entries(source)
    if exponent != 2:
        if exponent.imag or kind(base) not in _NORMS | _DISTANCES or not has_zero:
            return None
        return norm.repair(source, partial(_power_of_length, norm.p, exponent), shape)
    if norm.p != 2 or (kind(base) not in _DISTANCES and not has_zero):
        return None
    if not sides:
        return norm.repair(source, _squares, shape)
    return _scaled_square(node, base, inner.index(source), norm)


def _scaled_square(node: Node, product: Node, side: int, norm: _Norm) -> Repair:
    """`product` multiplies or divides its operand number `side`, the norm, by the other."""
    shape, dtype, device = internals.output_type(node, 0)
    edge, factor_edge = product.next_functions[side], product.next_functions[1 - side]
    source, own_shape = before_reshapes(edge)[0], internals.output_type(*edge).shape
    power = -2 if kind(product) == "DivBackward0" else 2

    def scaled(factor: Tensor, *values: Tensor) -> Tensor:
        return (factor**power * norm.apply(_squares, *values).reshape(own_shape)).reshape(shape)

    factor = saved(product, ("other", "self")[side]).to(device, dtype)
    values = [factor, *(saved(source, name) for name in norm.names)]
    return Repair(scaled, values, [factor_edge, *source.next_functions])

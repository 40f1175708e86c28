"""Repairs of operators whose derivative formulas mask a zero, or divide by it."""

from collections.abc import Callable

import torch
from torch import Tensor

from o2grad.internals import Node, output_type, saved
from o2grad.repairs.distances import along
from o2grad.repairs.expansion import jump_at, undefined_at
from o2grad.repairs.repair import Repair, of_saved

# What `renorm` adds to a norm before it divides by it.
_RENORM_EPSILON = 1e-7


def _varies(node: Node, index: int) -> bool:
    return node.next_functions[index][0] is not None


def power(node: Node) -> Repair | None:
    """``x ** p`` for a tensor `p`, where `x` or `p` is zero."""
    dtype, is_learned = output_type(node, 0).dtype, _varies(node, 1)
    if dtype.is_complex:
        return None
    base, exponent = torch.broadcast_tensors(saved(node, "self"), saved(node, "exponent"))
    special = exponent == 0
    if is_learned:
        special = (special & (base >= 0)) | ((base == 0) & (exponent > 0))
    else:
        special = special | ((base == 0) & (exponent == 1))
    if not special.any():
        return None

    def restated(x: Tensor, p: Tensor) -> Tensor:
        x, p = torch.broadcast_tensors(x.to(dtype), p.to(dtype))
        result = x.masked_fill(special, 1) ** p.masked_fill(special, 1)
        if not is_learned:
            return torch.where(special & (p == 1), x, result)
        level, vanishes = special & (x > 0), special & (p > 0)
        result = torch.where(level, (p * x.masked_fill(~level, 1).log()).exp(), result)
        if level.equal(special):
            return result
        # At x = 0 it is zero for each p > 0. Its slope by x jumps at p = 1, and its value at p = 0.
        at_zero = x.masked_fill(~vanishes, 1) ** p.detach().masked_fill(~vanishes, 1)
        jumps = undefined_at((x == 0) & (p == 1), x) + undefined_at((x == 0) & (p == 0), p)
        return torch.where(vanishes, at_zero, result) + jumps

    return of_saved(node, restated, "self", "exponent")


def power_unless_zero(node: Node) -> Repair | None:
    """`power` for training, whose gradients an infinite curvature at zero would make NaN."""
    return None if _varies(node, 1) and not saved(node, "self").all() else power(node)


def times_logarithm(function: Callable[..., Tensor], pole: float, node: Node) -> Repair | None:
    """`xlogy` or `xlog1py`, which is zero even at the logarithm's `pole` if `x` is a fixed zero."""
    *by_x, by_y = node.next_functions  # A number has no edge.
    if any(child for child, _ in by_x):
        return None
    x = torch.as_tensor(saved(node, "self"), device=output_type(node, 0).device)
    if not (unused := (x == 0) & (saved(node, "other") == pole)).any():
        return None
    return Repair(lambda y: function(x, torch.where(unused, 1, y)), [saved(node, "other")], [by_y])


def logit(node: Node) -> Repair | None:
    """`logit` with `eps`, whose derivatives are NaN at the 0 and 1 that it clamps."""
    if (epsilon := saved(node, "eps")) is None or epsilon < 0:
        return None
    return of_saved(node, lambda x: x.clamp(epsilon, 1 - epsilon).logit(), "self")


def polar(node: Node) -> Repair | None:
    """`polar` keeps no angle where the length is zero, so a read raises if that length moves."""
    result = saved(node, "result").detach()
    if not (is_zero := result == 0).any():
        return None

    def restated(length: Tensor, angle: Tensor) -> Tensor:
        length = length + undefined_at(is_zero, length)
        return torch.complex(length * angle.cos(), length * angle.sin())

    return Repair(restated, [result.abs(), result.angle()], node.next_functions)


def _is_origin(y: Tensor, x: Tensor) -> Tensor:
    """Where the slopes of an angle divide by zero. PyTorch takes them as zero."""
    return x * x + y * y == 0


def _angle(y: Tensor, x: Tensor) -> Tensor:
    y, x = torch.broadcast_tensors(y, x)
    is_origin = _is_origin(y, x)
    jumps = jump_at(is_origin, y - y.detach()) + jump_at(is_origin, x - x.detach())
    return torch.atan2(y.masked_fill(is_origin, 0), x.masked_fill(is_origin, 1)) + jumps


def arctangent(node: Node) -> Repair | None:
    """`atan2`, if a point is at the origin, where its angle jumps."""
    if not _is_origin(saved(node, "self"), saved(node, "other")).any():
        return None
    dtype = output_type(node, 0).dtype
    return of_saved(node, lambda y, x: _angle(y.to(dtype), x.to(dtype)), "self", "other")


def _has_complex_zero(node: Node) -> bool:
    z = saved(node, "self").detach()
    return z.is_complex() and bool(_is_origin(z.imag, z.real).any())


def phase(node: Node) -> Repair | None:
    """`angle` of a complex zero."""
    if not _has_complex_zero(node):
        return None
    return of_saved(node, lambda z: _angle(z.imag, z.real), "self")


def direction(node: Node) -> Repair | None:
    """`sgn` of a complex zero."""
    if not _has_complex_zero(node):
        return None
    return of_saved(node, lambda z: (1j * _angle(z.imag, z.real)).exp(), "self")


def renorm(node: Node) -> Repair | None:
    """`renorm`, if a slice is zero. It leaves short slices as they are."""
    p, axis, limit = (saved(node, name) for name in ("p", "dim", "maxnorm"))

    def norms(x: Tensor) -> Tensor:
        others = [other for other in range(x.ndim) if other != axis % x.ndim]
        return torch.linalg.vector_norm(x, p, others, keepdim=True)

    if (lengths := norms(saved(node, "self").detach())).all():
        return None
    is_short = lengths <= limit

    def restated(x: Tensor) -> Tensor:
        factors = limit / (norms(x.masked_fill(is_short, 1)) + _RENORM_EPSILON)
        return x * factors.masked_fill(is_short, 1)

    return of_saved(node, restated, "self")


def _has_small(factors: Tensor) -> bool:
    """Whether PyTorch's derivatives of a product, which divide by its factors, lose digits."""
    sizes = factors.detach().abs()
    return bool((sizes < torch.finfo(sizes.dtype).eps ** 0.25).any())


def _running_products(factors: Tensor, groups: Tensor | None = None) -> Tensor:
    """A prefix scan along the first axis. It starts afresh where the sorted `groups` change."""
    longest = len(factors) if groups is None else int(groups.bincount().max())
    stride = 1
    while stride < longest:
        earlier = factors[:-stride]
        if groups is not None:
            earlier = earlier.masked_fill(groups[stride:] != groups[:-stride], 1)
        factors = torch.cat([factors[:stride], factors[stride:] * earlier])
        stride *= 2
    return factors


def product(node: Node, *, has_axis: bool = False) -> Repair | None:
    """`prod` without a division, if a factor is small."""
    if not _has_small(saved(node, "self")):
        return None
    axes, (shape, dtype, _) = [saved(node, "dim")] if has_axis else [], output_type(node, 0)

    def in_pairs(rows: Tensor) -> Tensor:
        while half := rows.shape[-1] // 2:
            first, second, odd = rows.tensor_split([half, 2 * half], -1)
            rows = torch.cat([first * second, odd], -1) if odd.numel() else first * second
        return rows

    return of_saved(node, lambda x: along(axes, in_pairs, x.to(dtype)).reshape(shape), "self")


def cumulative_product(node: Node) -> Repair | None:
    """`cumprod` without a division, if a factor is small."""
    if not (value := saved(node, "self")).ndim or not _has_small(value):
        return None
    axis, dtype = saved(node, "dim"), output_type(node, 0).dtype
    return of_saved(
        node, lambda x: _running_products(x.to(dtype).movedim(axis, 0)).movedim(0, axis), "self"
    )


def scattered_product(source_name: str, node: Node) -> Repair | None:
    """`scatter_reduce` or `index_reduce` by products without a division, if a factor is small."""
    if saved(node, "reduce") != "prod":
        return None
    start, source, index, axis = (saved(node, n) for n in ("self", source_name, "index", "dim"))
    if not source.ndim or not index.numel() or not (_has_small(source) or _has_small(start)):
        return None
    if index.ndim < source.ndim:
        index = index.view(-1, *[1] * (source.ndim - 1 - axis % source.ndim)).expand_as(source)
    # The entry of the result that each factor goes into.
    entries = torch.arange(start.numel(), device=start.device)
    targets = entries.view(start.shape).gather(axis, index.long()).flatten()
    groups, order = torch.cat([entries, targets]).sort(stable=True)
    counts = groups.bincount()
    replaced = (counts > 1) & (not saved(node, "include_self"))

    def restated(start: Tensor, source: Tensor) -> Tensor:
        used = source[tuple(map(slice, index.shape))]
        factors = torch.cat([start.flatten().masked_fill(replaced, 1), used.flatten()])
        return _running_products(factors[order], groups)[counts.cumsum(0) - 1].view(start.shape)

    return of_saved(node, restated, "self", source_name)

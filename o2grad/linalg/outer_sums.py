"""Matrices whose rows are sums of outer products, as each sample's gradient by a weight is.

In shapes, `n` and `m` are samples, `c` and `d` seeds, `t` and `u` locations, `o` is the channel and
`k` the column of the weight. The rows run over ``(n, c)``.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.linalg.tiles import consecutive, length, spans
from o2grad.linalg.wide import widest_dtype
from o2grad.memory.limits import budgeted_limit, trim_heap
from o2grad.state import interrupts
from o2grad.timing import progress
from o2grad.tuning import tuning

# A Gram matrix is summed in float64, in which a product takes this many times as long.
WIDENING = 2


class RowShape(NamedTuple):
    """The sizes of an `OuterSums`, from which its costs follow, in the units of `tuning`."""

    samples: int
    seeds: int
    channels: int
    locations: int
    columns: int
    is_scaled: bool = False

    @property
    def rows(self) -> int:
        return self.samples * self.seeds

    @property
    def size(self) -> int:
        return self.channels * self.columns

    @property
    def entries_cost(self) -> int:
        """The cost of multiplying the factors out, and of one pass over the result."""
        return self.rows * self.size * (2 * self.locations + 3 * tuning.memory_pass_cost)

    @property
    def squares_cost(self) -> int:
        """The cost of `OuterSums.add_squares`."""
        return 2 * self.samples * self.size if self.locations == 1 else self.entries_cost


@dataclass(frozen=True)
class OuterSums:
    """The matrix whose row ``(n, c)`` is ``Σ_t left[n, c, o, t] · right[n, t, k]``.

    A row runs over ``(o, k)``, or over ``(k, o)`` if the weight is stored `transposed`. The two
    factors can be far smaller than the matrix. Each row is also multiplied by `scale`, entry by
    entry, as a mask or a preconditioner asks.
    """

    left: Tensor
    right: Tensor
    transposed: bool = False
    scale: Tensor | None = None

    @classmethod
    def of_entries(cls, entries: Tensor) -> "OuterSums":
        """The matrix with the given `entries`, ``[n, c, entry]``."""
        return cls(entries.unsqueeze(3), entries.new_ones(len(entries), 1, 1))

    @property
    def shape(self) -> RowShape:
        samples, seeds, channels, locations = self.left.shape
        return RowShape(
            samples, seeds, channels, locations, self.right.shape[2], self.scale is not None
        )

    @property
    def count(self) -> int:
        """The number of rows."""
        return self.left.shape[0] * self.left.shape[1]

    @property
    def size(self) -> int:
        """The number of entries in a row."""
        return self.left.shape[2] * self.right.shape[2]

    def to(self, dtype: torch.dtype, device: torch.device | None = None) -> "OuterSums":
        # In two steps, since the device that they leave may not have the dtype.
        left, right = self.left.to(device).to(dtype), self.right.to(device).to(dtype)
        scale = None if self.scale is None else self.scale.to(device).to(dtype)
        return OuterSums(left, right, self.transposed, scale)

    def of_samples(self, span: slice) -> "OuterSums":
        return replace(self, left=self.left[span], right=self.right[span])

    def tiles(self, count: int = 0) -> Iterator[slice]:
        """Spans of a row's entries, for which this matrix or one of `count` rows is small."""
        width = self.left.shape[2] if self.transposed else self.right.shape[2]
        limit = budgeted_limit(tuning.tile_entries) // max(count, self.count)
        for span in spans(0, self.size // width, limit // width):
            interrupts.deliver()
            trim_heap()
            yield slice(span.start * width, span.stop * width)

    def entries(self, span: slice) -> Tensor:
        """The matrix's columns in `span`."""
        count, _, channels, locations = self.left.shape
        width = channels if self.transposed else self.right.shape[2]
        lines = slice(span.start // width, -(-span.stop // width))
        if self.transposed:
            product = self.right[:, None, :, lines].mT @ self.left.mT
        else:
            left = self.left[:, :, lines].reshape(count, -1, locations)
            product = left * self.right if locations == 1 else torch.bmm(left, self.right)
        start = span.start - lines.start * width
        entries = product.reshape(self.count, -1)[:, start : start + length(span)]
        return entries if self.scale is None else entries.mul_(self.scale[span])

    def times(self, vectors: Tensor) -> Tensor:
        """The product with `vectors`, which has a row for each entry of the weight."""
        if self._is_dense:
            product = self.left.flatten(2) @ vectors
            return product.mul_(self.right).view(self.count, -1)
        result = vectors.new_zeros(self.count, vectors.shape[1])
        if not self._mixes_first(vectors.shape[1]):
            for span in self.tiles():
                result.addmm_(self.entries(span), vectors[span])
            return result
        for index, vector in enumerate(vectors.T):
            interrupts.deliver()
            outputs = (self.right @ self._scaled(self._as_weight(vector)).T).mT  # [n, o, t]
            if self.left.shape[1] == 1:
                result[:, index] = outputs.mul_(self.left[:, 0]).sum((1, 2))
            else:
                product = torch.bmm(self.left.flatten(2), outputs.flatten(1)[..., None])
                result[:, index] = product.ravel()
        return result

    def add_transposed_times(self, out: Tensor, weights: Tensor) -> None:
        """Add the combinations of the rows that the columns of `weights` give to those of `out`."""
        if self._is_dense:
            scaled = weights.unflatten(0, self.left.shape[:2]) * self.right
            out.addmm_(self.left.reshape(self.count, -1).T, scaled.flatten(0, 1))
            return
        if not self._mixes_first(weights.shape[1]):
            for span in self.tiles():
                out[span].addmm_(self.entries(span).T, weights)
            return
        for vector, each in zip(out.T, weights.T, strict=True):
            interrupts.deliver()
            mixed = self.mixed(each.reshape(len(self.left), 1, -1)).left[:, 0]
            product = mixed.mT.flatten(0, 1).T @ self.right.flatten(0, 1)
            self._as_weight(vector).add_(self._scaled(product))

    def mixed(self, weights: Tensor) -> "OuterSums":
        """The matrix whose row ``(n, d)`` is ``Σ_c weights[n, d, c]`` times row ``(n, c)``."""
        if weights.shape[-1] == 1:
            return replace(self, left=self.left * weights.to(self.left).unsqueeze(-1))
        left = weights.to(self.left) @ self.left.flatten(2)
        return replace(self, left=left.unflatten(2, self.left.shape[2:]))

    def square_norm(self) -> Tensor:
        """The sum of the squares of all entries, in the device's widest dtype."""
        channels, locations = self.left.shape[2:]
        total = self.left.new_zeros((), dtype=widest_dtype(self.left.device))
        if self.scale is None and locations * (channels + self.right.shape[2]) < self.size:
            left = torch.einsum("ncot,ncou->ntu", self.left, self.left)
            return total + (left * (self.right @ self.right.mT)).sum().abs()
        for span in self.tiles():
            total += torch.linalg.vector_norm(self.entries(span), dtype=total.dtype) ** 2
        return total

    def sample_grams(self) -> Tensor:
        """The inner products among each sample's own rows, as ``[n, c, d]``."""
        samples, seeds, channels, locations, columns, is_scaled = self.shape
        if columns == seeds == locations == 1 and not is_scaled:
            norms = torch.linalg.vector_norm(self.left, dim=2) * self.right
            return norms.square_()
        if locations == 1:
            squares = self.right.square()
            if self.scale is None:
                weights = squares.sum(2, keepdim=True)
            else:
                weights = squares @ self._as_weight(self.scale).square().T
            left = self.left.squeeze(3)
            return _row_products(left * weights, left)
        if not is_scaled and locations * (columns + seeds * channels) < seeds * self.size:
            carried = self.left.flatten(1, 2) @ (self.right @ self.right.mT)
            return _row_products(carried.view(samples, seeds, -1), self.left.flatten(2))
        grams = self.left.new_zeros(samples, seeds, seeds)
        for span in self.tiles():
            entries = self.entries(span).unflatten(0, (samples, seeds))
            grams += _row_products(entries, entries)
        return grams

    def add_squares(self, out: Tensor, weights: Tensor) -> None:
        """Add each row's squared entries, times its number in `weights`, to the vector `out`."""
        if self.left.shape[3] == 1:
            squares = replace(self, left=self.left.square())
            sums = squares.mixed(weights.view(len(self.left), 1, -1)).left[:, 0, :, 0]
            unscaled = sums.T @ self.right[:, 0].square()
            self._as_weight(out).add_(self._scaled(self._scaled(unscaled)))
            return
        for span in self.tiles():
            out[span].addmv_(self.entries(span).square_().T, weights)

    @property
    def _is_dense(self) -> bool:
        """Whether `left` holds the entries, up to a number for each sample, and needs no copy."""
        return self.right.shape[1:] == (1, 1) and self.scale is None and self.left.is_contiguous()

    def _as_weight(self, vector: Tensor) -> Tensor:
        """A view of a vector as ``[o, k]``."""
        channels = self.left.shape[2]
        return vector.view(-1, channels).T if self.transposed else vector.view(channels, -1)

    def _scaled(self, weight: Tensor) -> Tensor:
        """An ``[o, k]`` times `scale`."""
        return weight if self.scale is None else weight * self._as_weight(self.scale)

    def _mixes_first(self, vectors: int) -> bool:
        """Whether a product with so many vectors is cheaper if it does not form the rows."""
        passes = tuning.memory_pass_cost * (2 * self.left.numel() + self.right.numel())
        each = 2 * self.right.shape[:2].numel() * self.size + passes
        mixing = vectors * each + (vectors - 1) * tuning.call_cost
        forming = self.shape.entries_cost + 2 * vectors * self.count * self.size
        return self.right.shape[2] > 1 and mixing < forming


def stacked_entries(parts: Sequence[OuterSums]) -> Iterator[tuple[slice, Tensor]]:
    """The matrix that has the rows of all `parts`, some columns at a time."""
    for span in parts[0].tiles(sum(part.count for part in parts)):
        tiles = [part.entries(span) for part in parts]
        yield span, torch.cat(tiles) if len(tiles) > 1 else tiles[0]


def add_gram(gram: Tensor, parts: Sequence[OuterSums]) -> None:
    """Add the inner products of the rows of all `parts` to the lower triangle of `gram`.

    They are taken in the dtype of `gram`. Its upper triangle is left undefined.
    """
    shapes, are_alike = [part.shape for part in parts], len({p.transposed for p in parts}) == 1
    if are_alike and _cost_by_blocks(shapes) < gram_cost(shapes):
        places = consecutive([part.count for part in parts])
        for index, (part, rows) in enumerate(zip(parts, places, strict=True)):
            add_gram(gram[rows, rows], [part])
            for other, columns in zip(parts[:index], places, strict=False):
                add_products(gram[rows, columns], part, other)
        return None
    if are_alike and _cost_by_factors(shapes) < _cost_by_entries(shapes):
        return _add_gram_by_factors(gram, parts)
    for _, entries in stacked_entries(parts):
        add_lower_products(gram, entries.to(gram.device).to(gram.dtype))


def add_lower_products(gram: Tensor, entries: Tensor) -> None:
    """Add ``entries @ entries.T`` to the lower triangle of `gram`, and to a little of the rest."""
    for rows in spans(0, len(gram), _strip(len(gram))):
        pair = entries[rows], entries[: rows.stop].T
        if entries.dtype == gram.dtype:
            gram[rows, : rows.stop].addmm_(*pair)
        else:
            gram[rows, : rows.stop].add_(torch.mm(*pair))


def mirrored(gram: Tensor) -> Tensor:
    """`gram`, with its lower triangle copied to the upper one."""
    for rows in spans(0, len(gram), 128):  # Strips that stay in the cache.
        gram[: rows.start, rows] = gram[rows, : rows.start].T
        square = gram[rows, rows]
        square.copy_(square.tril() + square.tril(-1).T)
    return gram


def add_products(out: Tensor, first: OuterSums, second: OuterSums) -> None:
    """Add to `out` the inner product of each row of `first` with each row of `second`."""
    by_entries, by_factors = _product_costs(first.shape, second.shape)
    if first.transposed != second.transposed or by_factors > by_entries:
        for span in first.tiles(first.count + second.count):
            pair = (part.entries(span).to(out.device).to(out.dtype) for part in (first, second))
            out.addmm_(next(pair), next(pair).T)
        return
    pairs = _pairs([first, second])
    lefts, rights = _sample_tiles([first], pairs), _sample_tiles([second], pairs)
    for left, rows in zip(lefts, consecutive([tile.count for tile in lefts]), strict=True):
        left = left.to(out.dtype, out.device)
        for right, columns in zip(rights, consecutive([t.count for t in rights]), strict=True):
            interrupts.deliver()
            right = right.to(out.dtype, out.device)
            out[rows, columns] += (_paired if pairs else _carried)(left, right)


def gram_cost(shapes: Sequence[RowShape]) -> float:
    """The cost of `add_gram` for parts of these shapes, by the cheaper of its two routes."""
    return min(_cost_by_entries(shapes), _cost_by_factors(shapes))


def _cost_by_blocks(shapes: Sequence[RowShape]) -> float:
    """The cost if each pair of parts takes its own route, which helps only where they differ."""
    kinds = {(shape.locations, shape.columns) for shape in shapes}
    if len(kinds) == 1 or len(shapes) > tuning.most_sample_groups:
        return math.inf
    pairs = [min(_product_costs(*pair)) for pair in itertools.combinations(shapes, 2)]
    own = [gram_cost([shape]) for shape in shapes]
    return sum(cost + tuning.target_cost for cost in (*pairs, *own))


def _product_costs(first: RowShape, second: RowShape) -> tuple[float, float]:
    """The costs of `add_products` by entries and by factors."""
    products = 2 * WIDENING * first.size * first.rows * second.rows
    by_entries = products + first.entries_cost + second.entries_cost
    if (both := _cost_by_factors([first, second])) == math.inf:
        return by_entries, both
    return by_entries, both - _cost_by_factors([first]) - _cost_by_factors([second])


def _cost_by_entries(shapes: Sequence[RowShape]) -> int:
    count = sum(shape.rows for shape in shapes)
    products = WIDENING * shapes[0].size * count * (count + min(count, _strip(count)))
    return products + sum(shape.entries_cost for shape in shapes)


def _cost_by_factors(shapes: Sequence[RowShape]) -> float:
    first = shapes[0]
    if first.columns == 1 or any(s.is_scaled or s.columns != first.columns for s in shapes):
        return math.inf
    patches = sum(shape.samples * shape.locations for shape in shapes)
    moving = min(_cost_of_carrying(shapes), _cost_of_pairing(shapes))
    return 1.5 * WIDENING * (patches**2 * first.columns + moving)


def _cost_of_carrying(shapes: Sequence[RowShape]) -> int:
    """The cost of taking each ``δ`` to the other samples' locations, and multiplying there."""
    samples, count = sum(s.samples for s in shapes), sum(s.rows for s in shapes)
    patches = sum(shape.samples * shape.locations for shape in shapes)
    deltas = sum(shape.rows * shape.locations for shape in shapes) * shapes[0].channels
    passes = 0 if patches == samples else 2 * tuning.memory_pass_cost
    return deltas * (patches + count + passes * samples)


def _cost_of_pairing(shapes: Sequence[RowShape]) -> int:
    """The cost of the inner products of all ``δ``, and of summing them over the locations."""
    deltas = sum(shape.rows * shape.locations for shape in shapes)
    passes = 0 if all(shape.locations == 1 for shape in shapes) else tuning.memory_pass_cost
    return deltas**2 * (shapes[0].channels + passes)


def _strip(count: int) -> int:
    """The rows of a Gram matrix to sum at once. Narrow strips skip more of the upper triangle."""
    return max(48, count // 8)


def _row_products(first: Tensor, second: Tensor) -> Tensor:
    """``first @ second.mT``. For single rows, a sum is faster than `bmm`, and more accurate."""
    return (first * second).sum(2, keepdim=True) if first.shape[1] == 1 else first @ second.mT


def _pairs(parts: Sequence[OuterSums]) -> bool:
    """Whether `_paired` is the cheaper way to inner products from the factors."""
    shapes = [part.shape for part in parts]
    return _cost_of_pairing(shapes) <= _cost_of_carrying(shapes)


def _sample_tiles(parts: Sequence[OuterSums], pairs: bool, rows: int = 0) -> list[OuterSums]:
    """The `parts`, cut into so few samples that the inner products of any two are small.

    For `pairs`, a tile also has at most so many `rows`, if that is given.
    """
    limit = budgeted_limit(tuning.tile_entries)
    tiles: list[OuterSums] = []
    for part in parts:
        seeds, channels, locations = part.left.shape[1:]
        if pairs:
            samples = min(math.isqrt(limit) // locations, rows or limit) // seeds
        else:
            samples = math.isqrt(limit // max(seeds * channels * locations, locations**2, seeds**2))
        tiles += map(part.of_samples, spans(0, len(part.left), samples))
    return tiles


def _add_gram_by_factors(gram: Tensor, parts: Sequence[OuterSums]) -> None:
    """`add_gram` from the inner products of the factors, for some pairs of samples at a time."""
    tiles = _sample_tiles(parts, pairs := _pairs(parts), 2 * _strip(len(gram)))
    places, products = consecutive([tile.count for tile in tiles]), _paired if pairs else _carried
    for index, rows in enumerate(progress.track(places, range(1, len(places) + 1))):
        first = tiles[index].to(gram.dtype, gram.device)
        if pairs:  # With the channels innermost, it is not copied again for each product.
            first = replace(first, left=first.left.mT.contiguous().mT)
        for second, columns in zip(tiles[: index + 1], places, strict=False):
            interrupts.deliver()
            trim_heap()
            gram[rows, columns] += products(first, second.to(gram.dtype, gram.device))


def _paired(first: OuterSums, second: OuterSums) -> Tensor:
    """The rows' inner products as ``Σ_tu (δ_t · δ_u) (a_t · a_u)``, for few seeds or locations."""
    (n, c, _, t), (m, d, _, u) = first.left.shape, second.left.shape
    if t < u:  # A sum over the first's locations is vectorised.
        return _paired(second, first).T
    patches = first.right.flatten(0, 1) @ second.right.flatten(0, 1).T
    deltas = first.left.mT.flatten(0, 2) @ second.left.mT.flatten(0, 2).T
    products = deltas.view(n, c, t, m, d, u).mul_(patches.view(n, 1, t, m, 1, u))
    products = products.sum(2) if t > 1 else products
    return (products.sum(-1) if u > 1 else products).view(first.count, second.count)


def _carried(first: OuterSums, second: OuterSums) -> Tensor:
    """The same with ``δ`` carried to the other sample's locations, which spares their pairs."""
    patches = torch.einsum("ntk,muk->ntmu", first.right, second.right)
    carried = torch.einsum("ncot,ntmu->ncomu", first.left, patches)
    products = torch.einsum("ncomu,mdou->ncmd", carried, second.left)
    return products.reshape(first.count, second.count)

"""Summing Kronecker factors over layer calls and tapes, and choosing each parameter's block.

A weight's block is ``B ⊗ A``. `A` is the mean of ``a aᵀ`` over the patches, and `B` the sum of
``g gᵀ`` over the cotangents that the columns of the loss's curvature give at the call's output.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.backprop.tape import ParameterSlice
from o2grad.blocks.loss_columns import LossColumns, chunks
from o2grad.blocks.sample_backward import Iterate
from o2grad.blocks.sites import Site
from o2grad.linalg import kernels
from o2grad.linalg.contract import BatchLayout
from o2grad.linalg.kronecker import Place, Product, trace_of
from o2grad.linalg.outer_sums import OuterSums
from o2grad.linalg.tiles import spans
from o2grad.memory.limits import budgeted_limit
from o2grad.operations.embedding import Embedding
from o2grad.operations.scale import Scale
from o2grad.tuning import tuning

# A larger factor, such as a vocabulary's, keeps only its diagonal.
LARGEST_FACTOR = 8192
# A parameter that is no layer's weight or bias has its exact block up to this size, and else the
# diagonal of that.
LARGEST_EXACT_BLOCK = 2048


class Use(NamedTuple):
    """One way in which a parameter is used. All calls that use it so share their factors."""

    part: ParameterSlice
    outputs_are_diagonal: bool
    inputs_are_diagonal: bool
    is_exact: bool = False
    """Whether the part is the whole parameter, with `B` from each sample's gradient by it."""


class Sums(NamedTuple):
    """`B`, the sum of ``a aᵀ``, and the number of those patches."""

    outputs: Tensor
    inputs: Tensor
    patches: Tensor

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        return _symmetric(self.outputs), _symmetric(self.inputs) / self.patches.clamp(min=1)


class FactorSums:
    """The sums for some parameters of these `sizes`, by number. The `exact` ones get no product."""

    def __init__(self, sizes: Mapping[int, int], exact: Collection[int], like: Tensor) -> None:
        self._sizes, self._exact, self._like = sizes, set(exact), like
        self.sums: dict[Use, Sums] = {}

    def _uses(self, sites: Iterable[Site]) -> dict[Site, list[Use]]:
        """Each site's uses, in the order of its slices. One site may make a parameter exact."""
        found = {site: [_use(site, part) for part in site.slices] for site in sites}
        for site in found:
            if isinstance(site.layer, Scale):  # That includes the generic sites.
                self._exact.update(part.parameter for part in site.slices)
        self._exact |= self._conflicts([*self.sums, *(u for uses in found.values() for u in uses)])
        return {
            site: [
                self._exact_use(u.part.parameter) if u.part.parameter in self._exact else u
                for u in uses
            ]
            for site, uses in found.items()
        }

    def add(self, columns: LossColumns, weight: float, iterate: Iterate = iter) -> None:
        """Add one tape's terms, with `B` times the tape's `weight`."""
        uses = self._uses(columns.backward.sites)
        for site, own in uses.items():
            for part, use in zip(site.slices, own, strict=True):
                if not use.is_exact:
                    self._add_patches(site, use, is_weight=part is site.weight)

        def observe(site: Site, delta: Tensor) -> None:
            if own := [use for use in uses[site] if not use.is_exact]:
                squares = _squares(delta, own[0].outputs_are_diagonal)
                for use in own:
                    self[use].outputs.add_(squares.to(self._like), alpha=weight)

        for span in iterate(chunks(columns, self._exact)):
            rows = columns.backward.rows(columns.seeds(span), iterate, self._exact, observe)
            for parameter, each in rows.items():
                self._add_exact(parameter, each.to(self._like.dtype, self._like.device), weight)
            del rows

    def __getitem__(self, use: Use) -> Sums:
        """The sums of a use, which start at zero."""
        if use not in self.sums:
            outputs, inputs = map(self._like.new_zeros, _shapes(use))
            self.sums[use] = Sums(outputs, inputs, self._like.new_zeros(()))
        return self.sums[use]

    def missing_bytes(self, sites: Iterable[Site]) -> int:
        """The memory that the sums for these sites will add."""
        uses = {use for own in self._uses(sites).values() for use in own}
        shapes = [shape for use in uses - self.sums.keys() for shape in _shapes(use)]
        return sum(map(math.prod, shapes)) * self._like.itemsize

    def wrongly_factored(self) -> set[int]:
        """The parameters that turned out to need an exact block after some tapes were added."""
        exact = {use.part.parameter for use in self.sums if use.is_exact}
        exact |= self._conflicts(self.sums)
        return exact & {use.part.parameter for use in self.sums if not use.is_exact}

    def products(self, parameter: int, start: int) -> list[Product]:
        """The blocks of a parameter whose entries lie from `start` on."""
        by_place: dict[Place, list[tuple[Tensor, ...]]] = {}
        for use in sorted(use for use in self.sums if use.part.parameter == parameter):
            place, is_transposed = _place(use.part)
            outputs, inputs = self.sums[use].factors
            if use.is_exact:
                inputs = torch.ones_like(inputs)
            pair = (inputs, outputs) if is_transposed else (outputs, inputs)
            by_place.setdefault(place._replace(start=start + place.start), []).append(pair)
        return [Product(place, *_one_product(pairs)) for place, pairs in by_place.items()]

    def _exact_use(self, parameter: int) -> Use:
        size = self._sizes[parameter]
        part = ParameterSlice(parameter, 0, (1, size, 1, 1), (0, int(size > 1), 0, 0))
        return Use(part, size > LARGEST_EXACT_BLOCK, False, is_exact=True)

    def _add_patches(self, site: Site, use: Use, is_weight: bool) -> None:
        sums, grid = self[use], site.grid
        sums.patches.add_(count := grid.items * grid.positions)
        if not is_weight:
            sums.inputs.add_(count)
        elif isinstance(site.layer, Embedding):  # Its patches are one-hot, and too many to form.
            ones = site.layer.delta.new_ones(1, grid.items, 1, 1, 1)
            counts = site.layer.output_term(ones, BatchLayout.single(grid.items))
            sums.inputs.add_(counts.reshape(1, -1).to(self._like))
        else:
            patches = site.layer.unfold(slice(0, grid.fan_in))
            sums.inputs.add_(_squares(patches, use.inputs_are_diagonal).to(self._like))

    def _add_exact(self, parameter: int, rows: OuterSums, weight: float) -> None:
        use = self._exact_use(parameter)
        block = self[use].outputs[0]
        if use.outputs_are_diagonal:
            rows.add_squares(block, block.new_full((rows.count,), weight))
            return
        each = rows.size * rows.shape.seeds
        for span in spans(
            0, len(rows.left), budgeted_limit(tuning.sample_gradient_entries) // each
        ):
            entries = rows.of_samples(span).entries(slice(0, rows.size))
            block.addmm_(entries.T, entries, alpha=weight)

    def _conflicts(self, uses: Iterable[Use]) -> set[int]:
        """The parameters of which two different places share an entry."""
        places: dict[int, set[Place]] = {}
        for use in uses:
            places.setdefault(use.part.parameter, set()).add(_place(use.part)[0])
        found = set()
        for parameter, own in places.items():
            if len(own) > 1:
                taken = torch.zeros(1, self._sizes[parameter], dtype=torch.bool, device="cpu")
                for place in own:
                    place.view(taken).fill_(True)
                if taken.sum() < sum(place.size for place in own):
                    found.add(parameter)
        return found


def _use(site: Site, part: ParameterSlice) -> Use:
    # An axis of one entry may have any stride, which would tell equal parts apart.
    strides = tuple(s if n > 1 else 0 for n, s in zip(part.shape, part.strides, strict=True))
    is_lookup = isinstance(site.layer, Embedding)
    diagonal = part.shape[1] > LARGEST_FACTOR, is_lookup or part.columns > LARGEST_FACTOR
    return Use(part._replace(strides=strides), *diagonal)


def _shapes(use: Use) -> list[tuple[int, ...]]:
    groups, channels, *_ = use.part.shape
    sides = (channels, use.outputs_are_diagonal), (use.part.columns, use.inputs_are_diagonal)
    return [(groups, size) if is_diagonal else (groups, size, size) for size, is_diagonal in sides]


def _place(part: ParameterSlice) -> tuple[Place, bool]:
    """The part's entries with the slower axis as the rows, and whether that is the inputs' axis."""
    (groups, channels, columns, multiple), (g, o, k, m) = part.shape, part.strides
    if multiple == 1 and 0 < o < k:
        return Place(part.offset, (groups, columns, channels, 1), (g, k, o, m)), True
    return Place(part.offset, part.shape, part.strides), False


def _squares(vectors: Tensor, is_diagonal: bool) -> Tensor:
    """``Σ v vᵀ`` by group for `vectors` ``[…, g, i]``: its diagonal, or else its lower triangle."""
    *leading, groups, size = vectors.shape
    # The order of the sum is free, and in that of the memory it seldom needs a copy.
    order = sorted(
        range(len(leading)), key=lambda axis: (leading[axis] > 1, -vectors.stride()[axis])
    )
    vectors = vectors.permute(*order, -2, -1)
    if is_diagonal:
        tiles = vectors.flatten(0, -3).split(max(tuning.tile_entries // (groups * size), 1))
        return sum((tile.square().sum(0) for tile in tiles), vectors.new_zeros(groups, size))
    if vectors.stride(-3) == 1 and vectors.shape[-3] >= size and groups == 1:
        images = vectors.flatten(0, -4)[:, :, 0]  # Each has its pixels innermost.
        return (images.mT @ images).sum(0, keepdim=True)
    by_group = vectors.flatten(0, -3).transpose(0, 1)
    if size < 2 * tuning.triangle_rows:
        return by_group.mT @ by_group
    squares = vectors.new_zeros(groups, size, size)
    for rows in spans(0, size, max(tuning.triangle_rows, size // 8)):
        squares[:, rows, : rows.stop] = by_group[..., rows].mT @ by_group[..., : rows.stop]
    return squares


def _symmetric(factor: Tensor) -> Tensor:
    return factor if factor.ndim == 2 else factor.tril().add_(kernels.transposed(factor.tril(-1)))


def _one_product(pairs: list[tuple[Tensor, ...]]) -> tuple[Tensor, Tensor]:
    """The factors of one product that has the partial traces of a sum of several.

    That is how a table that is also the output layer's weight gets a single block.
    """
    if len(pairs) == 1:
        return pairs[0][0], pairs[0][1]

    def partial_trace(side: int) -> Tensor:
        terms = [_scaled(pair[side], trace_of(pair[1 - side])) for pair in pairs]
        if len({term.ndim for term in terms}) > 1:
            terms = [term.diag_embed() if term.ndim == 2 else term for term in terms]
        return sum(terms[1:], terms[0])

    rows, columns = partial_trace(0), partial_trace(1)
    total = trace_of(columns)
    return rows, _scaled(columns, torch.where(total > 0, 1 / total, 0))


def _scaled(factor: Tensor, by_group: Tensor) -> Tensor:
    return factor * by_group.view(-1, *[1] * (factor.ndim - 1))

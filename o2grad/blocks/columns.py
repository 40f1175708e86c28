"""Grouping a block row's targets, and turning their responses into changes of gradients."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from o2grad.backprop.tape import ParameterSlice
from o2grad.blocks.responses import Response
from o2grad.blocks.sinks import Sink
from o2grad.blocks.sites import Site, SiteSlice
from o2grad.linalg.contract import BatchLayout, contract, contract_left
from o2grad.linalg.seed_minor import is_seed_minor
from o2grad.operations.linear import Linear


class Columns:
    """Columns of the Hessian that are assembled together: one `SiteSlice`, or several.

    Several lie side by side in the result, and `part` then spans them as a single channel. Joining
    saves a product and four writes for each, which counts in deep, narrow nets.
    """

    def __init__(self, members: list[SiteSlice]) -> None:
        self.members = members
        self.sites = list(dict.fromkeys(member.site for member in members))
        self.part = part = members[0].part
        if len(members) > 1:
            size = sum(member.part.size for member in members)
            self.part = ParameterSlice(part.parameter, 0, (1, 1, size, 1), (1, 1, 1, 1))
        self.groups, self.channels = self.part.shape[:2]

    def cotangent(
        self,
        responses: Mapping[Site, Response],
        layouts: Mapping[Site, BatchLayout],
        channels: slice,
    ) -> Tensor:
        """The change of the gradient by `part`, as ``[sample, group, seed, channel, column]``."""
        if len(self.members) == 1:
            ((site, part),) = self.members
            return site.cotangent(part, *responses[site], layouts[site], channels)
        cotangents = [
            site.cotangent(part, *responses[site], layouts[site], slice(None))
            for site, part in self.members
        ]
        if len(cotangents[0]) == 1 and is_seed_minor(cotangents[0][0, 0]):
            joined = torch.cat([each[0].permute(0, 2, 3, 1).flatten(0, 2) for each in cotangents])
            return joined.T[None, None, :, None]
        joined = torch.cat([each.transpose(1, 2).flatten(2) for each in cotangents], 2)
        return joined[:, None, :, None]


class OuterColumns(Columns):
    """Several slices of `Linear` calls with one item for each sample, as in a narrow MLP.

    Their terms are outer products with few columns, which are formed fastest along the samples. So
    the samples lie innermost in memory, the seeds next, and each member fills its rows in place.
    """

    @staticmethod
    def suits(columns: Columns, layouts: Mapping[Site, BatchLayout]) -> bool:
        """Whether joined `columns` are of this kind, with more samples than inputs."""
        dtype = columns.sites[0].layer.delta.dtype
        return len(columns.members) > 1 and all(
            isinstance(site.layer, Linear)
            and site.layer.is_plain
            and site.layer.delta.dtype == dtype
            and site.locations(layouts[site]) == 1
            and site.grid.items >= site.fan_in
            for site in columns.sites
        )

    def cotangent(
        self,
        responses: Mapping[Site, Response],
        layouts: Mapping[Site, BatchLayout],
        channels: slice,
    ) -> Tensor:
        given = {site: responses[site].map(_samples_innermost) for site in self.sites}
        like = next(seeded for seeded in given[self.sites[0]] if seeded is not None)
        joined = like.new_empty(self.part.size, *like.shape[1:])
        rows = joined.split_with_sizes([part.size for _, part in self.members])
        for (site, part), own in zip(self.members, rows, strict=True):
            output, input = given[site]
            if part is site.weight:
                assert isinstance(site.layer, Linear)
                site.layer.write_outer_products(output, input, own)
            else:
                assert output is not None
                own.copy_(output)
        return joined.permute(2, 1, 0)[:, None, :, None]


def _samples_innermost(seeded: Tensor) -> Tensor:
    """``[channel, seed, sample]``, from the grid form of a call with one item for each sample."""
    return seeded.flatten(2).permute(2, 0, 1).contiguous()


class SharedColumns(Columns):
    """The entries of a weight matrix that several targets share, some perhaps transposed.

    Their terms ``δ̇ aᵀ + δ ȧᵀ`` are summed before the product with the source's patches, which then
    serves for all. In a transposed call, ``δ`` and `a` swap their roles.
    """

    def __init__(self, members: list[SiteSlice]) -> None:
        super().__init__([min(members, key=lambda member: not member.part.is_row_major)])
        self.members, self.sites = members, [member.site for member in members]

    def cotangent(
        self,
        responses: Mapping[Site, Response],
        layouts: Mapping[Site, BatchLayout],
        channels: slice,
    ) -> Tensor:
        # The terms with the seeds in the left factor, and those with the seeds in the right one.
        lefts, rights = [], []
        for site, part in self.members:
            (output, input), layer = responses[site], site.layer
            fixed = layer.to_grid(layer.delta), layer.patches[None]
            sides = [(fixed[0], output), (fixed[1], input)]
            if _matrix(part) != _matrix(self.part):
                sides.reverse()
            (left, seeded_left), (right, seeded_right) = sides
            if seeded_left is not None:
                lefts.append((seeded_left[..., channels], right, layouts[site]))
            if seeded_right is not None:
                rights.append((left[..., channels], seeded_right, layouts[site]))
        result = None
        if lefts:
            seeded, patches, samples = _side_by_side(lefts)
            result = contract(seeded, patches[0], samples)
        if rights:
            patches, seeded, samples = _side_by_side(rights)
            term = contract_left(patches[0], seeded, samples)
            result = term if result is None else result.add_(term)
        assert result is not None
        return result


def _side_by_side(
    terms: list[tuple[Tensor, Tensor, BatchLayout]],
) -> tuple[Tensor, Tensor, BatchLayout]:
    """Several pairs of factors in grid form as one, which has the locations of all."""
    if len(terms) == 1:
        return terms[0]
    lefts, rights, layouts = zip(*terms, strict=True)

    def joined(factors: tuple[Tensor, ...]) -> Tensor:
        pairs = zip(factors, layouts, strict=True)
        parts = [
            each.unflatten(1, samples).transpose(1, 2).flatten(2, 3) for each, samples in pairs
        ]
        return torch.cat(parts, 2).flatten(1, 2)

    left, right, count = joined(lefts), joined(rights), layouts[0].number
    return left, right, BatchLayout.in_order(count, left.shape[1])


def _matrix(part: ParameterSlice) -> tuple[tuple[int, int], ...]:
    """The size and the stride of a weight matrix's rows, and of its columns."""
    pairs = zip(part.shape[1:3], part.strides[1:3], strict=True)
    return tuple((size, stride if size > 1 else 0) for size, stride in pairs)


def share(members: list[SiteSlice]) -> list[SharedColumns]:
    """Group the weights of plain matrix products that have the same entries, two or more."""
    groups = defaultdict(list)
    for site, part in members:
        if part is site.weight and isinstance(site.layer, Linear) and site.grid.groups == 1:
            entries = part.parameter, part.offset, *sorted(_matrix(part))
            groups[entries].append(SiteSlice(site, part))
    return [SharedColumns(group) for group in groups.values() if len(group) > 1]


def join(
    members: list[SiteSlice], sink: Sink, may_join: Callable[[SiteSlice], bool], limit: int
) -> list[Columns]:
    """Group the slices into runs of at most `limit` entries that are consecutive in the result."""
    runs: list[list[SiteSlice]] = []
    size = math.inf  # Of the last run. It is infinite if that run can take no more.
    for member in sorted(members, key=lambda member: member.part.parameter):
        part = member.part
        if not (part.is_row_major and may_join(member)):
            runs.append([member])
            size = math.inf
        elif size + part.size <= limit and sink.follows(runs[-1][-1].part, part):
            runs[-1].append(member)
            size += part.size
        else:
            runs.append([member])
            size = part.size
    return [Columns(run) for run in runs]

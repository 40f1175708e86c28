"""Tallies: where the products of two noisy gradients go, to estimate a diagonal or traces.

Both gradients come as cotangents, `left` and `right`, with one seed for each probe. They may be the
same object.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property

import torch
from torch import Tensor

from o2grad.backprop.tape import ParameterSlice
from o2grad.blocks.sinks import Diagonal
from o2grad.linalg.contract import BatchLayout, by_sample, total
from o2grad.linalg.tiles import spans
from o2grad.memory.limits import budgeted_limit
from o2grad.operations.layer import Layer
from o2grad.state import interrupts
from o2grad.tuning import tuning


class SampleProducts:
    """Multiplies two gradients by a layer call's weight or bias, sample by sample.

    That omits the products between different samples, so the noise that reaches one sample's
    output must be independent of that which reaches another's. `left` and `right` are cotangents of
    the call's output, in grid form.
    """

    def __init__(
        self, layer: Layer, part: ParameterSlice, is_weight: bool, samples: BatchLayout
    ) -> None:
        self.layer, self.part = layer, part
        self._is_weight, self._samples = is_weight, samples
        self._locations = samples.locations(layer.grid.positions)

    def entries(self, left: Tensor, right: Tensor) -> Iterator[tuple[ParameterSlice, Tensor]]:
        """Slices of the parameter with their products, summed over the probes and the samples."""
        if self._is_weight and self._locations == 1:
            units = (left * right).sum(0)[:, 0].permute(1, 2, 0)
            yield self.part, torch.bmm(units, self._patches().square()[:, :, 0].transpose(0, 1))
            return
        for channels, products in self._products(left, right):
            yield self.part.cut(1, channels), products.sum(0).sum(1)

    def traces(self, left: Tensor, right: Tensor) -> Tensor:
        """For each probe, the products summed over the entries and the samples."""
        grid = self.layer.grid
        if not self._is_weight or self._locations > min(grid.fan_in, grid.channels):
            sums = [each.flatten(3).sum(3).sum((0, 1)) for _, each in self._products(left, right)]
            return torch.stack(sums).sum(0)
        # With few locations, the gradients themselves are larger than their factors.
        first, second = (
            side.unflatten(1, (self._samples.number, -1)).flatten(2, 3).transpose(2, 3)
            for side in (left, right)
        )
        if self._locations == 1:
            pairs = torch.linalg.vecdot(first, second).unsqueeze(-1)
        else:
            pairs = first @ second.mT
        return (pairs * self._gram).flatten(1).sum(1)

    @cached_property
    def _gram(self) -> Tensor:
        """The patches' inner products, as ``[sample, group, location, location]``."""
        patches = self._patches()
        if self._locations == 1:
            return patches.square().sum(3, keepdim=True)
        return patches @ patches.mT

    def _patches(self) -> Tensor:
        """The patches as ``[sample, group, location, k]``."""
        patches = self.layer.unfold(slice(0, self.layer.grid.fan_in))
        return by_sample(patches, self._samples).transpose(1, 2)

    def _products(self, left: Tensor, right: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Spans of channels with their products, ``[sample, group, probe, channel, k]``."""
        layer, samples = self.layer, self._samples

        def gradients(side: Tensor, channels: slice) -> Tensor:
            if self._is_weight:
                return layer.output_term(side[..., channels], samples)
            return total(side, samples, channels).unsqueeze(-1)

        per_channel = samples.number * len(left) * layer.grid.groups * self.part.columns
        limit = budgeted_limit(tuning.sample_gradient_entries) // per_channel
        try:
            for channels in spans(0, layer.grid.channels, limit):
                interrupts.deliver()
                first = gradients(left, channels)
                yield channels, first * (first if right is left else gradients(right, channels))
        finally:
            layer.drop_patches()


class LookupProducts(SampleProducts):
    """The same for an embedding, without a whole table for each sample."""

    def entries(self, left: Tensor, right: Tensor) -> Iterator[tuple[ParameterSlice, Tensor]]:
        yield self.part, self._in_table(self._by_item(left, right).sum(0, keepdim=True))

    def traces(self, left: Tensor, right: Tensor) -> Tensor:
        sums = self._by_item(left, right).sum(4, keepdim=True)
        return self._in_table(sums).reshape(len(left), -1).sum(1)

    def _by_item(self, left: Tensor, right: Tensor) -> Tensor:
        """Each item's `left`, times the `right` of all in its sample that look up the same row."""
        sums = right.new_zeros(right.shape).index_add_(1, self._keys, right)
        return left * sums[:, self._keys]

    def _in_table(self, seeded: Tensor) -> Tensor:
        return self.layer.output_term(seeded, BatchLayout.single(self.layer.grid.items))

    @cached_property
    def _keys(self) -> Tensor:
        """For each item, a number that stands for its sample and its row."""
        rows = self.layer.input
        samples = torch.arange(len(rows), device=rows.device) // self._locations
        keys: Tensor = (samples * self.layer.grid.fan_in + rows).unique(return_inverse=True)[1]
        return keys


class Tally(ABC):
    """A sum of products in `result`, to which each tape adds with its own `weight`."""

    result: Tensor
    weight = 1.0

    @abstractmethod
    def add(self, probes: slice, parameter: int, left: Tensor, right: Tensor) -> None:
        """Add the products of two whole gradients by a parameter, for a span of the `probes`."""

    @abstractmethod
    def add_samples(
        self, probes: slice, products: SampleProducts, left: Tensor, right: Tensor
    ) -> None:
        """Add the `products` of each sample's gradients."""


class DiagonalTally(Tally):
    """Sums over the probes, for each entry of a `vector` in which parameters start at `offsets`."""

    def __init__(self, vector: Tensor, offsets: Mapping[int, int]) -> None:
        self.result, self._offsets = vector, offsets
        self._sink = Diagonal(vector, dict(offsets))

    def add(self, probes: slice, parameter: int, left: Tensor, right: Tensor) -> None:
        values = (left * right).sum(0).flatten().to(self.result)
        self.result.narrow(0, self._offsets[parameter], len(values)).add_(values, alpha=self.weight)

    def add_samples(
        self, probes: slice, products: SampleProducts, left: Tensor, right: Tensor
    ) -> None:
        for part, values in products.entries(left, right):
            self._sink.add_entries(part, values * self.weight)


class TraceTally(Tally):
    """Sums over the entries, in a table ``[row, probe]`` in which parameters have their `rows`."""

    def __init__(self, table: Tensor, rows: Mapping[int, int]) -> None:
        self.result, self._rows = table, rows

    def add(self, probes: slice, parameter: int, left: Tensor, right: Tensor) -> None:
        self._add(probes, parameter, (left * right).reshape(len(left), -1).sum(1))

    def add_samples(
        self, probes: slice, products: SampleProducts, left: Tensor, right: Tensor
    ) -> None:
        self._add(probes, products.part.parameter, products.traces(left, right))

    def _add(self, probes: slice, parameter: int, sums: Tensor) -> None:
        self.result[self._rows[parameter], probes].add_(sums.to(self.result), alpha=self.weight)

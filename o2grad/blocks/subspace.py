"""A subspace that holds the Hessian's range, from the layers' inputs and output gradients alone.

A weight's rows of the Hessian are sums of ``δ̇ aᵀ + δ ȧᵀ``. So they lie in the span of all
``e_i ⊗ a`` and, if the layer's input varies, all ``δ ⊗ e_j``.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from o2grad.backprop.tape import ParameterSlice, Tape
from o2grad.blocks.sites import Site, find_sites
from o2grad.linalg.basis import Basis, Block, KroneckerBlock, Whole, kronecker_rank
from o2grad.linalg.wide import wide_device
from o2grad.state import interrupts


class _WeightSubspace:
    """The vectors `a` and ``δ`` of one weight's calls, in one or more batches."""

    def __init__(self, part: ParameterSlice) -> None:
        self.part = part
        self.channels, self.fan_in = part.shape[1], part.columns
        self.spanned = 0
        """The number of vectors `a` so far."""
        self.mixed = 0
        """The number of vectors ``δ`` so far, of the calls whose input varies."""
        self._pending: list[Site] = []
        self._inputs: list[Tensor] = []
        self._outputs: list[Tensor] = []

    @property
    def rank(self) -> int:
        if self.spanned >= self.fan_in or self.mixed >= self.channels:
            return self.part.size
        return kronecker_rank(self.channels, self.mixed, self.fan_in, self.spanned)

    def count(self, site: Site, keep: bool, times: int) -> None:
        self.spanned += times * site.layer.spanning_count()
        if site.input is not None:
            self.mixed += times * site.grid.items * site.grid.positions
        if keep:
            self._pending.append(site)

    def collect(self) -> None:
        """Take the vectors from the sites that were kept, and let go of the sites."""
        for site in self._pending:
            self._inputs.append(site.layer.spanning_patches())
            if site.input is not None:
                self._outputs.append(site.layer.to_grid(site.layer.delta).flatten(0, 3))
        self._pending = []

    def block(self, start: int, dtype: torch.dtype, device: torch.device) -> KroneckerBlock:
        # Nothing is truncated: a threshold here could drop a small input's real curvature.
        solver = wide_device(device)  # A device without float64 may lack QR too.
        patches = torch.cat([vectors.to(solver, dtype) for vectors in self._inputs])
        inputs = torch.linalg.qr(patches.T, mode="complete" if self.mixed else "reduced").Q
        outputs = inputs.new_empty(self.channels, 0)
        if self.mixed:
            deltas = torch.cat([vectors.to(inputs) for vectors in self._outputs])
            outputs = torch.linalg.qr(deltas.T).Q
        _, _, shape, strides = self.part
        inputs, outputs = inputs.to(device), outputs.to(device)
        return KroneckerBlock(start, shape[1:], strides[1:], self.spanned, inputs, outputs)


class Subspace:
    """The subspace for a sum of tapes, which grows with each tape that is counted.

    `places` gives each parameter's entries in a flat vector. With `whole`, every parameter keeps
    all its entries. Otherwise a parameter gets fewer directions if it is only the weight of
    ungrouped layer calls, whose vectors do not span all of it.
    """

    def __init__(self, places: Mapping[int, slice], whole: bool) -> None:
        self._places = places
        self._whole = set(places if whole else ())
        self._weights: dict[int, _WeightSubspace] = {}

    @property
    def rank(self) -> int:
        """The dimension of the subspace."""
        whole = sum(map(self._size, self._whole))
        return whole + sum(weight.rank for weight in self._weights.values())

    def count(self, tape: Tape, keep: bool, times: int = 1) -> None:
        """Add a tape some `times` to `rank`, by its shapes. If `keep`, note it for `collect`."""
        for site in find_sites(tape, self._places, generic=())[0]:
            for part in site.slices:
                parameter = part.parameter
                if parameter in self._whole:
                    continue
                weight = self._weights.setdefault(parameter, _WeightSubspace(part))
                plain = part.shape[0] == 1 and part.size == self._size(parameter)
                if suited := part is site.weight and plain and part == weight.part:
                    weight.count(site, keep, times)
                if not suited or weight.rank == part.size:
                    self._whole.add(parameter)
                    del self._weights[parameter]

    def collect(self) -> None:
        """Take the vectors of the calls that were noted, and let go of their tapes."""
        for weight in self._weights.values():
            weight.collect()

    def basis(self, dtype: torch.dtype, device: torch.device) -> Basis:
        """An orthonormal basis of the subspace, once all tapes are collected."""
        blocks: list[Block] = []
        for parameter, place in self._places.items():
            interrupts.deliver()
            if weight := self._weights.get(parameter):
                blocks.append(weight.block(place.start, dtype, device))
            elif parameter in self._whole:
                start = place.start
                if blocks and isinstance(last := blocks[-1], Whole) and start == _end(last):
                    start = blocks.pop().start
                blocks.append(Whole(start, place.stop - start))
        return Basis(sum(map(self._size, self._places)), blocks)

    def _size(self, parameter: int) -> int:
        return self._places[parameter].stop - self._places[parameter].start


def _end(block: Block) -> int:
    return block.start + block.size

"""Seeding a convolution after its pooling, where far fewer entries are left.

ReLU and pooling have no curvature and keep the channels apart. So together with the convolution
before them they are one linear map of its weight: a layer in which each channel has patches of its
own.
"""

import math

from torch import Tensor

from o2grad.backprop.tape import ParameterSlice, Tape
from o2grad.blocks.network import Chains
from o2grad.blocks.sites import Site
from o2grad.linalg.contract import BatchLayout, contract
from o2grad.linalg.tiles import length, spans
from o2grad.memory.limits import budgeted_limit
from o2grad.operations.convolution import Convolution
from o2grad.operations.layer import Layer
from o2grad.operations.node_view import Slot
from o2grad.operations.operation import Operation, Shape
from o2grad.operations.scale import Scale
from o2grad.state import interrupts
from o2grad.tuning import tuning


class _PooledLayer(Scale):
    """The grid of a pooled output: each channel is a group, with the convolution's fan-in."""

    def __init__(self, shape: Shape, convolution: Layer) -> None:
        super().__init__(shape, 1, 2, shape[1:2], delta=convolution.delta.new_empty(0))
        self.grid = self.grid._replace(fan_in=convolution.grid.fan_in)


class PooledSite(Site):
    """A convolution's site, moved to the `output` of the `chain` of operations that follows it.

    It replaces `origin` as a source and as its own target. Its channels count as groups.
    """

    def __init__(self, origin: Site, chain: list[Operation], output: Slot, shape: Shape) -> None:
        layer = _PooledLayer(shape, origin.layer)
        weight, bias = (part and _as_groups(part) for part in (origin.weight, origin.bias))
        super().__init__(layer, output, weight, bias)
        self._origin, self._chain = origin, chain
        self._patches: Tensor | None = None

    @property
    def origin(self) -> Site:
        return self._origin

    def patches(self, span: slice) -> Tensor:
        if self._patches is None:
            self._patches = self._push_patches()
        return self._patches[..., span]

    def cotangent(
        self,
        part: ParameterSlice,
        output: Tensor | None,
        input: Tensor | None,
        samples: BatchLayout,
        channels: slice,
    ) -> Tensor:
        span = slice(0, self.fan_in) if part is self.weight else slice(self.fan_in, self.width)
        assert output is not None
        return contract(output, self.patches(span), samples)

    def finish(self) -> None:
        self._patches = None
        self.origin.finish()

    def _push_patches(self) -> Tensor:
        """The convolution's patches pushed down the chain, as ``[item, position, g, k]``.

        A column is seeded in all channels at once, since the channels stay apart.
        """
        layer = self.origin.layer
        patches = layer.delta.new_empty(self.grid.groups, *self.grid[:2], self.width)
        limit = budgeted_limit(tuning.tile_entries) // math.prod(layer.output_shape)
        for span in spans(0, self.width, limit):
            interrupts.deliver()
            seeds = layer.zero_grid(length(span))
            seeds.copy_(self.origin.seed_values(slice(None), span))
            tangent: Tensor | None = layer.from_grid(seeds)
            for operation in self._chain:
                (tangent,) = operation.push([tangent])
            assert tangent is not None
            patches[..., span] = self.layer.to_grid(tangent).squeeze(4).permute(3, 1, 2, 0)
        return patches.permute(1, 2, 0, 3)


def after_pooling(tape: Tape, chains: Chains, site: Site) -> Site:
    """The site to seed in place of `site`: a `PooledSite` if that is cheaper, or else itself."""
    if not isinstance(site.layer, Convolution) or site.grid.groups > 1:
        return site
    best, chain = site, []
    for step in chains.after(site.output):
        if step.curved or not step.operation.keeps_channels or len(step.inputs) > 1:
            break
        slot = min(step.writes)
        shape, size = tape.types[slot].shape, tape.sizes[slot]
        if shape[:2] != site.layer.output_shape[:2]:
            break
        chain.append(step.operation)
        if 2 * size <= tape.sizes[site.output] and size * site.width <= budgeted_limit(
            tuning.pooled_patch_entries
        ):
            best = PooledSite(site, chain.copy(), slot, shape)
    return best


def _as_groups(part: ParameterSlice) -> ParameterSlice:
    """The same entries, with each channel as a group of its own."""
    (_, channels, *columns), (_, stride, *strides) = part.shape, part.strides
    return part._replace(shape=(channels, 1, *columns), strides=(stride, stride, *strides))

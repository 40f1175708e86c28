"""Convolutions and their transposes, in one, two or three dimensions."""

import math
from collections.abc import Sequence
from functools import cached_property, reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from o2grad.linalg import kernels, seed_minor
from o2grad.linalg.contract import BatchLayout, contract, contract_sparse, ordered_for
from o2grad.linalg.seed_minor import is_seed_minor
from o2grad.linalg.tiles import spans
from o2grad.memory.limits import budgeted_limit
from o2grad.operations.channels import own_copy, reordered, suits_channels_last
from o2grad.operations.geometry import (
    Geometry,
    convolve,
    convolve_seed_minor,
    correlate,
    correlate_each,
    tap_table,
)
from o2grad.operations.layer import Grid, Layer, saved_input
from o2grad.operations.linear import seeded_product
from o2grad.operations.node_view import Instruction, NodeView
from o2grad.operations.operation import Seeded, Shape, map_as_batch
from o2grad.tuning import tuning


class Convolution(Layer):
    """A convolution or, if `transposed`, its transpose.

    Its private methods take `widen`, which is true for the direction from the narrow image of the
    `geometry` to the wide one. A *tap* is one position of the kernel. It copies its
    `input`, in the order in which its kernels run.
    """

    def __init__(
        self,
        input_shape: Shape,
        output_shape: Shape,
        geometry: Geometry,
        input: Tensor | None,
        weight: Tensor | None,
        *,
        groups: int,
        transposed: bool,
    ) -> None:
        items, outputs, *image = output_shape
        inputs = input_shape[1]
        fan_in = inputs // groups * math.prod(geometry.kernel)
        narrow, wide = (inputs, outputs) if transposed else (outputs, inputs)
        super().__init__(
            Grid(items, math.prod(image), groups, outputs // groups, fan_in),
            output_shape=output_shape,
            weight_shape=(narrow, wide // groups, *geometry.kernel),
            bias_shape=(outputs,),
            weight=weight,
        )
        self.input_shape, self.geometry, self.transposed = input_shape, geometry, transposed
        self.independent_parts = items
        # The seeds become one more axis of the image, and PyTorch convolves over three at most.
        self.suits_seed_minor = len(image) < 3
        self.extra_flops = 2 * items * math.prod(geometry.narrow) * math.prod(self.weight_shape)
        smaller = min(math.prod(input_shape), math.prod(output_shape))
        self._is_heavy = math.prod(self.weight_shape) > tuning.heavy_weight_factor * smaller
        """Whether the weight is so large that kernels which reorder it are slow."""
        if input is not None:
            self._input = own_copy(input, self._channels_last(input))

    def bind(self, deltas: Seeded, wanted: Sequence[bool]) -> Seeded:
        assert deltas[0] is not None
        return super().bind([self._for_kernel(deltas[0])], wanted)

    def seed_minor_overhead(self) -> int:
        return tuning.seed_minor_convolution_cost

    def forward(self, input: Tensor, weight: Tensor) -> Tensor:
        return self._convolve(input, weight, self.transposed)

    def pull_input(self, cotangent: Tensor, weight: Tensor) -> Tensor:
        return self._convolve(cotangent, weight, not self.transposed)

    def pull_weight(self, output: Tensor | None, input: Tensor | None) -> Tensor | None:
        # Each term pairs an image of the output's side with one of the input's.
        pairs = [] if output is None else [(output, self.input[None])]
        pairs += [] if input is None else [(self.delta, input)]
        if not pairs or any(len(seeded) > 1 for pair in pairs for seeded in pair):
            return super().pull_weight(output, input)
        sides = [(b[0], a[0]) if self.transposed else (a[0], b[0]) for a, b in pairs]
        if self._is_heavy and self.grid.groups == 1 and self.delta.is_cpu:
            # One matrix product writes both terms at once, and in the weight's own order.
            narrow, wide = (
                torch.cat([self._for_kernel(images) for images in side])
                for side in zip(*sides, strict=True)
            )
            rows = narrow.transpose(0, 1).flatten(1)
            patches = self._gather(wide[None], slice(None), from_narrow=False).flatten(0, 2)
            return kernels.bmm(rows[None], patches[None]).reshape(1, *self.weight_shape)
        return reduce(Tensor.add_, (self._weight_gradient(*side) for side in sides))[None]

    def to_grid(self, seeded: Tensor) -> Tensor:
        _, items, channels, *image = seeded.shape
        shape = (items, self.grid.groups, channels // self.grid.groups, math.prod(image))
        return seed_minor.reshape(seeded, shape).permute(0, 1, 4, 2, 3)

    def from_grid(self, seeded: Tensor) -> Tensor:
        return seed_minor.reshape(seeded.permute(0, 1, 3, 4, 2), self.output_shape)

    def arrange(self, weight: Tensor) -> Tensor:
        grouped = weight.flatten(3).unflatten(1, (self.grid.groups, -1))
        return grouped.transpose(2, 3) if self.transposed else grouped.flatten(3).unsqueeze(-1)

    def unfold(self, columns: slice) -> Tensor:
        taps = math.prod(self.geometry.kernel)
        first = columns.start // taps
        channels = slice(first, -(-columns.stop // taps))
        patches = self._gather(self.input[None], channels, self.transposed)
        return patches[..., columns.start - first * taps : columns.stop - first * taps]

    def drop_patches(self) -> None:
        super().drop_patches()
        vars(self).pop("_delta_patches", None)

    def output_term(self, seeded: Tensor, samples: BatchLayout) -> Tensor:
        is_used_once = len(seeded) == 1 and "patches" not in vars(self)
        if is_used_once and 1 < samples.number == self.grid.items and not self.transposed:
            return self._gradients_by_item(seeded[0]).unsqueeze(2)
        if self._unfolds(self.input, samples):
            self.patches = ordered_for(seeded, self.patches, samples)
            return contract(seeded, self.patches, samples)
        return self._correlate(seeded, self.input, narrow=not self.transposed).flatten(4)

    def input_term(self, seeded: Tensor, samples: BatchLayout, channels: slice) -> Tensor:
        # Unfolding the fixed δ the other way round spares unfolding every seed's input.
        if self._unfolds(self.delta, samples):
            self._delta_patches = ordered_for(seeded, self._delta_patches, samples)
            patches = self._delta_patches[..., channels, :]
            product = contract_sparse(seeded, patches.flatten(3), samples)
            product = product.unflatten(4, patches.shape[3:])
        else:
            product = self._correlate(seeded, self.delta[0], narrow=self.transposed)
            product = product[..., channels, :]
        return product.transpose(3, 4)

    def _gradients_by_item(self, cotangent: Tensor) -> Tensor:
        """``δ̇ aᵀ`` for each item, from patches that are so few at a time that they stay cached."""
        items, positions, groups, _, fan_in = self.grid
        narrow = cotangent.flatten(2).mT
        most = budgeted_limit(tuning.tile_entries) // (positions * groups * fan_in)
        result = narrow.new_empty(items, groups, cotangent.shape[-1], fan_in)
        for span in spans(0, items, most):
            product = correlate_each(narrow[span], self.input[span], self.geometry, groups)
            result[span].view(product.shape).copy_(product)
        return result

    def _unfolds(self, image: Tensor, samples: BatchLayout) -> bool:
        """Whether to use the patches of `image`. `_correlate` needs none, but sums all samples."""
        entries = image.numel() * math.prod(self.geometry.kernel)
        return samples.number > 1 or entries <= budgeted_limit(tuning.unfold_entries)

    @cached_property
    def _delta_patches(self) -> Tensor:
        """The entries of ``δ`` that each input position feeds: ``[item, position, g, o, tap]``."""
        patches = self._gather(self.delta, slice(None), not self.transposed)
        return patches.unflatten(3, (self.grid.channels, -1))

    def _gather(self, image: Tensor, channels: slice, from_narrow: bool) -> Tensor:
        """Unfold some `channels` of `image`, which has one seed, as `tap_table` says.

        The result is ``[item, position, group, channel · tap]``, by the positions of the other
        side.
        """
        table = tap_table(self.geometry, from_narrow, image.device)
        # Each channel gets a zero at its end, which the taps that meet padding read.
        grouped = image[0].flatten(2).unflatten(1, (self.grid.groups, -1))
        flat = F.pad(grouped[:, :, channels], (0, 1))
        items, groups, count, size = flat.shape
        starts = torch.arange(0, groups * count * size, size, device=image.device)
        index = (table.unsqueeze(1) + starts.unsqueeze(1)).flatten()
        found = flat.reshape(items, -1).gather(1, index.expand(items, -1))
        return found.view(items, len(table), groups, -1)

    def _convolve(self, image: Tensor, weight: Tensor, widen: bool) -> Tensor:
        """Convolve a seeded image with a seeded weight. One of the two has a single seed."""
        seeds, groups = len(weight), self.grid.groups
        if seeds == 1:
            return self._apply(image, weight[0], widen)
        # Seeded weights act on one image: their seeds become further output channels.
        grouped = weight.unflatten(1, (groups, -1))
        if widen:
            folded = grouped.movedim(0, 2).flatten(2, 3).flatten(0, 1)
        else:
            folded = grouped.transpose(0, 1).flatten(0, 2)
        result = self._native(image[0], folded, widen).unflatten(1, (groups, seeds, -1))
        return result.movedim(2, 0).flatten(2, 3)

    def _apply(self, seeded: Tensor, weight: Tensor, widen: bool) -> Tensor:
        """Convolve seeded images with one weight, as a matrix product if they are tiny."""
        entries, results = math.prod(self.input_shape[1:]), math.prod(self.output_shape[1:])
        # How many times the convolution's arithmetic the matrix product would take.
        waste = 2 * entries * results * self.grid.items / self.extra_flops
        own = self._weight is not None and weight.data_ptr() == self._weight.data_ptr()
        tiny = (
            entries * results <= tuning.convolution_matrix_entries
            and entries <= len(seeded) * self.grid.items
        )
        if own and tiny and waste <= tuning.convolution_matrix_waste:
            forward = widen == self.transposed
            matrix = self._matrix if forward else self._matrix.mT
            flat = seed_minor.reshape(seeded, (1, self.grid.items, -1))
            shape = self.output_shape if forward else self.input_shape
            return seed_minor.reshape(seeded_product(flat, matrix[None]), shape)
        if is_seed_minor(seeded) and self.suits_seed_minor:
            return convolve_seed_minor(seeded, weight, self.geometry, self.grid.groups, widen)
        return map_as_batch(lambda batch: self._native(batch, weight, widen), seeded)

    @cached_property
    def _matrix(self) -> Tensor:
        """The layer as a dense matrix, ``[1, input entries, output entries]``."""
        entries = math.prod(self.input_shape[1:])
        units = torch.eye(entries, dtype=self.weight.dtype, device=self.weight.device)
        images = self._native(units.view(-1, *self.input_shape[1:]), self.weight, self.transposed)
        return images.reshape(1, entries, -1)

    def _native(self, image: Tensor, weight: Tensor, widen: bool) -> Tensor:
        result = convolve(self._for_kernel(image), weight, self.geometry, self.grid.groups, widen)
        if result.ndim != 4 or not result.is_cpu:
            return result
        shape = self.output_shape if widen == self.transposed else self.input_shape
        return reordered(result, suits_channels_last(shape, result))

    def _weight_gradient(self, narrow: Tensor, wide: Tensor) -> Tensor:
        narrow, wide = self._for_kernel(narrow), self._for_kernel(wide)
        return correlate(narrow, wide, self.geometry, self.grid.groups)

    def _channels_last(self, like: Tensor) -> bool:
        """Whether the kernels run in that order."""
        shapes = self.input_shape, self.output_shape
        return not self._is_heavy and any(suits_channels_last(shape, like) for shape in shapes)

    def _for_kernel(self, images: Tensor) -> Tensor:
        """Images of either side, with or without seeds, in the order in which the kernels run."""
        if len(self.input_shape) != 4 or not images.is_cpu:
            return images
        return reordered(images, self._channels_last(images))

    def _correlate(self, seeded: Tensor, fixed: Tensor, narrow: bool) -> Tensor:
        """What `contract` gives for the whole batch, by PyTorch's weight gradient, with no patches.

        `seeded` is in grid form, and on the `narrow` side or else the wide one. `fixed` is an image
        of the other side. The result is ``[1, group, seed, seeded channel, fixed channel, tap]``.
        """
        geometry = self.geometry
        seeds, batch, _, groups, channels = seeded.shape
        image = geometry.narrow if narrow else geometry.wide
        if seeded.stride(4) == 1 and len(image) == 2 and self._channels_last(seeded):
            moving = seeded.permute(1, 2, 3, 0, 4).reshape(batch, *image, -1).movedim(3, 1)
        else:
            moving = seeded.permute(1, 3, 0, 4, 2).reshape(batch, -1, *image)
        small, large = (moving, fixed) if narrow else (fixed, moving)
        product = self._weight_gradient(small, large).flatten(2)
        if narrow:
            return product.unflatten(0, (1, groups, seeds, channels))
        product = product.unflatten(1, (seeds, channels)).unflatten(0, (1, groups, -1))
        return product.movedim(2, 4)


def convolution_rule(node: NodeView) -> list[Instruction]:
    input, weight, _ = node.inputs
    before = tuple(node.option("input").shape) if input is None else node.shape_of(input)
    kernel = (tuple(node.option("weight").shape) if weight is None else node.shape_of(weight))[2:]
    transposed = node.option("transposed")
    wide, narrow = (node.shape, before) if transposed else (before, node.shape)
    options = [node.option(name) for name in ("stride", "padding", "dilation")]
    options = [option * (len(kernel) // len(option)) for option in options]
    geometry = Geometry(wide[2:], narrow[2:], kernel, *options)
    # Autograd saves each operand only if the other one varies.
    values = (
        None if weight is None else saved_input(node),
        None if input is None else node.tensor("weight"),
    )
    groups = node.option("groups")
    return node.just(
        Convolution(before, node.shape, geometry, *values, groups=groups, transposed=transposed)
    )

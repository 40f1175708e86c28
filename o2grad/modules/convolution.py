"""Convolutions and their transposes, in one, two or three dimensions."""

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import grad

from o2grad.linalg import kernels
from o2grad.linalg.contract import Samples, contract
from o2grad.linalg.limits import scaled
from o2grad.modules.layer import Grid, Layer
from o2grad.modules.operation import Shape, map_as_batch

# Unfolded patches larger than this are not kept just to be summed over the batch.
UNFOLD_LIMIT = 2**21
# A convolution is applied as a dense matrix of at most this size, if that multiplies its
# arithmetic by no more than this. Convolution kernels are that much slower on few channels.
MATRIX_LIMIT = 2**14
MATRIX_WASTE = 8


class Geometry(NamedTuple):
    """An ordinary convolution from a `wide` image to a `narrow` one. A transpose runs it back."""

    wide: Shape
    narrow: Shape
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape


class Convolution(Layer):
    def __init__(
        self,
        input_shape: Shape,
        output_shape: Shape,
        geometry: Geometry,
        groups: int,
        transposed: bool,
    ) -> None:
        self.geometry, self.transposed = geometry, transposed
        self.input_shape, self.output_shape = input_shape, output_shape
        rows, outputs, *image = output_shape
        inputs = input_shape[1]
        fan_in = inputs // groups * math.prod(geometry.kernel)
        self.grid = Grid(rows, math.prod(image), groups, outputs // groups, fan_in)
        self.pieces = rows
        narrow, wide = (inputs, outputs) if transposed else (outputs, inputs)
        self.weight_shape = (narrow, wide // groups, *geometry.kernel)
        self.bias_shape = (outputs,)
        self.extra_flops = 2 * rows * math.prod(geometry.narrow) * math.prod(self.weight_shape)

    def forward(self, input: Tensor, weight: Tensor) -> Tensor:
        return self._convolve(input, weight, self.transposed)

    def pull_input(self, cotangent: Tensor, weight: Tensor) -> Tensor:
        return self._convolve(cotangent, weight, not self.transposed)

    def to_rows(self, seeded: Tensor) -> Tensor:
        return seeded.flatten(3).unflatten(2, (self.grid.groups, -1)).permute(0, 1, 4, 2, 3)

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows.permute(0, 1, 3, 4, 2).reshape(-1, *self.output_shape)

    def arrange(self, weight: Tensor) -> Tensor:
        grouped = weight.flatten(3).unflatten(1, (self.grid.groups, -1))
        return grouped.transpose(2, 3) if self.transposed else grouped.flatten(3).unsqueeze(-1)

    def unfold(self, columns: slice) -> Tensor:
        taps = math.prod(self.geometry.kernel)
        first = columns.start // taps
        channels = slice(first, -(-columns.stop // taps))
        patches = self._gather(self.input[None], channels, self.transposed)
        return patches[..., columns.start - first * taps : columns.stop - first * taps]

    def output_term(self, rows: Tensor, samples: Samples) -> Tensor:
        if samples.number > 1 or self.input.numel() * self._expansion <= scaled(UNFOLD_LIMIT):
            return contract(rows, self.patches, samples)
        return self._correlate(rows, self.input, narrow=not self.transposed).flatten(4)

    def input_term(self, rows: Tensor, samples: Samples, channels: slice) -> Tensor:
        # Unfolding the fixed δ the other way round spares unfolding every seed's input.
        if samples.number > 1 or self.delta.numel() * self._expansion <= scaled(UNFOLD_LIMIT):
            patches = self._delta_patches[..., channels, :]
            product = contract(rows, patches.flatten(3), samples).unflatten(4, patches.shape[3:])
        else:
            product = self._correlate(rows, self.delta[0], narrow=self.transposed)
            product = product[..., channels, :]
        return product.transpose(3, 4)

    @property
    def _expansion(self) -> int:
        return math.prod(self.geometry.kernel)

    @cached_property
    def _delta_patches(self) -> Tensor:
        patches = self._gather(self.delta, slice(None), not self.transposed)
        return patches.unflatten(3, (self.grid.channels, -1))

    def _gather(self, image: Tensor, channels: slice, from_narrow: bool) -> Tensor:
        """For each position on the other side, the entries of `image` that each tap joins it to."""
        table = _tap_table(self.geometry, from_narrow, image.device)
        flat = F.pad(
            image[0].flatten(2).unflatten(1, (self.grid.groups, -1))[:, :, channels], (0, 1)
        )
        rows, groups, count, size = flat.shape
        starts = torch.arange(0, groups * count * size, size, device=image.device)
        index = (table.unsqueeze(1) + starts.unsqueeze(1)).flatten()
        found = flat.view(rows, -1).gather(1, index.expand(rows, -1))
        return found.view(rows, len(table), groups, -1)

    def _convolve(self, image: Tensor, weight: Tensor, widen: bool) -> Tensor:
        seeds, groups = len(weight), self.grid.groups
        if seeds == 1:
            return map_as_batch(lambda batch: self._apply(batch, weight[0], widen), image)
        grouped = weight.unflatten(1, (groups, -1))
        if widen:
            folded = grouped.movedim(0, 2).flatten(2, 3).flatten(0, 1)
        else:
            folded = grouped.transpose(0, 1).flatten(0, 2)
        result = self._native(image[0], folded, widen).unflatten(1, (groups, seeds, -1))
        return result.movedim(2, 0).flatten(2, 3)

    def _apply(self, images: Tensor, weight: Tensor, widen: bool) -> Tensor:
        """A convolution of many images, as one matrix product where the images are tiny."""
        entries, results = math.prod(self.input_shape[1:]), math.prod(self.output_shape[1:])
        waste = 2 * entries * results * self.grid.rows / self.extra_flops
        own = hasattr(self, "weight") and weight.data_ptr() == self.weight.data_ptr()
        if (
            not own
            or waste > MATRIX_WASTE
            or entries * results > MATRIX_LIMIT
            or len(images) < entries
        ):
            return self._native(images, weight, widen)
        forward = widen == self.transposed
        matrix, shape = (
            (self._matrix, self.output_shape) if forward else (self._matrix.mT, self.input_shape)
        )
        return kernels.bmm(images.flatten(1)[None], matrix).reshape(-1, *shape[1:])

    @cached_property
    def _matrix(self) -> Tensor:
        entries = math.prod(self.input_shape[1:])
        units = torch.eye(entries, dtype=self.weight.dtype, device=self.weight.device)
        images = self._native(units.view(-1, *self.input_shape[1:]), self.weight, self.transposed)
        return images.reshape(1, entries, -1)

    def _native(self, image: Tensor, weight: Tensor, widen: bool) -> Tensor:
        wide, narrow, kernel, stride, padding, dilation = self.geometry
        groups, size = self.grid.groups, wide if widen else narrow
        leftover = [
            w - ((n - 1) * s - 2 * p + d * (k - 1) + 1) if widen else 0
            for w, n, k, s, p, d in zip(*self.geometry, strict=True)
        ]
        margins = tuple(d * (k - 1) - p for k, p, d in zip(kernel, padding, dilation, strict=True))
        if widen and image.is_cpu and max(stride) == 1 and min(margins) >= 0 and not any(leftover):
            # With few channels, the CPU's transposed kernel is three times slower than this.
            swapped = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
            weight, padding, widen = swapped.flip(list(range(2, weight.ndim))), margins, False
        result = torch.convolution(
            image, weight, None, stride, padding, dilation, widen, leftover, groups
        )
        # A transpose's output padding can exceed its stride; running it back then overshoots.
        crop = [slice(extent) for extent in (*result.shape[:2], *size)]
        return result if result.shape[2:] == size else result[tuple(crop)]

    def _correlate(self, rows: Tensor, fixed: Tensor, narrow: bool) -> Tensor:
        """What `contract` gives for one sample, as ``[1, g, seed, i, j, tap]``, unfolding nothing.

        `narrow` says on which side of the convolution the seeded `rows` are.
        """
        geometry = self.geometry
        seeds, batch, _, groups, channels = rows.shape
        image = geometry.narrow if narrow else geometry.wide
        moving = rows.permute(1, 3, 0, 4, 2).reshape(batch, -1, *image)
        small, large = (moving, fixed) if narrow else (fixed, moving)
        full = [
            (w + 2 * p - d * (k - 1) - 1) // s + 1
            for w, _, k, s, p, d in zip(*geometry, strict=True)
        ]
        if tuple(full) != geometry.narrow:
            margins = [(0, f - n) for f, n in zip(full, geometry.narrow, strict=True)]
            small = F.pad(small, [side for margin in reversed(margins) for side in margin])
        shape = (small.shape[1], large.shape[1] // groups, *geometry.kernel)
        gradient = getattr(grad, f"conv{len(image)}d_weight")
        product: Tensor = gradient(large, shape, small, *geometry[3:], groups).flatten(2)
        if narrow:
            return product.unflatten(0, (1, groups, seeds, channels))
        product = product.unflatten(1, (seeds, channels)).unflatten(0, (1, groups, -1))
        return product.movedim(2, 4)


@lru_cache(maxsize=64)
def _tap_table(geometry: Geometry, from_narrow: bool, device: torch.device) -> Tensor:
    """``[position, tap]`` → the flat position that is read, or one past the last for a zero."""
    table = torch.zeros(1, 1, dtype=torch.long, device=device)
    inside = torch.ones(1, 1, dtype=torch.bool, device=device)
    for wide, narrow, kernel, stride, padding, dilation in zip(*geometry, strict=True):
        offsets = torch.arange(kernel, device=device) * dilation - padding
        if from_narrow:
            distance = torch.arange(wide, device=device).unsqueeze(1) - offsets
            size, source, exists = narrow, distance // stride, distance % stride == 0
        else:
            source = torch.arange(narrow, device=device).unsqueeze(1) * stride + offsets
            size, exists = wide, torch.ones_like(source, dtype=torch.bool)
        exists &= (source >= 0) & (source < size)
        table = (table[:, None, :, None] * size + source[:, None]).flatten(2).flatten(0, 1)
        inside = (inside[:, None, :, None] & exists[:, None]).flatten(2).flatten(0, 1)
    return table.where(inside, math.prod(geometry.narrow if from_narrow else geometry.wide))

"""A gain and a shift per channel: the learned part of every normalisation layer."""

import math
from collections.abc import Sequence

from torch import Tensor

from o2grad.linalg import seed_minor
from o2grad.operations.layer import BIAS, INPUT, Grid, Layer
from o2grad.operations.operation import Seeded, Shape, add


class Scale(Layer):
    """``input * weight + bias``, where both span the axes ``start:stop`` of the output."""

    def __init__(self, output_shape: Shape, start: int, stop: int, operand_shape: Shape) -> None:
        items, positions = math.prod(output_shape[:start]), math.prod(output_shape[stop:])
        self.grid = Grid(items, positions, math.prod(output_shape[start:stop]), 1, 1)
        self.independent_parts, self.output_shape = items, output_shape
        self.weight_shape = self.bias_shape = operand_shape
        self._spread = (*[1] * start, *output_shape[start:stop], *[1] * len(output_shape[stop:]))

    def forward(self, input: Tensor, weight: Tensor) -> Tensor:
        return input * weight.reshape(len(weight), *self._spread)

    def pull_input(self, cotangent: Tensor, weight: Tensor) -> Tensor:
        return self.forward(cotangent, weight)

    def to_grid(self, seeded: Tensor) -> Tensor:
        items, positions, groups, _, _ = self.grid
        return seed_minor.reshape(seeded, (items, groups, positions, 1)).transpose(2, 3)

    def from_grid(self, seeded: Tensor) -> Tensor:
        return seed_minor.reshape(seeded.transpose(2, 3), self.output_shape)

    def arrange(self, weight: Tensor) -> Tensor:
        return weight.reshape(len(weight), -1, 1, 1, 1)


class Shift(Scale):
    """``input + bias``: a scale whose weight is one."""

    def push(self, tangents: Seeded) -> Seeded:
        return [add(tangents[INPUT], super().push([None, None, tangents[BIAS]])[0])]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        return [
            cotangents[0],
            *super().pull(cotangents, tangents, [False, False, wanted[BIAS]])[1:],
        ]

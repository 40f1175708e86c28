"""Pooling, which is linear once the maxima are known."""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from o2grad.linalg.seed_minor import is_seed_minor, seeds_first, seeds_last
from o2grad.operations.node_view import Instruction, NodeView, Unsuited
from o2grad.operations.operation import LinearMap, Shape
from o2grad.tuning import tuning


class MaxPool(LinearMap):
    """Picks the entries at PyTorch's pooling `indices` from images of the shape `before`."""

    keeps_channels = True

    def __init__(self, indices: Tensor, before: Shape) -> None:
        self._before, self._after = before, indices.shape
        self.independent_parts = before[0]
        self._indices = indices.flatten(2).unsqueeze(1)

    def forward(self, tangent: Tensor) -> Tensor:
        if is_seed_minor(tangent):
            found = _pixels(tangent).reshape(-1, len(tangent)).index_select(0, self._maxima)
            return _images(found, self._after)
        indices = self._indices.expand(-1, len(tangent), -1, -1)
        found = tangent.transpose(0, 1).flatten(3).gather(3, indices)
        return found.unflatten(3, self._after[2:]).transpose(0, 1)

    def transpose(self, cotangent: Tensor) -> Tensor:
        if is_seed_minor(cotangent):
            pixels = _pixels(cotangent).reshape(-1, len(cotangent))
            result = pixels.new_zeros(math.prod(self._before), len(cotangent))
            return _images(result.index_put_((self._maxima,), pixels, self._overlaps), self._before)
        values = cotangent.transpose(0, 1).flatten(3)
        result = values.new_zeros(*values.shape[:3], math.prod(self._before[2:]))
        result.scatter_add_(3, self._indices.expand_as(values), values)
        return result.unflatten(3, self._before[2:]).transpose(0, 1)

    @cached_property
    def _maxima(self) -> Tensor:
        """For each output entry, the input entry that it picks, both numbered as in `_pixels`."""
        places = torch.arange(math.prod(self._before), device=self._indices.device)
        by_channel = places.view(self._before[0], -1, self._before[1]).mT
        return by_channel.gather(2, self._indices[:, 0]).mT.flatten()

    @cached_property
    def _overlaps(self) -> bool:
        """Whether some entry is the maximum of several windows."""
        return int(self._maxima.bincount().max()) > 1


class Separable(LinearMap):
    """Average pooling, as a matrix ``before × after`` for the height and one for the width."""

    keeps_channels = True

    def __init__(self, images: int, height: Tensor, width: Tensor) -> None:
        self.independent_parts, self._height, self._width = images, height, width

    def forward(self, tangent: Tensor) -> Tensor:
        if is_seed_minor(tangent):
            return _both_sides(self._height.T, self._width.T, tangent)
        return (self._height.T @ (tangent.transpose(0, 1) @ self._width)).transpose(0, 1)

    def transpose(self, cotangent: Tensor) -> Tensor:
        if is_seed_minor(cotangent):
            return _both_sides(self._height, self._width, cotangent)
        return ((self._height @ cotangent.transpose(0, 1)) @ self._width.T).transpose(0, 1)


def _pixels(images: Tensor) -> Tensor:
    """Seeded images as ``[image, ..., channel, seed]``, which is their seed-minor order."""
    return seeds_last(images).movedim(1, -2)


def _images(pixels: Tensor, shape: Shape) -> Tensor:
    """The inverse of `_pixels`, for images of `shape`."""
    count, channels, *image = shape
    return seeds_first(pixels.view(count, *image, channels, -1).movedim(-2, 1))


def _both_sides(height: Tensor, width: Tensor, images: Tensor) -> Tensor:
    """``height @ images @ width.T`` for seed-minor images."""
    _, count, channels, old_height, old_width = images.shape
    half = torch.bmm(height.expand(count, -1, -1), _pixels(images).reshape(count, old_height, -1))
    half = half.view(count * len(height), old_width, -1)
    pixels = torch.bmm(width.expand(len(half), -1, -1), half)
    return _images(pixels, (count, channels, len(height), len(width)))


def max_pool_rule(node: NodeView, *, dimensions: int) -> list[Instruction]:
    if len(node.shape) != dimensions + 2:
        raise Unsuited
    return node.just(MaxPool(node.tensor("result1"), node.shape_of(node.inputs[0])))


def _identities(node: NodeView) -> list[Tensor]:
    """Identity matrices of the input's height and width. Pooled, they give the matrices."""
    sizes = node.shape_of(node.inputs[0])[-2:]
    if len(node.shape) != 4 or max(sizes) > tuning.pooling_matrix_side:
        raise Unsuited
    return [torch.eye(size, dtype=node.type.dtype, device=node.type.device) for size in sizes]


def average_pool_rule(node: NodeView) -> list[Instruction]:
    if node.option("divisor_override"):
        raise Unsuited
    kernel, stride, padding = map(node.option, ("kernel_size", "stride", "padding"))
    options = node.option("ceil_mode"), node.option("count_include_pad")
    matrices = [
        F.avg_pool1d(identity, kernel[end], (stride or kernel)[end], padding[end], *options)
        for end, identity in zip((0, -1), _identities(node), strict=True)
    ]
    return node.just(Separable(node.shape[0], *matrices))


def adaptive_average_pool_rule(node: NodeView) -> list[Instruction]:
    matrices = map(F.adaptive_avg_pool1d, _identities(node), node.shape[-2:])
    return node.just(Separable(node.shape[0], *matrices))

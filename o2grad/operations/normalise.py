"""Softmax, and the standardisation in layer, group, batch and RMS normalisation."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from o2grad.operations.channels import in_order_of, own_copy, suits_channels_last
from o2grad.operations.layer import saved_input
from o2grad.operations.mixing import LowRank, Mixing
from o2grad.operations.node_view import Instruction, NodeView, Unsuited
from o2grad.operations.operation import Operation, Seeded, Shape
from o2grad.operations.pointwise import Multiply
from o2grad.operations.scale import Scale


class Softmax(Mixing):
    """Softmax along `axis`, at the given output."""

    def __init__(self, probabilities: Tensor, axis: int) -> None:
        shape = tuple(probabilities.shape)
        super().__init__(shape, shape, (axis,))
        self.probabilities = probabilities

    def centre(self, tangent: Tensor) -> Tensor:
        """The tangent minus its mean under the probabilities."""
        return tangent - self.sum(tangent * self.probabilities)

    def forward(self, tangent: Tensor) -> Tensor:
        return self.centre(tangent).mul_(self.probabilities)

    def hvp(self, tangent: Tensor) -> Tensor:
        result = self.centre(tangent).mul_(self.gradient)
        return result.addcmul_(self.probabilities, self.sum(result), value=-1)

    def low_rank(self) -> tuple[LowRank, LowRank] | None:
        p, g = self.probabilities, self.gradient
        return LowRank(p, [p], [-p]), LowRank(g, [p, g], [-g, -p])


class LogSoftmax(Softmax):
    """The logarithm of the softmax along `axis`, at the given probabilities.

    It never forms ``1 - p`` for the likeliest class, where a confident net would lose all digits.
    Instead it uses that a shift of all logits changes nothing, and that their gradients sum to
    zero.
    """

    def __init__(self, probabilities: Tensor, axis: int) -> None:
        super().__init__(probabilities, axis)
        self._likeliest = probabilities.argmax(axis, keepdim=True)[None]

    def centre(self, tangent: Tensor) -> Tensor:
        return super().centre(tangent - tangent.gather(self._axes[0], self._index(tangent)))

    def forward(self, tangent: Tensor) -> Tensor:
        return self.centre(tangent)

    def transpose(self, cotangent: Tensor) -> Tensor:
        result = torch.addcmul(cotangent, self.probabilities, self.sum(cotangent), value=-1)
        axis, index = self._axes[0], self._index(result)
        return result.scatter_(axis, index, self.sum(result.scatter_(axis, index, 0)).neg_())

    def _index(self, seeded: Tensor) -> Tensor:
        return self._likeliest.expand(len(seeded), *self._likeliest.shape[1:])

    def hvp(self, tangent: Tensor) -> Tensor:
        return self.centre(tangent).mul_(self.probabilities * -self.sum(self.delta))

    def low_rank(self) -> None:
        return None


class Standardise(Mixing):
    """``y = (x - mean x) r`` along `axes` of `y`, where ``r = 1 / √(variance + eps)``.

    Its Jacobian is symmetric: ``P v = r (v - mean v - y mean(v y))``. With ``g = P δ``, its
    curvature is ``-r (mean(δ y) P ẋ + g mean(ẋ y) + y mean(ẋ g))``.
    """

    def __init__(
        self,
        shape: Shape,
        y: Tensor,
        r: Tensor,
        axes: tuple[int, ...],
        couples_samples: bool = False,
    ) -> None:
        super().__init__(shape, tuple(y.shape), axes)
        self.y, self.r, self.couples_samples = y, r, couples_samples
        self._share = r.numel() / y.numel()

    def bind(self, deltas: Seeded, wanted: Sequence[bool]) -> Seeded:
        return super().bind(self._in_own_order(deltas), wanted)

    def push(self, tangents: Seeded) -> Seeded:
        return super().push(self._in_own_order(tangents))

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        return super().pull(self._in_own_order(cotangents), self._in_own_order(tangents), wanted)

    def _in_own_order(self, given: Seeded) -> Seeded:
        """A seeded image with its channels where `y` has them."""
        if len(self._shape) != 4 or given[0] is None:
            return given
        return [in_order_of(self.y.reshape(self._shape), given[0])]

    def _mean(self, values: Tensor) -> Tensor:
        return self.sum(values).mul_(self._share)

    def forward(self, tangent: Tensor) -> Tensor:
        result = tangent - self._mean(tangent)
        return result.addcmul_(self.y, self._mean(tangent * self.y), value=-1).mul_(self.r)

    def hvp(self, tangent: Tensor) -> Tensor:
        return self._finish(tangent * self.stretch, tangent)

    def transpose_plus_hvp(self, cotangent: Tensor, tangent: Tensor) -> Tensor:
        return self._finish(torch.addcmul(cotangent, tangent, self.stretch), tangent)

    def low_rank(self) -> tuple[LowRank, LowRank]:
        y, g, r, stretch = self.y, self.gradient, self.r, self.stretch
        one, mean = torch.ones_like(r), -r * self._share
        curvatures = [mean * stretch, mean * (stretch * y + g), mean * y]
        return LowRank(r, [one, y], [mean, mean * y]), LowRank(r * stretch, [one, y, g], curvatures)

    @cached_property
    def stretch(self) -> Tensor:
        """``-r mean(δ y)``, the factor of ``P ẋ`` in the curvature."""
        return -self.r * self._mean(self.delta * self.y)

    def _finish(self, result: Tensor, tangent: Tensor) -> Tensor:
        """``P result - r (g mean(ẋ y) + y mean(ẋ g))``, written into `result`."""
        along_y = self._mean(torch.addcmul(result * self.y, tangent, self.gradient))
        result.sub_(self._mean(result)).addcmul_(self.y, along_y, value=-1)
        return result.addcmul_(self.gradient, self._mean(tangent * self.y), value=-1).mul_(self.r)


class RootMeanSquare(Mixing):
    """``y = x r`` along the last axis of `y`, where ``r = 1 / √(mean(x²) + eps)``.

    Its derivatives are those of `Standardise`, with ``P v = r (v - y mean(v y))``.
    """

    def __init__(self, shape: Shape, y: Tensor, r: Tensor) -> None:
        super().__init__(shape, tuple(y.shape), (y.ndim - 1,))
        self._y, self._r = y, r

    def _mean_with(self, tangent: Tensor, other: Tensor) -> Tensor:
        return self.sum(tangent * other).div_(self._width)

    def forward(self, tangent: Tensor) -> Tensor:
        return tangent.addcmul(self._y, self._mean_with(tangent, self._y), value=-1).mul_(self._r)

    def hvp(self, tangent: Tensor) -> Tensor:
        result = self.forward(tangent).mul_(self._mean_with(self.delta, self._y))
        result.addcmul_(self.gradient, self._mean_with(tangent, self._y))
        return result.addcmul_(self._y, self._mean_with(tangent, self.gradient)).mul_(-self._r)


def softmax_rule(node: NodeView, *, logarithmic: bool = False) -> list[Instruction]:
    if not node.shape:
        raise Unsuited
    result, axis = node.tensor("result"), node.option("dim") % len(node.shape)
    return node.just(LogSoftmax(result.exp_(), axis) if logarithmic else Softmax(result, axis))


def _affine(
    node: NodeView, first: Operation, y: Tensor, start: int, stop: int
) -> list[Instruction]:
    """The instructions for `first`, with the output `y`, and the gain and shift after it."""
    if any(slot is not None for slot in node.outputs[1:]):
        raise Unsuited  # The loss also depends on the statistics.
    source, weight, bias = (*node.inputs, None)[:3]
    has_gain = node.option("weight") is not None
    if not has_gain and bias is None:
        return [Instruction(first, (source,), node.outputs[:1])]
    shape = node.shape[start:stop]
    gain = node.tensor("weight") if has_gain else y.new_ones(shape)
    scale = Scale(node.shape, start, stop, shape, input=y.reshape(node.shape), weight=gain)
    if source is None:
        return [Instruction(scale, (None, weight, bias), node.outputs[:1])]
    middle = node.temporary(node.shape)
    return [
        Instruction(first, (source,), (middle,)),
        Instruction(scale, (middle, weight, bias), node.outputs[:1]),
    ]


def _within_samples(node: NodeView, view: Shape, start: int, stop: int) -> list[Instruction]:
    """A layer or group normalisation, whose fibres are the last axis of `view`."""
    mean, r = (node.tensor(name).reshape(*view[:-1], 1) for name in ("result1", "result2"))
    y = node.tensor("input").reshape(view).sub_(mean).mul_(r)
    return _affine(node, Standardise(node.shape, y, r, (len(view) - 1,)), y, start, stop)


def layer_norm_rule(node: NodeView) -> list[Instruction]:
    start = len(node.shape) - len(node.option("normalized_shape"))
    view = (*node.shape[:start], math.prod(node.shape[start:]))
    return _within_samples(node, view, start, len(node.shape))


def rms_norm_rule(node: NodeView) -> list[Instruction]:
    """The fused RMSNorm of CUDA. The CPU builds it from simpler operators."""
    start = len(node.shape) - len(node.option("normalized_shape"))
    r = node.tensor("result1").reshape(*node.shape[:start], 1)
    y = node.tensor("input").reshape(*node.shape[:start], -1).mul_(r)
    return _affine(node, RootMeanSquare(node.shape, y, r), y, start, len(node.shape))


def group_norm_rule(node: NodeView) -> list[Instruction]:
    groups = node.option("group")
    return _within_samples(node, (node.shape[0], groups, math.prod(node.shape[1:]) // groups), 1, 2)


def batch_norm_rule(node: NodeView, *, epsilon_name: str = "eps") -> list[Instruction]:
    """Batch normalisation. In evaluation mode its statistics are constants."""
    saved = saved_input(node)
    # Instance normalisation also arrives here, as a batch of one with more channels.
    channels_last = len(saved) > 1 and suits_channels_last(node.shape, saved)
    x = own_copy(saved, channels_last).reshape(*node.shape[:2], -1)
    training = node.option("training")
    if training:
        variance, mean = torch.var_mean(x, (0, 2), correction=0, keepdim=True)
    else:
        variance, mean = (node.tensor(f"running_{name}").view(1, -1, 1) for name in ("var", "mean"))
    r = (variance + node.option(epsilon_name)).rsqrt()
    y = x.sub_(mean).mul_(r)
    first: Operation
    if training:
        first = Standardise(node.shape, y, r, (0, 2), couples_samples=len(x) > 1)
    else:
        first = Multiply([r.view(-1, *[1] * (len(node.shape) - 2))], [node.shape], node.shape)
    return _affine(node, first, y, 1, 2)

"""Repairs of the normalisations, whose fused derivatives take saved statistics for constants."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from o2grad.graph.walk import Edge
from o2grad.internals import Node, saved
from o2grad.repairs.repair import Repair, blank, of_saved

WEIGHT_NORM = "WeightNormInterfaceBackward0"


class Normaliser(NamedTuple):
    """A normalisation in simple operations.

    It standardises along `axes`. The gain and the shift broadcast once they have `shape`.
    """

    axes: tuple[int, ...]
    shape: tuple[int, ...]
    epsilon: float | Tensor

    @staticmethod
    def over_features(shape: Sequence[int], epsilon: float | Tensor) -> "Normaliser":
        return Normaliser(tuple(range(-len(shape), 0)), tuple(shape), epsilon)

    @staticmethod
    def per_channel(x: Tensor, epsilon: float, *, pooled: bool = True) -> "Normaliser":
        """BatchNorm if the samples are `pooled`, and else InstanceNorm."""
        positions = tuple(range(2, x.ndim))
        shape = (x.shape[1], *[1] * len(positions))
        return Normaliser((0, *positions) if pooled else positions, shape, epsilon)

    def forward(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        y = self._times(self._standardise(x)[0], weight)
        return y if bias is None else y + bias.view(self.shape)

    def backward(self, delta: Tensor, x: Tensor, weight: Tensor | None) -> list[Tensor]:
        """The gradients by the input, the gain and the shift."""
        y, reciprocal = self._standardise(x)
        inner = self._times(delta, weight)
        by_input = reciprocal * (inner - self._mean(inner) - y * self._mean(inner * y))
        sums = [(delta * y).sum_to_size(self.shape), delta.sum_to_size(self.shape)]
        return [by_input, *sums]

    def variance(self, x: Tensor) -> Tensor:
        return self._mean((x - self._mean(x)).square())

    def _standardise(self, x: Tensor) -> tuple[Tensor, Tensor]:
        centred = x - self._mean(x)
        reciprocal = (self._mean(centred.square()) + self.epsilon).rsqrt()
        return centred * reciprocal, reciprocal

    def _times(self, values: Tensor, weight: Tensor | None) -> Tensor:
        return values if weight is None else values * weight.view(self.shape)

    def _mean(self, values: Tensor) -> Tensor:
        return values.mean(self.axes, keepdim=True)


def _of_layer_norm(node: Node, x: Tensor, reciprocal: Tensor) -> Normaliser:
    """The node does not save its epsilon, so that is solved for from the `reciprocal` deviation."""
    bare = Normaliser.over_features(saved(node, "normalized_shape"), 0)
    variance = bare.variance(x.detach())
    return bare._replace(epsilon=reciprocal.detach().view_as(variance) ** -2 - variance)


def layer_norm(node: Node) -> Repair:
    normaliser = _of_layer_norm(node, saved(node, "input"), saved(node, "result2"))
    return of_saved(node, normaliser.forward, "input", "weight", "bias")


def layer_norm_backward(node: Node) -> Repair:
    """The node that the gradient of a LayerNorm leaves under `create_graph`."""
    values = [saved(node, name) for name in ("grad_out", "input", "weight")]
    normaliser = _of_layer_norm(node, values[1], saved(node, "rstd"))
    delta, x, _, _, weight, _ = node.next_functions
    return Repair(normaliser.backward, values, [delta, x, weight])


def batch_norm(epsilon_name: str, node: Node) -> Repair | None:
    if not saved(node, "training"):
        return None
    x = saved(node, "input")
    normaliser = Normaliser.per_channel(x, saved(node, epsilon_name))
    values = [x, saved(node, "weight"), blank(node, x.shape[1:2])]
    return Repair(normaliser.forward, values, node.next_functions)


def batch_norm_backward(node: Node) -> Repair | None:
    """The node that the gradient of a BatchNorm leaves under `create_graph`."""
    if not saved(node, "train"):
        return None
    values = [saved(node, name) for name in ("grad_out", "input", "weight")]
    return _batch_norm_backward(values, saved(node, "eps"), node.next_functions)


def cudnn_batch_norm_backward(node: Node) -> Repair:
    """`batch_norm_backward` for cuDNN and MIOpen, whose kernels take the input first."""
    values = [saved(node, name) for name in ("grad_output", "input", "weight")]
    x, delta, weight, *_ = node.next_functions
    return _batch_norm_backward(values, saved(node, "epsilon"), [delta, x, weight])


def _batch_norm_backward(values: list[Tensor], epsilon: float, edges: Sequence[Edge]) -> Repair:
    normaliser = Normaliser.per_channel(values[1], epsilon)

    def backward(delta: Tensor, x: Tensor, weight: Tensor | None) -> list[Tensor]:
        by_input, by_gain, by_shift = normaliser.backward(delta, x, weight)
        return [by_input, by_gain.flatten(), by_shift.flatten()]

    return Repair(backward, values, edges)


def plain_weight_norm(direction: Tensor, length: Tensor) -> Tensor:
    return direction * (length * direction.square().sum_to_size(length.shape).rsqrt())


def weight_norm(node: Node) -> Repair:
    return of_saved(node, plain_weight_norm, "v", "g")

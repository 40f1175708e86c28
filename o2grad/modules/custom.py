"""The base class with which users put a layer of their own on the fast path."""

from typing import Any

import torch
from torch import Tensor


class O2Module:
    """Declares that a layer computes ``fold(unfold(input) @ weight().T + bias())``.

    Every layer is exact without a declaration; this one makes its Hessian fast. Subclass it,
    override what differs from `nn.Linear`, and pass ``custom_layers={MyLayer: MySubclass}`` to
    `O2Model`. The layer's own `forward` still does the training. A read checks the declaration
    against the output that the layer gave, and raises an `O2Error` if they differ.

    Args:
        layer: The module that is described. It maps its first tensor argument to one tensor.

    Attributes:
        layer: That module.

    Example:
        >>> class Transposed(O2Module):  # For a layer that computes input @ layer.kernel.
        ...     def weight(self):
        ...         return self.layer.kernel.T
    """

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def weight(self) -> Tensor:
        """The weight as outputs × inputs, by default ``layer.weight``.

        It must be a parameter, or a view of one.
        """
        weight: Tensor = self.layer.weight
        return weight

    def bias(self) -> Tensor | None:
        """The bias with one entry per output, or `None`. By default ``layer.bias``, if any."""
        return getattr(self.layer, "bias", None)

    def unfold(self, input: Tensor) -> Tensor:
        """The vectors that the weight multiplies, along the last axis. By default `input` itself.

        Args:
            input: The layer's first tensor argument.
        """
        return input

    def fold(self, rows: Tensor, shape: torch.Size) -> Tensor:
        """The products, arranged as the layer's output. By default they are only reshaped.

        Args:
            rows: ``unfold(input) @ weight().T + bias()``, with the outputs along the last axis.
            shape: The shape of the layer's output.
        """
        return rows.reshape(shape)

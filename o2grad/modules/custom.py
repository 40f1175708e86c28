"""The base class with which users put a layer of their own on the fast path."""

from typing import Any

import torch
from torch import Tensor


class O2Module:
    """Declares that a layer computes ``fold(unfold(input) @ weight().T + bias())``.

    Subclass it, override what differs from `nn.Linear`, and pass
    ``custom_layers={MyLayer: MySubclass}`` to `O2Model`. The layer's own `forward` still does
    the training. A read checks the declaration against the output that the layer gave.
    """

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def weight(self) -> Tensor:
        """The weight as ``outputs × inputs``: a parameter, or a view of one."""
        weight: Tensor = self.layer.weight
        return weight

    def bias(self) -> Tensor | None:
        """The bias with one entry per output, if there is one."""
        return getattr(self.layer, "bias", None)

    def unfold(self, input: Tensor) -> Tensor:
        """The vectors that the weight multiplies, along the last axis."""
        return input

    def fold(self, rows: Tensor, shape: torch.Size) -> Tensor:
        """Arrange the products, whose last axis is the outputs, as the layer does in `shape`."""
        return rows.reshape(shape)

"""A table lookup, which is a linear layer on one-hot patches."""

import torch
from torch import Tensor

from o2grad.linalg.contract import BatchLayout
from o2grad.operations.layer import Grid, Layer
from o2grad.operations.node_view import Instruction, NodeView
from o2grad.operations.operation import Shape


class Embedding(Layer):
    """A lookup of `indices`, kept as `input`. The `padding` row is constant, as in training."""

    def __init__(self, indices: Tensor, weight_shape: Shape, padding: int) -> None:
        entries, channels = weight_shape
        super().__init__(
            Grid(indices.numel(), 1, 1, channels, entries),
            output_shape=(*indices.shape, channels),
            weight_shape=weight_shape,
            bias_shape=(channels,),
            input=indices.flatten().long(),
        )
        self.independent_parts = self.grid.items
        self._learns = (self.input != padding).unsqueeze(1)
        """``[item, 1]``: whether the index is not that of the padding."""

    def forward(self, input: Tensor, weight: Tensor) -> Tensor:
        found = weight.transpose(0, 1).index_select(0, self.input) * self._learns.unsqueeze(1)
        return self.from_grid(found.transpose(0, 1))

    def pull_input(self, cotangent: Tensor, weight: Tensor) -> Tensor:
        raise AssertionError("indices have no gradient")

    def pull_weight(self, output: Tensor | None, input: Tensor | None) -> Tensor | None:
        """Add straight into the table's own shape, which spares a copy of a large vocabulary."""
        assert output is not None
        values = output.reshape(len(output), self.grid.items, self.grid.channels) * self._learns
        return values.new_zeros(len(output), *self.weight_shape).index_add_(1, self.input, values)

    def to_grid(self, seeded: Tensor) -> Tensor:
        return seeded.reshape(-1, self.grid.items, 1, 1, self.grid.channels)

    def from_grid(self, seeded: Tensor) -> Tensor:
        return seeded.reshape(-1, *self.output_shape)

    def arrange(self, weight: Tensor) -> Tensor:
        return weight.mT[:, None, :, :, None]

    def unfold(self, columns: slice) -> Tensor:
        entries = torch.arange(columns.start, columns.stop, device=self.input.device)
        hits = (self.input.unsqueeze(1) == entries) & self._learns
        return hits.to(self.delta.dtype)[:, None, None]

    def spanning_count(self) -> int:
        return len(self.input.unique())

    def spanning_patches(self) -> Tensor:
        used = self.input.unique().unsqueeze(1)
        return self.delta.new_zeros(len(used), self.grid.fan_in).scatter_(1, used, 1)

    def output_term(self, seeded: Tensor, samples: BatchLayout) -> Tensor:
        seeds, channels, entries = len(seeded), seeded.shape[-1], self.grid.fan_in
        owners = torch.arange(samples.number, device=seeded.device).view(1, -1, 1).expand(samples)
        values = seeded[:, :, 0, 0].transpose(0, 1) * self._learns.unsqueeze(1)
        # The patches are one-hot, so the product adds each item to the entry that it looked up.
        table = seeded.new_zeros(samples.number * entries, seeds, channels)
        table.index_add_(0, owners.flatten() * entries + self.input, values)
        return table.view(samples.number, 1, entries, seeds, channels).permute(0, 1, 3, 4, 2)


def embedding_rule(node: NodeView) -> list[Instruction]:
    (weight,) = node.inputs
    layer = Embedding(node.tensor("indices"), node.shape_of(weight), node.option("padding_idx"))
    return [Instruction(layer, (None, weight, None), node.outputs)]

"""What linear layers, convolutions, embeddings and gains share.

Each computes ``z[item, position, g, o] = Σ_k W[g, o, k] a[item, position, g, k] + b[g, o]``, for
groups `g` and output channels `o`. An *item* is one entry of the call's flattened leading axes: a
sample, say, or a token. A *position* is a pixel of the output. The *patches* `a` are the input,
unfolded for a convolution and one-hot for an embedding.

A seeded value in *grid form* is ``[seed, item, position, group, channel]``.
"""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad.linalg.contract import BatchLayout, contract, contract_left, total
from o2grad.linalg.seed_minor import seeds_first
from o2grad.operations.channels import in_order_of
from o2grad.operations.node_view import NodeView, Slot, Unsuited
from o2grad.operations.operation import Operation, Seeded, Shape, add

INPUT, WEIGHT, BIAS = range(3)

Operand = tuple[Slot | None, str]
"""The slot of a node's input, and the name under which the node saves that input's value."""


class Grid(NamedTuple):
    """The sizes of a layer call's axes. The weight is ``groups × channels × fan_in``."""

    items: int
    positions: int
    groups: int
    channels: int
    fan_in: int


class Layer(Operation):
    """A map that is linear in its input and in its weight, plus a bias per output channel.

    Its inputs are ``(INPUT, WEIGHT, BIAS)``. The value of `input` is needed only if the weight
    varies, and that of `weight` only if the input does. `delta` is for layers that are made after
    the tape, which `bind` never reaches. A layer that is never pulled passes an empty `delta`,
    which gives its dtype and device.
    """

    curved = True

    def __init__(
        self,
        grid: Grid,
        *,
        output_shape: Shape,
        weight_shape: Shape,
        bias_shape: Shape,
        input: Tensor | None = None,
        weight: Tensor | None = None,
        delta: Tensor | None = None,
    ) -> None:
        self.grid, self.output_shape = grid, output_shape
        self.weight_shape, self.bias_shape = weight_shape, bias_shape
        self._input, self._weight, self._delta = input, weight, delta

    @property
    def input(self) -> Tensor:
        assert self._input is not None
        return self._input

    @property
    def weight(self) -> Tensor:
        assert self._weight is not None
        return self._weight

    @property
    def delta(self) -> Tensor:
        """The loss's gradient by the output, with one seed."""
        assert self._delta is not None
        return self._delta

    @abstractmethod
    def forward(self, input: Tensor, weight: Tensor) -> Tensor:
        """The output without its bias. Both arguments are seeded, one of them with one seed.

        The result shares no memory with them.
        """

    @abstractmethod
    def pull_input(self, cotangent: Tensor, weight: Tensor) -> Tensor:
        """The transpose of `forward` by its input, with arguments seeded as there."""

    @abstractmethod
    def to_grid(self, seeded: Tensor) -> Tensor:
        """A seeded output or input in grid form."""

    @abstractmethod
    def from_grid(self, seeded: Tensor) -> Tensor:
        """The inverse of `to_grid`, for an output."""

    @abstractmethod
    def arrange(self, weight: Tensor) -> Tensor:
        """A seeded weight as ``[seed, group, channel, ·, ·]``; the last two axes span `fan_in`."""

    def zero_grid(self, seeds: int, seeds_innermost: bool = False) -> Tensor:
        """A seeded output of zeros in grid form: seed-minor, or with the seeds in each item."""
        items, positions, groups, channels, _ = self.grid
        if seeds_innermost:
            return seeds_first(self.delta.new_zeros(items, positions, groups, channels, seeds))
        zeros = self.delta.new_zeros(items, seeds, groups, channels, positions)
        return zeros.permute(1, 0, 4, 2, 3)

    def unfold(self, columns: slice) -> Tensor:
        """Some `columns` `k` of the patches ``a[item, position, group, k]``."""
        return self.to_grid(self.input[None])[0, ..., columns]

    @cached_property
    def patches(self) -> Tensor:
        """All columns of the patches, kept until `drop_patches`."""
        return self.unfold(slice(0, self.grid.fan_in))

    def some_patches(self, columns: slice) -> Tensor:
        """`unfold`, which takes them from `patches` while those are kept."""
        return self.patches[..., columns] if "patches" in vars(self) else self.unfold(columns)

    def spanning_count(self) -> int:
        """The number of `spanning_patches`."""
        return self.grid.items * self.grid.positions

    def spanning_patches(self) -> Tensor:
        """Rows whose span holds all the patches of a layer with one group."""
        return self.unfold(slice(0, self.grid.fan_in)).flatten(0, 2)

    def drop_patches(self) -> None:
        """Free the cached patches, which can be many times larger than the input."""
        vars(self).pop("patches", None)

    def output_term(self, seeded: Tensor, samples: BatchLayout) -> Tensor:
        """``δ̇ aᵀ`` as ``[sample, group, seed, channel, k]``, from ``δ̇`` in grid form."""
        return contract(seeded, self.patches, samples)

    def input_term(self, seeded: Tensor, samples: BatchLayout, channels: slice) -> Tensor:
        """``δ ȧᵀ`` likewise, from ``ẋ`` in grid form. The last axis may be split in two."""
        return contract_left(self.to_grid(self.delta)[0, ..., channels], seeded, samples)

    def weight_cotangent(
        self, output: Tensor | None, input: Tensor | None, samples: BatchLayout, channels: slice
    ) -> Tensor | None:
        """``δ̇ aᵀ + δ ȧᵀ`` for some output `channels`, as ``[sample, group, seed, channel, k]``.

        That is the change of each sample's gradient by the weight. `output` is ``δ̇`` and `input`
        is ``ẋ``, both in grid form.
        """
        first = None if output is None else self.output_term(output[..., channels], samples)
        if input is None:
            return first
        second = self.input_term(input, samples, channels)
        if first is None:
            return second.flatten(4)
        first.unflatten(4, second.shape[4:]).add_(second)
        return first

    def bind(self, deltas: Seeded, wanted: Sequence[bool]) -> Seeded:
        (self._delta,) = deltas
        return super().bind(deltas, wanted)

    def push(self, tangents: Seeded) -> Seeded:
        input, weight, bias = tangents
        output = None if input is None else self.forward(input, self.weight[None])
        if weight is not None:
            output = _add_into(output, self.forward(self.input[None], weight))
        if bias is not None:
            items, positions, groups, channels, _ = self.grid
            spread = bias.reshape(-1, 1, 1, groups, channels).expand(-1, items, positions, -1, -1)
            output = _add_into(output, self.from_grid(spread))
        return [output]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        (output,), (input, weight, _) = cotangents, tangents
        results: list[Tensor | None] = [None, None, None]
        if wanted[INPUT]:
            results[INPUT] = _add_into(
                None if output is None else self.pull_input(output, self.weight[None]),
                None if weight is None else self.pull_input(self.delta, weight),
            )
        if wanted[WEIGHT]:
            results[WEIGHT] = self.pull_weight(output, input)
        if wanted[BIAS] and output is not None:
            summed = total(self.to_grid(output), BatchLayout.single(self.grid.items))
            results[BIAS] = summed[0].transpose(0, 1).reshape(-1, *self.bias_shape)
        return results

    def pull_weight(self, output: Tensor | None, input: Tensor | None) -> Tensor | None:
        """The weight's cotangent in the weight's own shape, from ``δ̇`` and ``ẋ`` in theirs."""
        cotangent = self.weight_cotangent(
            None if output is None else self.to_grid(output),
            None if input is None else self.to_grid(input),
            BatchLayout.single(self.grid.items),
            slice(None),
        )
        if cotangent is None:
            return None
        weight = cotangent.new_empty(cotangent.shape[2], *self.weight_shape)
        arranged = self.arrange(weight)
        arranged.copy_(cotangent[0].transpose(0, 1).reshape(arranged.shape))
        return weight


def _add_into(fresh: Tensor | None, term: Tensor | None) -> Tensor | None:
    """The sum, written into `fresh`, which nothing else may refer to."""
    if fresh is None or term is None:
        return add(fresh, term)
    return fresh.add_(in_order_of(fresh, term) if fresh.ndim == 5 else term)


def saved_input(node: NodeView) -> Tensor:
    """The input that a node saved, not yet copied, for a rule that copies it into another order."""
    value: Tensor = node.option("input").detach()
    if value.layout != torch.strided:
        raise Unsuited
    return value.to(node.type.device, node.type.dtype)


def saved_operands(
    node: NodeView, input: Operand, weight: Operand
) -> tuple[Tensor | None, Tensor | None]:
    """Copies of a layer's input and weight. Autograd saves each only if the other one varies."""
    (input_slot, input_name), (weight_slot, weight_name) = input, weight
    return (
        None if weight_slot is None else node.tensor(input_name).contiguous(),
        None if input_slot is None else node.tensor(weight_name),
    )

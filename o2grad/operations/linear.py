"""Matrix products: those of `nn.Linear`, and both of attention's."""

from functools import cached_property, reduce

import torch
from torch import Tensor

from o2grad.linalg import kernels
from o2grad.linalg.contract import BatchLayout
from o2grad.linalg.seed_minor import is_seed_minor, seeds_first, seeds_last
from o2grad.operations.layer import Grid, Layer, Operand, saved_operands
from o2grad.operations.node_view import Instruction, NodeView, Slot, Unsuited
from o2grad.operations.operation import Shape
from o2grad.operations.pointwise import WeightedSum


class Linear(Layer):
    """``input @ weight``, or ``weight @ input`` if `flipped`. `bmm`'s batch axis is the groups."""

    def __init__(
        self,
        output_shape: Shape,
        fan_in: int,
        input: Tensor | None,
        weight: Tensor | None,
        *,
        flipped: bool = False,
        delta: Tensor | None = None,
    ) -> None:
        *batch, items, channels = output_shape
        if flipped:
            items, channels = channels, items
        super().__init__(
            Grid(items, 1, batch[0] if batch else 1, channels, fan_in),
            output_shape=output_shape,
            weight_shape=(*batch, channels, fan_in) if flipped else (*batch, fan_in, channels),
            bias_shape=(channels,),
            input=input,
            weight=weight,
            delta=delta,
        )
        self.flipped = flipped
        self.is_plain = not (batch or flipped)
        """Whether it is ``[item, fan_in] @ [fan_in, channel]``, which takes far fewer calls."""
        self.independent_parts = items if self.is_plain else 1
        self.extra_flops = 2 * items * self.grid.groups * channels * fan_in

    def forward(self, input: Tensor, weight: Tensor) -> Tensor:
        if self.is_plain and input.shape[0] > 1:
            return _times_matrix(input, weight[0])
        return self._restore(seeded_product(self._matrices(input), self._matrices(weight)))

    def pull_input(self, cotangent: Tensor, weight: Tensor) -> Tensor:
        if self.is_plain and cotangent.shape[0] > 1:
            return _times_matrix(cotangent, weight[0].T)
        if self.is_plain and weight.shape[0] == 1:
            return kernels.mm(cotangent[0], weight[0].T)[None]
        return self._restore(seeded_product(self._matrices(cotangent), self._matrices(weight).mT))

    def pull_weight(self, output: Tensor | None, input: Tensor | None) -> Tensor | None:
        few = 2 * self.grid.items <= min(self.grid.channels, self.grid.fan_in)
        if few and output is not None and input is not None and len(output) == 1:
            # The result is the largest tensor: write it once, in the weight's memory order.
            a = self._matrices(torch.cat([self.input[None], input])).transpose(0, 1).flatten(1, 2)
            b = self._matrices(torch.cat([output, self.delta])).transpose(0, 1).flatten(1, 2)
            if self._matrices(self.weight[None]).stride(2) == 1:
                return self._restore(kernels.bmm(b.mT, a).mT[None])
            return self._restore(kernels.bmm(a.mT, b)[None])
        if self.is_plain and input is None and output is not None and output.shape[0] == 1:
            return kernels.mm(self.input.T, output[0])[None]
        pairs = [] if output is None else [(self.input[None], output)]
        pairs += [] if input is None else [(input, self.delta)]
        terms = [seeded_product(self._matrices(a).mT, self._matrices(b)) for a, b in pairs]
        return self._restore(reduce(Tensor.add_, terms)) if terms else None

    def to_grid(self, seeded: Tensor) -> Tensor:
        if self.is_plain:
            return seeded[:, :, None, None]
        return self._matrices(seeded).transpose(1, 2).unsqueeze(2)

    def from_grid(self, seeded: Tensor) -> Tensor:
        return self._restore(seeded.squeeze(2).transpose(1, 2))

    def arrange(self, weight: Tensor) -> Tensor:
        return self._matrices(weight).mT.unsqueeze(-1)

    def weight_cotangent(
        self, output: Tensor | None, input: Tensor | None, samples: BatchLayout, channels: slice
    ) -> Tensor | None:
        if output is None or input is None or samples.number < self.grid.items:
            return super().weight_cotangent(output, input, samples, channels)
        # With one item per sample the terms are outer products, so the second needs no temporary.
        delta, patches = self._outer_factors
        if channels.indices(self.grid.channels)[:2] != (0, self.grid.channels):
            output, delta = output[..., channels], delta[:, :, :, channels]
        first = output.permute(1, 3, 0, 4, 2).contiguous() * patches
        return first.addcmul_(delta, input.permute(1, 3, 0, 2, 4))

    @cached_property
    def _outer_factors(self) -> tuple[Tensor, Tensor]:
        """``δ`` as ``[item, group, 1, channel, 1]``, and `a` as ``[item, group, 1, 1, k]``."""
        delta, patches = self.to_grid(self.delta), self.to_grid(self.input[None])
        return delta.permute(1, 3, 0, 4, 2), patches.permute(1, 3, 0, 2, 4)

    def write_outer_products(
        self, output: Tensor | None, input: Tensor | None, out: Tensor
    ) -> None:
        """``δ̇ aᵀ + δ ȧᵀ`` for each item of a plain call. All three are ``[·, seed, item]``."""
        delta, patches = self._transposed_factors
        out = out.view(delta.shape[0], -1, *out.shape[1:])
        if output is None:
            out.zero_()
        else:
            torch.mul(output.unsqueeze(1), patches, out=out)
        if input is not None:
            out.addcmul_(delta, input)

    @cached_property
    def _transposed_factors(self) -> tuple[Tensor, Tensor]:
        """``δ`` as ``[channel, 1, 1, item]``, and `a` as ``[k, 1, item]``."""
        return self.delta[0].T.contiguous()[:, None, None], self.input.T.contiguous()[:, None]

    def _matrices(self, seeded: Tensor) -> Tensor:
        """An operand as ``[seed, group, ·, ·]``, oriented so that the weight is on the right."""
        if len(self.output_shape) == 2:
            seeded = seeded.unsqueeze(1)
        return seeded.mT if self.flipped else seeded

    def _restore(self, matrices: Tensor) -> Tensor:
        """The inverse of `_matrices`."""
        if self.flipped:
            matrices = matrices.mT
        return matrices.squeeze(1) if len(self.output_shape) == 2 else matrices


def _times_matrix(seeded: Tensor, matrix: Tensor) -> Tensor:
    """`seeded_product` for ``[seed, row, inner]`` and one plain matrix."""
    seeds, rows, inner = seeded.shape
    if not is_seed_minor(seeded):
        tall = seeded.transpose(0, 1).reshape(rows * seeds, inner)
        return kernels.mm(tall, matrix).view(rows, seeds, -1).transpose(0, 1)
    if seeded.stride(2) > seeded.stride(1):
        wide = seeded.permute(2, 1, 0).reshape(inner, rows * seeds)
        return kernels.mm(matrix.T, wide).view(-1, rows, seeds).permute(2, 1, 0)
    return torch.bmm(matrix.T.expand(rows, -1, -1), seeded.permute(1, 2, 0)).permute(2, 0, 1)


def seeded_product(left: Tensor, right: Tensor) -> Tensor:
    """``left @ right`` for two ``[seed, group, ·, ·]``, of which one has a single seed.

    The other's seeds are folded into its matrices, so that each group takes one large product.
    """
    if is_seed_minor(right):
        seeds, groups, inner, columns = right.shape
        wide = seeds_last(right).reshape(groups, inner, columns * seeds)
        return seeds_first(kernels.bmm(left[0], wide).view(groups, -1, columns, seeds))
    if is_seed_minor(left):
        seeds, groups, rows, inner = left.shape
        if left.stride(3) > left.stride(2):
            return seeded_product(right.mT, left.mT).mT
        each = right[0].mT.contiguous().unsqueeze(1).expand(-1, rows, -1, -1).flatten(0, 1)
        product = torch.bmm(each, seeds_last(left).reshape(groups * rows, inner, seeds))
        return seeds_first(product.view(groups, rows, -1, seeds))
    if len(right) > 1:
        seeds, groups, inner, columns = right.shape
        wide = right.permute(1, 2, 0, 3).reshape(groups, inner, seeds * columns)
        return kernels.bmm(left[0], wide).unflatten(2, (seeds, columns)).permute(2, 0, 1, 3)
    seeds, groups, rows, inner = left.shape
    tall = left.permute(1, 2, 0, 3).reshape(groups, rows * seeds, inner)
    return kernels.bmm(tall, right[0]).unflatten(1, (rows, seeds)).permute(2, 0, 1, 3)


def _matmul(node: NodeView, left: Operand, right: Operand, bias: Slot | None = None) -> Instruction:
    """The layer call for ``left @ right + bias``. A parameter on the left makes it flipped."""
    fan_in = 1
    if left[0] is not None:
        fan_in = node.shape_of(left[0])[-1]
    elif right[0] is not None:
        fan_in = node.shape_of(right[0])[-2]
    flipped = node.is_parameter(left[0]) and not node.is_parameter(right[0]) and bias is None
    input, weight = (right, left) if flipped else (left, right)
    layer = Linear(node.shape, fan_in, *saved_operands(node, input, weight), flipped=flipped)
    return Instruction(layer, (input[0], weight[0], bias), node.outputs)


def matmul_rule(node: NodeView) -> list[Instruction]:
    """`mm` and `bmm`."""
    return [_matmul(node, (node.inputs[0], "self"), (node.inputs[1], "mat2"))]


def addmm_rule(node: NodeView, *, prefix: str) -> list[Instruction]:
    """`addmm` and `baddbmm`, which save their factors as `prefix` with 1 and 2 appended."""
    shift, *slots = node.inputs
    left, right = (slots[0], prefix + "1"), (slots[1], prefix + "2")
    alpha, beta = node.option("alpha"), node.option("beta")
    is_bias = len(node.shape) == 2 and shift is not None and beta == 1
    if alpha == 1 and (shift is None or (is_bias and node.shape_of(shift) == node.shape[1:])):
        return [_matmul(node, left, right, shift)]
    if slots == [None, None]:
        raise Unsuited
    middle = node.temporary(node.shape)
    shapes = [node.shape, None if shift is None else node.shape_of(shift)]
    return [
        _matmul(node, left, right)._replace(outputs=(middle,)),
        Instruction(WeightedSum([alpha, beta], shapes, node.shape), (middle, shift), node.outputs),
    ]

"""A layer call whose weight moves only within the span of the call's patches."""

from collections.abc import Sequence

from torch import Tensor

from o2grad.linalg import kernels
from o2grad.operations.layer import BIAS, INPUT, WEIGHT, Layer
from o2grad.operations.operation import Seeded, add


class Projected(Layer):
    """`whole`, with the weight ``C Aᵀ`` and `C` as its parameter. `A` is ``fan_in × n``.

    It stands in only where the weight meets no tangent of the input.
    """

    curved = False

    def __init__(self, whole: Layer, basis: Tensor) -> None:
        self._whole = whole
        self.grid = whole.grid._replace(fan_in=basis.shape[1])
        self.input = whole.unfold(slice(0, len(basis))) @ basis.to(whole.delta)
        self.delta, self.output_shape, self.independent_parts = (
            whole.delta,
            whole.output_shape,
            whole.independent_parts,
        )
        self.weight_shape = (self.grid.channels, self.grid.fan_in)

    def forward(self, input: Tensor, weight: Tensor) -> Tensor:
        product = kernels.bmm(input.flatten(1, 3), weight.flatten(0, 1).T[None])
        return self.from_grid(product.view(*self.grid[:3], len(weight), -1).movedim(3, 0))

    def pull_input(self, cotangent: Tensor, weight: Tensor) -> Tensor:
        raise AssertionError("the whole layer pulls to the input")

    def to_grid(self, seeded: Tensor) -> Tensor:
        return self._whole.to_grid(seeded)

    def from_grid(self, seeded: Tensor) -> Tensor:
        return self._whole.from_grid(seeded)

    def arrange(self, weight: Tensor) -> Tensor:
        return weight[:, None, :, :, None]

    def unfold(self, columns: slice) -> Tensor:
        return self.input[..., columns]

    def push(self, tangents: Seeded) -> Seeded:
        input, weight, bias = tangents
        (output,) = self._whole.push([input, None, bias])
        return [add(output, None if weight is None else self.forward(self.input[None], weight))]

    def pull(self, cotangents: Seeded, tangents: Seeded, wanted: Sequence[bool]) -> Seeded:
        others = self._whole.pull(cotangents, [None] * 3, [wanted[INPUT], False, wanted[BIAS]])
        weight = self.pull_weight(cotangents[0], None) if wanted[WEIGHT] else None
        return [others[INPUT], weight, others[BIAS]]

"""The tape: a loss as a list of operations that own every value they need. `builder` makes one."""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from o2grad.errors import NotFiniteError
from o2grad.internals import ValueType
from o2grad.linalg.tiles import length
from o2grad.operations.layer import Layer
from o2grad.operations.node_view import Instruction, Slot
from o2grad.operations.operation import Shape


class ParameterSlice(NamedTuple):
    """The entries of one parameter that a layer call uses, as a strided view of its flat form.

    The four axes are ``[group, channel, ·, ·]``. The last two together span the layer's fan-in, and
    both have size one for a bias. `parameter` is the parameter's number in the model.
    """

    parameter: int
    offset: int
    shape: Shape
    strides: Shape

    @staticmethod
    def run(parameter: int, span: slice) -> "ParameterSlice":
        """The consecutive entries in `span` of a flat parameter."""
        return ParameterSlice(parameter, span.start, (1, 1, length(span), 1), (1, 1, 1, 1))

    @property
    def columns(self) -> int:
        """The number of entries for each output channel."""
        return self.shape[2] * self.shape[3]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_row_major(self) -> bool:
        """Whether the entries are consecutive in the parameter, in the order of the four axes."""
        pairs = enumerate(zip(self.shape, self.strides, strict=True), 1)
        return all(size == 1 or stride == math.prod(self.shape[i:]) for i, (size, stride) in pairs)

    def cut(self, axis: int, span: slice) -> "ParameterSlice":
        """The part of this slice that `span` selects along `axis`."""
        if span.stop - span.start == self.shape[axis]:
            return self
        shape = (*self.shape[:axis], length(span), *self.shape[axis + 1 :])
        return ParameterSlice(
            self.parameter, self.offset + span.start * self.strides[axis], shape, self.strides
        )


class LayerCall(NamedTuple):
    """One call ``z = W a + b`` of a layer whose weight or bias is a parameter, or a view of one.

    The call adds ``Σ δ aᵀ`` to the gradient by `weight` and ``Σ δ`` to that by `bias`, both summed
    over its items and positions.
    """

    layer: Layer
    instruction: int
    """Its index in `Tape.instructions`."""
    output: Slot
    weight: ParameterSlice | None
    """`None` if the weight is constant or computed, and likewise for `bias`."""
    bias: ParameterSlice | None
    item_axes: Shape
    """The axes that were flattened into the call's items, as far as the graph shows them.

    The samples may lie along any one of these. Only the independence probe can tell which.
    """
    sequence_number: int
    """Autograd's number for its node: the order of the calls, alike in all tapes of one graph."""

    @property
    def patches(self) -> Tensor:
        """The input `a`, as ``[item, position, group, fan-in]``. It needs a `weight`."""
        return self.layer.unfold(slice(0, self.layer.grid.fan_in))

    @property
    def delta(self) -> Tensor:
        """The loss's gradient ``δ`` by the output, as ``[item, position, group, channel]``."""
        return self.layer.to_grid(self.layer.delta)[0]


@dataclass(frozen=True, eq=False, repr=False)
class Tape:
    """A loss at one moment, as immutable data. Nothing that happens to the model later changes it.

    Each value that depends on a parameter has a *slot*, which is its index in `types`. Tapes are
    compared and hashed by identity.
    """

    instructions: tuple[Instruction, ...]
    """Each comes after those that compute its inputs."""
    types: tuple[ValueType, ...]
    sizes: tuple[int, ...]
    """The number of entries of each slot's value."""
    parameter_slots: tuple[tuple[int, Slot], ...]
    """The number of each parameter that the loss depends on, with its slot."""
    roots: tuple[Slot, ...]
    """The scalars of which the loss is a weighted sum."""
    root_deltas: tuple[Tensor, ...]
    """Their weights, each with a leading axis for one seed."""
    calls: tuple[LayerCall, ...]
    """In the order of `instructions`."""
    sequence_numbers: tuple[tuple[Slot, int], ...]
    """Each layer's output, with the `LayerCall.sequence_number` that a call of it has."""
    predictions: frozenset[Slot]
    """The network's outputs that were passed to the criterion."""
    singularities: tuple[str, ...]
    """The places in the model whose derivatives are not all finite, for an error message."""
    refused: tuple[tuple[int, str], ...] = ()
    """The parameters that move a singularity which no sweep would notice, each with its place. The
    tape is exact only by the others."""
    batch: Hashable = None
    """Which batch of which loader this is, if the tape is made anew for each read."""
    graph_bytes: int = 0
    """The memory that the forward pass took, if it was a read's own pass."""
    inputs: frozenset[int] = frozenset()
    """The parameters that are not the model's, such as a batch, and so may hold samples."""
    means: frozenset[Slot] = frozenset()
    """The results of `mean`, and of the loss functions that take one."""
    averages: bool | None = None
    """Whether the loss is a mean over the samples, if that was found when weighting batches."""
    derived_from: "Tape | None" = None
    """The tape of the loss itself, if this one stands for another matrix than its Hessian."""

    @property
    def origin(self) -> "Tape":
        """The tape of the loss itself."""
        return self.derived_from or self

    def require_exact_by(self, parameters: Collection[int]) -> None:
        """Raise `NotFiniteError` if any of these parameters is `refused`."""
        if places := [place for number, place in self.refused if number in parameters]:
            raise NotFiniteError(places)

    def with_slot(self, value_type: ValueType) -> tuple["Tape", Slot]:
        """A tape with room for one more value, and that value's slot."""
        types, sizes = (*self.types, value_type), (*self.sizes, math.prod(value_type.shape))
        return replace(self, types=types, sizes=sizes), len(self.types)

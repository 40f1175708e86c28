"""Turning a loss's graph into a tape: a list of operations that owns every value it needs."""

import copy
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad import internals
from o2grad.backprop.readable import ReadableGraph, readable_graph
from o2grad.errors import NO_PARAMETER, O2Error, not_scalar
from o2grad.graph import marks
from o2grad.graph.walk import Edge, Root
from o2grad.internals import Node, ValueType
from o2grad.linalg.tiles import length
from o2grad.operations.generic import Generic
from o2grad.operations.node_view import Instruction, NodeView, Slot
from o2grad.operations.operation import Shape, add
from o2grad.operations.shapes import Split
from o2grad.operations.table import translate

_TOO_COARSE = (
    "It was computed in {}, which is too coarse for an exact Hessian. Keep the model in float32, "
    "and run the steps that you read outside torch.autocast; get_hessian_from_input() and "
    "hessian_over() switch it off themselves."
)


class ParameterView(NamedTuple):
    """A slot that only rearranges a parameter. `strides` is a dummy with the matching layout."""

    parameter: int
    strides: Tensor


class ParameterSlice(NamedTuple):
    """A strided box in a flattened parameter, with the axes of `Layer.arrange`."""

    parameter: int
    offset: int
    shape: Shape
    strides: Shape

    @property
    def columns(self) -> int:
        return self.shape[2] * self.shape[3]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_row_major(self) -> bool:
        pairs = enumerate(zip(self.shape, self.strides, strict=True), 1)
        return all(size == 1 or stride == math.prod(self.shape[i:]) for i, (size, stride) in pairs)

    def cut(self, axis: int, span: slice) -> "ParameterSlice":
        if span.stop - span.start == self.shape[axis]:
            return self
        shape = (*self.shape[:axis], length(span), *self.shape[axis + 1 :])
        return ParameterSlice(
            self.parameter, self.offset + span.start * self.strides[axis], shape, self.strides
        )


class Tape:
    """The loss at the moment of this object's creation. Nothing that happens later changes it."""

    def __init__(
        self,
        roots: Sequence[Root],
        parameters: dict[str, Tensor],
        batch: Hashable = None,
        graph_bytes: int = 0,
    ) -> None:
        self.batch = batch
        """Which batch of which loader this is, if it is made anew for each read."""
        self.graph_bytes = graph_bytes
        """What its forward pass took, if a read made that pass."""
        self.instructions: list[Instruction] = []
        self.types: list[ValueType] = []
        self.parameter_slots: dict[int, Slot] = {}
        self.views: dict[Slot, ParameterView] = {}
        self.root_deltas: dict[Slot, Tensor] = {}
        self.predictions: set[Slot] = set()
        """The arguments of the criterion."""
        self.sequence_numbers: dict[Slot, int] = {}
        """When each node's output was computed, which is the same in all tapes of one graph."""
        self.singularities: list[str] = []
        """The places whose derivatives are not all finite."""
        self._origin: Tape | None = None
        for root in roots:
            check_root(root, parameters)
        with readable_graph(roots, parameters) as graph:
            graph.survey()
            if not graph.nodes:
                raise O2Error(NO_PARAMETER)
            self._bind(graph, self._translate(graph, roots))
        self.sizes = [math.prod(kind.shape) for kind in self.types]

    @property
    def origin(self) -> "Tape":
        """The tape of the loss itself, if this one is derived."""
        return self._origin or self

    def derive(self) -> "Tape":
        """A copy to be rewired, which shares the operations and their values."""
        derived = copy.copy(self)
        vars(derived).update({name: copy.copy(part) for name, part in vars(self).items()})
        derived._origin = self.origin
        return derived

    def new_parameter(self, parameter: int, kind: ValueType) -> Slot:
        self.types.append(kind)
        self.sizes.append(math.prod(kind.shape))
        self._add_parameter(parameter, slot := len(self.types) - 1)
        return slot

    def _translate(self, graph: ReadableGraph, roots: Sequence[Root]) -> list[Node]:
        """Fill in the instructions, and return the node that each came from."""
        ends = [graph.resolve(root.edge[:2]) for root in roots]
        used = {*ends, *(edge for edges in graph.nodes.values() for edge in edges)}
        slots: dict[Edge | None, Slot] = {}
        origins = []
        last_cuts: dict[Slot | None, int] = {}
        for node, edges in graph.nodes.items():
            kinds = internals.output_types(node)
            for number, kind in enumerate(kinds):
                if (node, number) in used:
                    if kind.dtype.is_floating_point and kind.dtype.itemsize < 4:
                        raise graph.refusal(node, _TOO_COARSE.format(kind.dtype))
                    slots[node, number] = len(self.types)
                    self.sequence_numbers[len(self.types)] = internals.sequence_number(node)
                    self.types.append(kind)
            outputs = [slots.get((node, number)) for number in range(len(kinds))]
            if (parameter := graph.parameter(node)) is not None:
                self._add_parameter(parameter, slots[node, 0])
                continue
            with graph.working_on(node):
                step = NodeView(
                    node, [slots.get(e) for e in edges], outputs, self.types, self.views
                )
                for instruction in translate(step):
                    self._follow_views(instruction)
                    if not self._merge(instruction, last_cuts):
                        self.instructions.append(instruction)
                        origins.append(node)
        self.predictions = {slots[edge] for edge in graph.predictions if edge in slots}
        for root, end in zip(roots, ends, strict=True):
            if end in slots:
                value = root.value
                weight = torch.ones_like(value) if root.weight is None else root.weight.to(value)
                earlier = self.root_deltas.get(slots[end], 0)
                self.root_deltas[slots[end]] = weight.reshape(1, *value.shape) + earlier
        return origins

    def _add_parameter(self, parameter: int, slot: Slot) -> None:
        if parameter in self.parameter_slots:
            raise O2Error(
                "The model was cast or moved between two forward passes of this loss. Compute "
                "the whole loss again."
            )
        self.parameter_slots[parameter] = slot
        dummy = torch.empty(1, *self.types[slot].shape, dtype=torch.uint8, device="cpu")
        self.views[slot] = ParameterView(parameter, dummy)

    def _merge(self, instruction: Instruction, last_cuts: dict[Slot | None, int]) -> bool:
        """Fold ``x[1]`` into an earlier ``x[0]``, which saves a pass over all of `x` for each."""
        operation, inputs, outputs = instruction
        if not isinstance(operation, Split):
            return False
        if (index := last_cuts.get(inputs[0])) is not None:
            earlier = self.instructions[index]
            if isinstance(earlier.operation, Split) and earlier.operation.absorb(operation):
                self.instructions[index] = earlier._replace(outputs=earlier.outputs + outputs)
                return True
        last_cuts[inputs[0]] = len(self.instructions)
        return False

    def _follow_views(self, instruction: Instruction) -> None:
        operation, inputs, outputs = instruction
        if operation.rearranges and inputs[0] is not None and (view := self.views.get(inputs[0])):
            for slot, strides in zip(outputs, operation.push([view.strides]), strict=True):
                if (
                    slot is not None
                    and strides is not None
                    and shares_memory(strides, view.strides)
                ):
                    self.views[slot] = view._replace(strides=strides)

    def _bind(self, graph: ReadableGraph, origins: list[Node]) -> None:
        """The first-order backward, which gives each operation its ``δ``."""
        deltas: dict[Slot | None, Tensor | None] = dict(self.root_deltas.items())
        later = None
        for (operation, inputs, outputs), node in zip(
            self.instructions[::-1], origins[::-1], strict=True
        ):
            if operation.rearranges and all(slot is None or slot in self.views for slot in outputs):
                continue
            given = [None if slot is None else self._take(deltas, slot) for slot in outputs]
            wanted = [slot is not None and slot not in self.views for slot in inputs]
            with graph.working_on(node):
                if node is not later and (fingerprint := node.metadata.get(marks.FINGERPRINT)):
                    fingerprint.verify(
                        node, [None if delta is None else delta[0] for delta in given]
                    )
                later = node
                results = operation.bind(given, wanted)
                if isinstance(operation, Generic):
                    _check_strays(graph, operation.strays)
            if operation.singular and all(d is None or d.isfinite().all() for d in given):
                self.singularities.append(graph.place(node))
            for slot, result, want in zip(inputs, results, wanted, strict=True):
                if want:
                    deltas[slot] = add(deltas.get(slot), result)

    def _take(self, deltas: dict[Slot | None, Tensor | None], slot: Slot) -> Tensor:
        if (delta := deltas.pop(slot, None)) is not None:
            return delta
        shape, dtype, device = self.types[slot]
        return torch.zeros(1, *shape, dtype=dtype, device=device)


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def check_root(root: Root, parameters: dict[str, Tensor]) -> None:
    if root.value.numel() != 1:
        raise not_scalar(root.value.shape)
    if root.value.is_complex():
        raise O2Error("The loss is complex, but a Hessian needs a real one. Take .real or .abs().")
    if not math.isfinite(value := root.value.item()):
        with readable_graph([root], parameters) as graph:
            place = graph.first_not_finite()
        raise O2Error(
            f"The loss is {value}, which is not finite, so it has no Hessian. "
            f"{f'The first such value is at {place}. ' if place else ''}Check the inputs and "
            "targets for NaN, or lower the learning rate if training has diverged."
        )


def _check_strays(graph: ReadableGraph, strays: list[Edge]) -> None:
    if any(graph.parameter(node) is not None for node, _ in strays):
        raise O2Error(
            "Its backward uses a trainable tensor that is not one of its inputs. Pass that tensor "
            "to the Function's apply()."
        )

"""Turning a loss's autograd graph into a tape.

A pass forward translates each node into instructions. A first-order pass backward then gives each
operation the loss's gradient by its outputs.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from o2grad import internals
from o2grad.backprop.readable import ReadableGraph, readable_graph
from o2grad.backprop.tape import LayerCall, ParameterSlice, Tape
from o2grad.errors import NO_PARAMETER, O2Error, not_scalar
from o2grad.graph import marks
from o2grad.graph.walk import Edge, Root
from o2grad.internals import Node, ValueType
from o2grad.operations.generic import Generic
from o2grad.operations.layer import BIAS, WEIGHT, Layer
from o2grad.operations.node_view import Instruction, NodeView, Slot
from o2grad.operations.operation import Shape, add
from o2grad.operations.shapes import ChangeShape, Split
from o2grad.operations.table import translate

_TOO_COARSE = (
    "It was computed in {}, which is too coarse for an exact Hessian. Keep the model in float32, "
    "and run the steps that you read outside torch.autocast; get_hessian_from_input() and "
    "hessian_over() switch it off themselves."
)


def build_tape(
    roots: Sequence[Root],
    parameters: dict[str, Tensor],
    batch: Hashable = None,
    graph_bytes: int = 0,
) -> Tape:
    """The tape of the weighted sum of `roots`. It numbers the `parameters` in their order.

    `batch` and `graph_bytes` become the tape's fields of those names.
    """
    for root in roots:
        check_root(root, parameters)
    with readable_graph(roots, parameters) as graph:
        graph.examine()
        if not graph.nodes:
            raise O2Error(NO_PARAMETER)
        return _TapeBuilder(graph).build(roots, batch, graph_bytes)


def check_root(root: Root, parameters: dict[str, Tensor]) -> None:
    """Raise an `O2Error` unless the loss is a real, finite scalar."""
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


class _ParameterView(NamedTuple):
    """A value that only rearranges a parameter, such as the transpose of a weight."""

    parameter: int
    dummy: Tensor
    """The same view of an uninitialised tensor, with one seed. Only its strides are read."""


class _TapeBuilder:
    """The state of one `build_tape`."""

    def __init__(self, graph: ReadableGraph) -> None:
        self._graph = graph
        self._slots: dict[Edge | None, Slot] = {}
        self._types: list[ValueType] = []
        self._parameter_slots: dict[int, Slot] = {}
        self._views: dict[Slot, _ParameterView] = {}
        self._instructions: list[Instruction] = []
        self._nodes: list[Node] = []
        """The node that each instruction came from."""
        self._splits: dict[Slot | None, tuple[int, set[int]]] = {}
        """For each value, the index of its latest `Split`, and what that takes along its axis."""
        self._later_splits: dict[int, list[Instruction]] = {}
        """By the index of a `Split`, the later ones that are to be merged into it."""

    def build(self, roots: Sequence[Root], batch: Hashable, graph_bytes: int) -> Tape:
        graph, slots = self._graph, self._slots
        ends = [graph.resolve(root.edge[:2]) for root in roots]
        self._translate(ends)
        self._merge_splits()
        root_deltas: dict[Slot, Tensor] = {}
        for root, end in zip(roots, ends, strict=True):
            if (slot := slots.get(end)) is not None:
                value = root.value
                weight = torch.ones_like(value) if root.weight is None else root.weight.to(value)
                root_deltas[slot] = weight.reshape(1, *value.shape) + root_deltas.get(slot, 0)
        singularities = self._bind(root_deltas)
        return Tape(
            instructions=tuple(self._instructions),
            types=tuple(self._types),
            sizes=tuple(math.prod(value_type.shape) for value_type in self._types),
            parameter_slots=tuple(self._parameter_slots.items()),
            roots=tuple(root_deltas),
            root_deltas=tuple(root_deltas.values()),
            calls=tuple(self._layer_calls()),
            predictions=frozenset(slots[edge] for edge in graph.predictions if edge in slots),
            singularities=singularities,
            batch=batch,
            graph_bytes=graph_bytes,
        )

    def _translate(self, ends: list[Edge]) -> None:
        """Give a slot to each value that the loss uses, and turn each node into instructions."""
        graph, slots = self._graph, self._slots
        used = {*ends, *(edge for edges in graph.nodes.values() for edge in edges)}
        for node, edges in graph.nodes.items():
            value_types = internals.output_types(node)
            for number, value_type in enumerate(value_types):
                if (node, number) in used:
                    if value_type.dtype.is_floating_point and value_type.dtype.itemsize < 4:
                        raise graph.refusal(node, _TOO_COARSE.format(value_type.dtype))
                    slots[node, number] = len(self._types)
                    self._types.append(value_type)
            if (parameter := graph.parameter(node)) is not None:
                self._add_parameter(parameter, slots[node, 0])
                continue
            inputs = [slots.get(edge) for edge in edges]
            outputs = [slots.get((node, number)) for number in range(len(value_types))]
            with graph.working_on(node):
                seen = NodeView(node, inputs, outputs, self._types, self._views)
                for instruction in translate(seen):
                    self._follow_views(instruction)
                    if not self._joins_earlier_split(instruction):
                        self._instructions.append(instruction)
                        self._nodes.append(node)

    def _add_parameter(self, parameter: int, slot: Slot) -> None:
        if parameter in self._parameter_slots:
            raise O2Error(
                "The model was cast or moved between two forward passes of this loss. Compute "
                "the whole loss again."
            )
        self._parameter_slots[parameter] = slot
        dummy = torch.empty(1, *self._types[slot].shape, dtype=torch.uint8, device="cpu")
        self._views[slot] = _ParameterView(parameter, dummy)

    def _follow_views(self, instruction: Instruction) -> None:
        """Note those outputs of `instruction` that are views of a parameter."""
        operation, inputs, outputs = instruction
        if operation.rearranges and inputs[0] is not None and (view := self._views.get(inputs[0])):
            for slot, dummy in zip(outputs, operation.push([view.dummy]), strict=True):
                if slot is not None and dummy is not None and _shares_memory(dummy, view.dummy):
                    self._views[slot] = _ParameterView(view.parameter, dummy)

    def _joins_earlier_split(self, instruction: Instruction) -> bool:
        """Set ``x[1]`` aside to be merged with an earlier ``x[0]``, if the two are disjoint.

        Apart, each would pull a cotangent of the size of all of `x`.
        """
        if not isinstance(split := instruction.operation, Split):
            return False
        if (whole := instruction.inputs[0]) in self._splits:
            index, taken = self._splits[whole]
            first = self._instructions[index].operation
            assert isinstance(first, Split)
            if first.axis == split.axis and taken.isdisjoint(split.taken):
                taken |= split.taken
                self._later_splits.setdefault(index, []).append(instruction)
                return True
        self._splits[whole] = len(self._instructions), set(split.taken)
        return False

    def _merge_splits(self) -> None:
        for index, later in self._later_splits.items():
            group = [self._instructions[index], *later]
            splits = [each.operation for each in group if isinstance(each.operation, Split)]
            outputs = tuple(slot for each in group for slot in each.outputs)
            self._instructions[index] = Instruction(Split.merged(splits), group[0].inputs, outputs)

    def _bind(self, root_deltas: dict[Slot, Tensor]) -> tuple[str, ...]:
        """Run the first-order backward. Return the places where a derivative is not finite."""
        graph, views = self._graph, self._views
        deltas: dict[Slot | None, Tensor | None] = dict(root_deltas.items())
        singularities = []
        previous = None
        for (operation, inputs, outputs), node in zip(
            self._instructions[::-1], self._nodes[::-1], strict=True
        ):
            # No operation needs the gradient by a parameter, or by a view of one.
            if operation.rearranges and all(slot is None or slot in views for slot in outputs):
                continue
            given = [None if slot is None else self._take(deltas, slot) for slot in outputs]
            wanted = [slot is not None and slot not in views for slot in inputs]
            with graph.working_on(node):
                # A node's last instruction is the one that has the node's own outputs.
                if node is not previous and (fingerprint := node.metadata.get(marks.FINGERPRINT)):
                    fingerprint.verify(
                        node, [None if delta is None else delta[0] for delta in given]
                    )
                previous = node
                results = operation.bind(given, wanted)
                if isinstance(operation, Generic):
                    _refuse_stray_parameters(graph, operation.strays)
            if operation.singular and all(d is None or d.isfinite().all() for d in given):
                singularities.append(graph.place(node))
            for slot, result, want in zip(inputs, results, wanted, strict=True):
                if want:
                    deltas[slot] = add(deltas.get(slot), result)
        return tuple(singularities)

    def _take(self, deltas: dict[Slot | None, Tensor | None], slot: Slot) -> Tensor:
        """Remove a slot's gradient from `deltas`. An absent one is zero."""
        if (delta := deltas.pop(slot, None)) is not None:
            return delta
        shape, dtype, device = self._types[slot]
        return torch.zeros(1, *shape, dtype=dtype, device=device)

    def _layer_calls(self) -> Iterator[LayerCall]:
        # `nn.Linear` flattens its leading axes. They show in the reshape that restores them.
        reshapes: dict[Slot | None, list[Shape]] = {}
        for operation, inputs, _ in self._instructions:
            if isinstance(operation, ChangeShape):
                reshapes.setdefault(inputs[0], []).append(operation.after)
        for index, (layer, inputs, (output, *_)) in enumerate(self._instructions):
            if not isinstance(layer, Layer) or output is None:
                continue
            weight = self._parameter_slice(layer, inputs[WEIGHT], is_weight=True)
            bias = self._parameter_slice(layer, inputs[BIAS], is_weight=False)
            if weight or bias:
                shapes = [layer.output_shape, *reshapes.get(output, ())]
                axes = _item_axes(shapes, layer.grid.items)
                number = internals.sequence_number(self._nodes[index])
                yield LayerCall(layer, index, output, weight, bias, axes, number)

    def _parameter_slice(
        self, layer: Layer, slot: Slot | None, is_weight: bool
    ) -> ParameterSlice | None:
        """Where a layer's weight or bias lies in a parameter, if it is a strided view of one."""
        if slot is None or (view := self._views.get(slot)) is None:
            return None
        if is_weight:
            arranged = layer.arrange(view.dummy)
        else:
            arranged = view.dummy.reshape(1, layer.grid.groups, layer.grid.channels, 1, 1)
        if not _shares_memory(arranged, view.dummy):
            return None
        offset = int(arranged.storage_offset())
        return ParameterSlice(
            view.parameter, offset, tuple(arranged.shape)[1:], arranged.stride()[1:]
        )


def _item_axes(shapes: list[Shape], items: int) -> Shape:
    """The most leading axes into which any of an output's `shapes` splits its `items`."""
    found: Shape = (items,)
    for shape in shapes:
        leading = (shape[:n] for n in range(1, len(shape) + 1) if math.prod(shape[:n]) == items)
        found = max(found, next(leading, ()), key=len)
    return found


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _refuse_stray_parameters(graph: ReadableGraph, strays: list[Edge]) -> None:
    """Raise an `O2Error` if a custom backward uses a parameter that is not among its inputs."""
    if any(graph.parameter(node) is not None for node, _ in strays):
        raise O2Error(
            "Its backward uses a trainable tensor that is not one of its inputs. Pass that tensor "
            "to the Function's apply()."
        )

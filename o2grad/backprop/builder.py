"""Turning a loss's autograd graph into a tape.

A pass forward translates each node into instructions. A first-order pass backward then gives each
operation the loss's gradient by its outputs.
"""

import math
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from o2grad import internals
from o2grad.backprop.calls import ParameterViews
from o2grad.backprop.chosen import not_in_graph
from o2grad.backprop.entrywise import entrywise_source
from o2grad.backprop.hidden_curvature import warn_if_hiding
from o2grad.backprop.readable import ReadableGraph, readable_graph
from o2grad.backprop.steep import Marks, hidden_singularities
from o2grad.backprop.tape import Tape
from o2grad.errors import NO_PARAMETER, DivergedError, NotFiniteError, O2Error, not_scalar
from o2grad.graph import marks
from o2grad.graph.walk import Edge, Root
from o2grad.internals import Node, ValueType
from o2grad.operations.generic import Generic
from o2grad.operations.layer import Layer
from o2grad.operations.node_view import Instruction, NodeView, Slot
from o2grad.operations.operation import add
from o2grad.operations.shapes import Split
from o2grad.operations.table import translate

_TOO_COARSE = (
    "It was computed in {}, which is too coarse for an exact Hessian. Keep the model in float32, "
    "and run the steps that you read outside torch.autocast; get_hessian_from_input() and "
    "hessian_over() switch it off themselves."
)
_STRAY = (
    "Its backward uses a trainable tensor that is not one of its inputs. Pass that tensor to the "
    "Function's apply()."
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
            graph.refuse_bypasses()
            raise O2Error(NO_PARAMETER)
        return _TapeBuilder(graph).build(roots, batch, graph_bytes)


def build_tape_by(roots: Sequence[Root], tensors: dict[str, Tensor], weights: set[str]) -> Tape:
    """The tape by any `tensors` of the graph. Those not named in `weights` are its `inputs`."""
    for root in roots:
        check_root(root, tensors)
    with readable_graph(roots, tensors) as graph:
        graph.examine()
        reached = set(map(graph.parameter, graph.nodes))
        for number, name in enumerate(tensors):
            if number not in reached:
                raise not_in_graph(name)
        tape = _TapeBuilder(graph).build(roots, None, 0)
    return replace(tape, inputs=frozenset(n for n, key in enumerate(tensors) if key not in weights))


def check_root(root: Root, parameters: dict[str, Tensor]) -> None:
    """Raise an `O2Error` unless the loss is a real, finite scalar."""
    if root.value.numel() != 1:
        raise not_scalar(root.value.shape)
    if root.value.is_complex():
        raise O2Error("The loss is complex, but a Hessian needs a real one. Take .real or .abs().")
    if not math.isfinite(value := root.value.item()):
        with readable_graph([root], parameters) as graph:
            place = graph.first_not_finite()
        raise DivergedError(
            f"The loss is {value}, which is not finite, so it has no Hessian. "
            f"{f'The first such value is at {place}. ' if place else ''}Check the inputs and "
            "targets for NaN, or lower the learning rate if training has diverged."
        )


class _TapeBuilder:
    """The state of one `build_tape`."""

    def __init__(self, graph: ReadableGraph) -> None:
        self._graph = graph
        self._slots: dict[Edge | None, Slot] = {}
        self._types: list[ValueType] = []
        self._parameter_slots: dict[int, Slot] = {}
        self._views = ParameterViews()
        self._entrywise: dict[Slot, int] = {}
        """The parameter's number, for each slot that is an entrywise function of a single one."""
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
        refused = self._refused_parameters(ends, root_deltas)
        graph.refuse_bypasses()
        numbers = {
            outputs[0]: internals.sequence_number(node)
            for (operation, _, outputs), node in zip(self._instructions, self._nodes, strict=True)
            if isinstance(operation, Layer) and outputs[0] is not None
        }
        return Tape(
            instructions=tuple(self._instructions),
            types=tuple(self._types),
            sizes=tuple(math.prod(value_type.shape) for value_type in self._types),
            parameter_slots=tuple(self._parameter_slots.items()),
            roots=tuple(root_deltas),
            root_deltas=tuple(root_deltas.values()),
            calls=tuple(self._views.layer_calls(self._instructions, numbers)),
            sequence_numbers=tuple(numbers.items()),
            predictions=frozenset(slots[edge] for edge in graph.predictions if edge in slots),
            singularities=singularities,
            refused=refused,
            means=frozenset(
                s for edge, s in slots.items() if edge and internals.takes_a_mean(edge[0])
            ),
            batch=batch,
            graph_bytes=graph_bytes,
        )

    def _refused_parameters(
        self, ends: list[Edge], roots: Iterable[Slot]
    ) -> tuple[tuple[int, str], ...]:
        """`Tape.refused`. It raises if that leaves no parameter to read."""
        graph = self._graph
        culprits = hidden_singularities(
            self._instructions,
            self._types,
            roots,
            lambda weights: _TapeBuilder(graph)._bound_to(ends, weights),
        )
        places = {index: graph.place(self._nodes[index]) for index in {*culprits.values()}}
        refused = {
            n: places[culprits[s]] for n, s in self._parameter_slots.items() if s in culprits
        }
        if refused and len(refused) == len(self._parameter_slots):
            raise NotFiniteError([*refused.values()])
        return tuple(refused.items())

    def _bound_to(self, ends: list[Edge], weights: Marks) -> Iterator[Instruction]:
        """The instructions behind a weighted sum of any slots, each bound as if that were the loss.

        Every builder of one graph numbers the slots alike.
        """
        self._translate(ends)
        self._merge_splits()
        deltas: dict[Slot | None, Tensor | None] = dict(weights.items())
        for instruction, node in zip(self._instructions[::-1], self._nodes[::-1], strict=True):
            operation, inputs, outputs = instruction
            if any((delta := deltas.get(slot)) is not None and delta.any() for slot in outputs):
                given = [None if slot is None else self._take(deltas, slot) for slot in outputs]
                wanted = [slot is not None and slot not in self._views for slot in inputs]
                with self._graph.working_on(node):
                    results = operation.bind(given, wanted)
                for slot, result, want in zip(inputs, results, wanted, strict=True):
                    if want:
                        deltas[slot] = add(deltas.get(slot), result)
                yield instruction

    def _translate(self, ends: list[Edge]) -> None:
        """Give a slot to each value that the loss uses, and turn each node into instructions."""
        graph, slots = self._graph, self._slots
        # Rules take a computed weight for a parameter, since `peel` can make it one.
        weights = ChainMap[Slot, Any](self._views, self._entrywise)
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
                seen = NodeView(node, inputs, outputs, self._types, weights)
                for instruction in translate(seen):
                    self._follow(instruction)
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
        self._views.add(parameter, slot, self._types[slot].shape)
        self._entrywise[slot] = parameter

    def _follow(self, instruction: Instruction) -> None:
        """Note those outputs of `instruction` that are views or functions of one parameter."""
        self._views.follow(instruction)
        if (parameter := entrywise_source(instruction, self._entrywise, self._types)) is not None:
            self._entrywise |= {slot: parameter for slot in instruction.outputs if slot is not None}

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
                if isinstance(operation, Generic) and graph.hides_parameter(operation.strays):
                    raise O2Error(_STRAY)
                if isinstance(operation, Generic) and operation.may_hide_curvature:
                    warn_if_hiding(node, bool(operation.strays), graph.first_parameter)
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

"""Sealing a graph: keeping the values of one backward readable, whatever changes afterwards."""

from collections.abc import Hashable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from o2grad import internals
from o2grad.capture.opaque import OpaqueNodes, is_opaque
from o2grad.checkpointing import seam
from o2grad.graph import marks
from o2grad.graph.saved import SavedTensorBox
from o2grad.graph.walk import COMPILED, LEAF, kind
from o2grad.internals import Node
from o2grad.state.containers import alive


class Survey:
    """One walk over the graph below some roots, with the notes found on it."""

    def __init__(self, roots: Iterable[Node]) -> None:
        nodes: list[Node] = list(dict.fromkeys(roots))
        self.holders: list[Node] = []
        """The nodes that may hold tensors."""
        self.leaves: list[Node] = []
        self.watchers: dict[Any, None] = {}
        self.watched: list[Node] = []
        self._exposed: list[marks.Exposed] = []
        self.boxes: list[SavedTensorBox] = []
        seen = {None, *nodes}
        for node in nodes:
            edges = node.next_functions
            if not edges:
                if kind(node) == LEAF:
                    self.leaves.append(node)
                continue
            if _holds_values(node.__class__):
                self.holders.append(node)
            if notes := node.metadata:
                edges = (*edges, *self._take(notes))
                if marks.WATCHERS in notes:
                    self.watched.append(node)
            for child, _ in edges:
                if child not in seen:
                    seen.add(child)
                    nodes.append(child)
        self.compiled = COMPILED in {family.__name__ for family in set(map(type, self.holders))}

    def exposed(self) -> list[Tensor]:
        return [tensor for call in self._exposed for tensor in alive(call.tensors)]

    def _take(self, notes: dict[str, Any]) -> list[Any]:
        """Collect the notes, and return the further edges that they lead to."""
        self.watchers.update(dict.fromkeys(alive(notes.get(marks.WATCHERS, ()))))
        self._exposed += notes.get(marks.EXPOSED, ())
        edges = list(seam.hidden_edges(notes))
        if call := notes.get(marks.CUSTOM):
            self.boxes += call.boxes
            edges += [edge for edge in call.edges if edge]
        return edges


class Seal:
    """Holds a graph's saved tensors. Dropping it frees them, even if the loss is still held."""

    def __init__(self, survey: Survey) -> None:
        self._boxes: list[SavedTensorBox] = []
        self._uncopied: list[SavedTensorBox] = []
        self.opaque: OpaqueNodes | None = None
        self.attachments: list[object] = []
        """Whatever else must live exactly as long."""
        for box in survey.boxes:
            self._hold(box)
        copies: dict[Hashable, Tensor] = {}
        isolated: set[object] = set()
        for node in survey.holders:
            opaque = is_opaque(node.__class__) and not seam.is_segment(node)
            for slot, value in internals.saved_tensors(node):
                if type(value) is Tensor and not value.dim():
                    # It may stand for a Python number, which a dispatch mode would turn it into.
                    with internals.unobserved():
                        self._take_over(slot, value, copies)
                elif value is not None:
                    self._take_over(slot, value, copies)
                elif isinstance(slot.data, SavedTensorBox):
                    self._hold(slot.data)
                elif box := seam.recipe_box(slot.data, isolated):
                    self._hold(box)
                else:
                    opaque = True
            if opaque:
                if self.opaque is None:
                    leaves = [leaf.variable for leaf in survey.leaves]
                    self.opaque = OpaqueNodes([*leaves, *survey.exposed()])
                self.opaque.add(node)

    def _take_over(self, slot: Any, value: Tensor, copies: dict[Hashable, Tensor]) -> None:
        # For a result of this very node, `data` spares the cell a reference cycle.
        live, computed = slot.data, _computed(value)
        box = SavedTensorBox(live, live.detach() if computed else _copy(live, copies))
        slot.register_hooks(box.pack, SavedTensorBox.unpack)
        self._hold(box)
        if computed:
            self._uncopied.append(box)

    def _hold(self, box: SavedTensorBox) -> None:
        box.readers += 1
        self._boxes.append(box)

    def copy_reachable(self) -> None:
        """After the backward, copy the activations that anything else still refers to.

        Version counters miss writes through NumPy or ``.data``, so sharing memory is not safe.
        """
        sharers: dict[torch.UntypedStorage, list[SavedTensorBox]] = {}
        for box in self._uncopied:
            if box.snapshot is not None:
                sharers.setdefault(box.snapshot.untyped_storage(), []).append(box)
        self._uncopied = []
        copies: dict[Hashable, Tensor] = {}
        reachable = [s for s, boxes in sharers.items() if internals.tensors_sharing(s) > len(boxes)]
        for box in (box for storage in reachable for box in sharers[storage]):
            box.own(lambda tensor: _copy(tensor, copies))

    def spend(self, *, only_used: bool) -> None:
        """Do for training what a backward without `retain_graph` does."""
        for box in self._boxes:
            if box.used or not only_used:
                box.spend()

    def forget_use(self) -> None:
        for box in self._boxes:
            box.used = False

    def __del__(self) -> None:
        for box in self._boxes:
            box.release()


@cache
def _holds_values(family: type) -> bool:
    return is_opaque(family) or bool(internals.saved_names(family))


def _computed(tensor: Tensor) -> bool:
    """Whether the graph made this tensor's memory, so that no optimizer or loader writes to it."""
    base = internals.view_base(tensor)
    return (tensor if base is None else base).grad_fn is not None and tensor.layout == torch.strided


def _copy(tensor: Tensor, copies: dict[Hashable, Tensor]) -> Tensor:
    """A copy of `tensor`, shared between the calls of a layer that runs many times."""
    if tensor.layout != torch.strided:
        return tensor.detach().clone()
    key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
    if key not in copies:
        copies[key] = tensor.detach().clone()
    return copies[key]

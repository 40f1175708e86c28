"""Sealing a graph: keeping the values of one backward readable, whatever changes afterwards."""

import weakref
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from o2grad import internals
from o2grad.capture import marks
from o2grad.capture.cell import Cell
from o2grad.capture.graph import LEAF, kind, tensors_in
from o2grad.capture.snapshot import Snapshot
from o2grad.capture.witness import Witness
from o2grad.internals import Node

COMPILED = "CompiledFunctionBackward"
MODULE_HOOK = "BackwardHookFunctionBackward"


class Survey:
    """One walk over the graph below some roots, with the notes found on it."""

    def __init__(self, roots: Iterable[Node]) -> None:
        self.nodes: list[Node] = list(dict.fromkeys(roots))
        self.leaves: list[Node] = []
        self.watchers: dict[Any, None] = {}
        self.exposed: list[Tensor] = []
        self.cells: list[Cell] = []
        self.compiled = False
        seen = {None, *self.nodes}
        for node in self.nodes:
            edges = node.next_functions
            if not edges:
                if kind(node) == LEAF:
                    self.leaves.append(node)
                continue
            if notes := node.metadata:
                edges = (*edges, *self._take(notes))
            self.compiled |= kind(node) == COMPILED
            for child, _ in edges:
                if child not in seen:
                    seen.add(child)
                    self.nodes.append(child)

    def _take(self, notes: dict[str, Any]) -> list[Any]:
        """Collect the notes, and return the further edges that they lead to."""
        self.watchers.update(dict.fromkeys(_alive(notes.get(marks.WATCHERS, ()))))
        for references in notes.get(marks.EXPOSED, ()):
            self.exposed += _alive(references)
        if call := notes.get(marks.CUSTOM):
            self.cells += call.cells
            return [edge for edge in call.edges if edge]
        return []


class Seal:
    """Holds a graph's saved tensors. Dropping it frees them, even if the loss is still held."""

    def __init__(self, survey: Survey) -> None:
        self._cells: list[Cell] = []
        self._covered: list[Node] = []
        self.snapshot: Snapshot | None = None
        """The state that the unsealable nodes need, if there are any."""
        self.holds_everything = True
        self.edges: list[GradientEdge] = []
        """The losses that were cut loose from the graph, because it holds tensors of its own."""
        for cell in survey.cells:
            cell.readers += 1
            self._cells.append(cell)
        exposed = {_storage(tensor) for tensor in survey.exposed}
        copies: dict[Hashable, Tensor] = {}
        for node in survey.nodes:
            opaque = kind(node) == "CopySlices"
            for slot, value in internals.saved_slots(node):
                if value is not None:
                    # For a result of this very node, `data` spares the cell a reference cycle.
                    live = slot.data
                    safe = _computed(value) and _storage(value) not in exposed
                    cell = Cell(live, None if safe else _copy(live, copies))
                    slot.register_hooks(cell.pack, Cell.unpack)
                elif not isinstance(cell := slot.data, Cell):
                    opaque = True
                    continue
                cell.readers += 1
                self._cells.append(cell)
            self.holds_everything &= not opaque
            if opaque or (internals.is_python(node) and kind(node) != MODULE_HOOK):
                self._cover(node, survey)

    def _cover(self, node: Node, survey: Survey) -> None:
        if self.snapshot is None:
            self.snapshot = Snapshot()
            self.snapshot.add_tensors(leaf.variable for leaf in survey.leaves)
            self.snapshot.add_tensors(survey.exposed)
        if internals.is_python(node):
            self.snapshot.add_tensors(tensors_in(vars(node)))
        node.metadata.setdefault(marks.SEAL, []).append(weakref.ref(self))
        self._covered.append(node)

    @contextmanager
    def witnessing(self) -> Iterator[None]:
        """Note what the unsealable nodes do in the backward that runs in this block."""
        with ExitStack() as hooks:
            for node in self._covered:
                witness = node.metadata[marks.WITNESS] = Witness()
                hooks.enter_context(node.register_hook(witness.observe))
            yield

    def spend(self, *, only_used: bool) -> None:
        """Do for training what a backward without `retain_graph` does."""
        for cell in self._cells:
            if cell.used or not only_used:
                cell.spend()

    def forget_use(self) -> None:
        for cell in self._cells:
            cell.used = False

    def __del__(self) -> None:
        for cell in self._cells:
            cell.release()


def _alive(references: Iterable[weakref.ref[Any]]) -> list[Any]:
    return [target for reference in references if (target := reference()) is not None]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


def _computed(tensor: Tensor) -> bool:
    """Whether the graph made this tensor's memory, so that no optimizer or loader writes to it."""
    base = internals.view_base(tensor)
    return (tensor if base is None else base).grad_fn is not None


def _copy(tensor: Tensor, copies: dict[Hashable, Tensor]) -> Tensor:
    """A copy of `tensor`, shared between the calls of a layer that runs many times."""
    if tensor.layout != torch.strided:
        return tensor.detach().clone()
    key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
    if key not in copies:
        copies[key] = tensor.detach().clone()
    return copies[key]

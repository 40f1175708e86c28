"""Sealing a graph: keeping the values of one backward readable, whatever changes afterwards."""

from collections.abc import Hashable, Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from o2grad import internals
from o2grad.capture.opaque import OpaqueNodes, is_opaque
from o2grad.checkpointing import seam
from o2grad.graph import marks
from o2grad.graph.saved import SavedTensorBox
from o2grad.graph.walk import COMPILED, LEAF
from o2grad.internals import Node
from o2grad.state.containers import alive

# What these nodes save besides activations: statistics, which no other code ever sees. Nothing can
# overwrite them, so they need a box only if they hold memory that is worth freeing.
_STATISTICS = {
    "NativeLayerNormBackward0": ("result1", "result2"),
    "NativeBatchNormBackward0": ("result1", "result2"),
    "NativeGroupNormBackward0": ("result1", "result2"),
    "NllLossBackward0": ("total_weight",),
    "ScaledDotProductFlashAttentionForCpuBackward0": ("logsumexp",),
}
# Statistics with at most this many entries take about as much memory as their node does.
_FEW = 512


class _Holdings(NamedTuple):
    """What the nodes of one class hold."""

    saved: internals.SavedNames
    statistics: internals.SavedNames
    is_opaque: bool


@cache
def _holdings(family: type) -> _Holdings | None:
    saved = internals.saved_names(family, _STATISTICS.get(family.__name__, ()))
    statistics = tuple(names for names in internals.saved_names(family) if names not in saved)
    return _Holdings(saved, statistics, is_opaque(family)) if saved or is_opaque(family) else None


def _worth_boxing(node: Node, holdings: _Holdings) -> list[tuple[Any, Tensor | None]]:
    """What `node` has saved, without any small statistics."""
    found = internals.saved_tensors(node, holdings.saved)
    if holdings.statistics and found:
        # If the others have hooks, so do the statistics, and those may hold on to anything.
        is_hooked = found[0][1] is None
        first = None if is_hooked else getattr(node, holdings.statistics[0][1])
        if first is None or first.numel() > _FEW:
            found += internals.saved_tensors(node, holdings.statistics)
    return found


class Survey:
    """The one walk that a watched backward makes over its graph, and what it finds there."""

    def __init__(self, roots: Iterable[Node]) -> None:
        self.nodes = nodes = list(dict.fromkeys(roots))
        self.holders: list[tuple[Node, _Holdings]] = []
        """The nodes that may hold tensors."""
        self.leaves: list[Node] = []
        """The accumulators of the parameters, and of any other leaves."""
        self.watchers: dict[Any, None] = {}
        """The `Watcher`s of the losses in the graph, each once."""
        self.losses: list[Node] = []
        """The nodes of the watched losses, and of the arithmetic on them."""
        self.custom_boxes: list[SavedTensorBox] = []
        """The operands and outputs of the calls of `custom_layers`."""
        self._exposed: list[marks.Exposed] = []
        self.compiled = False
        """Whether part of the graph came from `torch.compile`."""
        seen, marked = {None, *nodes}, marks.marked_classes
        for node in nodes:
            edges, family = node.next_functions, node.__class__
            if not edges:
                if family.__name__ == LEAF:
                    self.leaves.append(node)
                continue
            if holdings := _holdings(family):
                self.holders.append((node, holdings))
                if holdings.is_opaque:  # This includes the node of a recomputed segment.
                    self.compiled |= family.__name__ == COMPILED
                    edges = (*edges, *seam.hidden_edges(node.metadata))
            if family in marked and node.metadata:
                edges = (*edges, *self._take_marks(node))
            for child, _ in edges:
                if child not in seen:
                    seen.add(child)
                    nodes.append(child)

    def exposed(self) -> list[Tensor]:
        """The arguments and results of the models and criteria, as far as they are alive."""
        return [tensor for call in self._exposed for tensor in alive(call.tensors)]

    def _take_marks(self, node: Node) -> list[Any]:
        """Collect the node's marks, and return the further edges that they lead to."""
        found = node.metadata
        # A backward may pass by a spent loss on its way to other `inputs`, but not through it.
        if (history := found.get(marks.HISTORY)) and not history.spent:
            self.losses.append(node)
            self.watchers.update(dict.fromkeys(alive(found.get(marks.WATCHERS, ()))))
        self._exposed += found.get(marks.EXPOSED, ())
        if (call := found.get(marks.CUSTOM)) is None:
            return []
        self.custom_boxes += call.boxes
        return [edge for edge in call.edges if edge]


class Seal:
    """Puts each saved tensor of a graph in a box, and holds the boxes.

    Dropping the seal frees the activations, even if the user still holds the loss.
    """

    def __init__(self, survey: Survey) -> None:
        self._boxes = list(survey.custom_boxes)
        self._uncopied: list[SavedTensorBox] = []
        self.attachments: list[object] = []
        """Whatever else must live exactly as long as the seal."""
        self.opaque: OpaqueNodes | None = None
        """The nodes that keep values where no box can be put, if there are any."""
        try:
            opaque = self._box_all(survey.holders)
        finally:
            for box in self._boxes:
                box.seals += 1
        if opaque:
            leaves = [leaf.variable for leaf in survey.leaves]
            self.opaque = OpaqueNodes(opaque, [*leaves, *survey.exposed()])

    def _box_all(self, holders: list[tuple[Node, _Holdings]]) -> list[Node]:
        """Box what these nodes have saved, and return those that are opaque."""
        copies: dict[Hashable, Tensor] = {}
        isolated: set[object] = set()
        opaque: dict[Node, None] = {}
        for node, holdings in holders:
            if holdings.is_opaque and not seam.is_segment(node):
                opaque[node] = None
            for saved, value in _worth_boxing(node, holdings):
                if value is None:  # It has hooks already: an earlier seal's, or someone else's.
                    packed = saved.data
                    if isinstance(packed, SavedTensorBox):
                        self._boxes.append(packed)
                    elif box := seam.recipe_box(packed, isolated):
                        self._boxes.append(box)
                    else:
                        opaque[node] = None
                elif value.ndim:
                    self._box(saved, value, copies)
                else:
                    # A scalar may wrap a Python number, which a dispatch mode would unwrap.
                    with internals.unobserved():
                        self._box(saved, value, copies)
        return list(opaque)

    def _box(self, saved: Any, value: Tensor, copies: dict[Hashable, Tensor]) -> None:
        # For a result of this very node, `data` has no graph, which spares the box a cycle.
        live, base = saved.data, internals.view_base(value)
        if (value if base is None else base).is_leaf or value.layout is not torch.strided:
            # The graph did not make this memory, so an optimizer or a loader may write to it.
            box = SavedTensorBox(live, _copy(live, copies))
        else:
            box = SavedTensorBox(live, live.detach() if live is value else live)
            self._uncopied.append(box)
        saved.register_hooks(box.pack, SavedTensorBox.unpack)
        self._boxes.append(box)

    def copy_reachable(self) -> None:
        """After the backward, copy the activations that anything else still refers to.

        Version counters miss writes through NumPy or ``.data``, so sharing memory is not safe.
        """
        sharers: dict[torch.UntypedStorage, list[SavedTensorBox]] = {}
        for box in self._uncopied:
            if box.sealed is not None:
                sharers.setdefault(box.sealed.untyped_storage(), []).append(box)
        self._uncopied = []
        copies: dict[Hashable, Tensor] = {}
        reachable = [s for s, boxes in sharers.items() if internals.tensors_sharing(s) > len(boxes)]
        for box in (box for storage in reachable for box in sharers[storage]):
            box.copy_sealed(lambda tensor: _copy(tensor, copies))

    def spend(self, *, only_used: bool) -> None:
        """Free the tensors for training, as a backward without `retain_graph` does.

        A backward with `inputs` frees only those that it has used.
        """
        for box in self._boxes:
            if box.used or not only_used:
                box.spend()

    def forget_use(self) -> None:
        """Before a backward with `inputs`, forget which boxes the earlier ones used."""
        for box in self._boxes:
            box.used = False

    def __del__(self) -> None:
        for box in self._boxes:
            box.release()


def _copy(tensor: Tensor, copies: dict[Hashable, Tensor]) -> Tensor:
    """A copy of `tensor`, shared between the calls of a layer that runs many times."""
    if tensor.layout is not torch.strided:
        return tensor.detach().clone()
    key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
    if (copy := copies.get(key)) is None:
        copy = copies[key] = tensor.data.clone()
    return copy

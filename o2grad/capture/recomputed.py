"""Sealing and reading what `recompute` leaves in a graph."""

import torch
from torch import Tensor

from o2grad.checkpointing.pieces import PIECE, expand, leaf_like
from o2grad.checkpointing.replay import Packed, Saved, Store
from o2grad.graph.saved import SavedTensorBox
from o2grad.graph.walk import Edge, edge_of
from o2grad.internals import Node

_NOTHING = torch.empty(0, device="cpu")


class RecipeBox(SavedTensorBox):
    """Gives a recomputed module's saved tensor the lifetime of a cell, without computing it."""

    __slots__ = ("_source",)

    def __init__(self, saved: Saved) -> None:
        super().__init__(_NOTHING, _NOTHING)
        self._source = [saved]

    @staticmethod
    def of(packed: Packed, isolated: set[Store]) -> "RecipeBox":
        """The cell in front of `packed`. The first of a pass copies what could be overwritten."""
        source = packed.source
        if isinstance(source, RecipeBox):
            return source
        assert isinstance(source, Saved)
        if source.store not in isolated:
            isolated.add(source.store)
            source.store.isolate()
        cell = packed.source = RecipeBox(source)
        return cell

    def unpack(self) -> Tensor:
        super().unpack()
        return self._source[0].unpack()

    def spend(self) -> None:
        super().spend()
        self._follow_snapshot()

    def release(self) -> None:
        super().release()
        self._follow_snapshot()

    def _follow_snapshot(self) -> None:
        if self.snapshot is None:
            self._source.clear()


def opened(node: Node) -> dict[Edge, Edge]:
    """The edges that lead from a piece's node to the graph that it stands for, and back out."""
    piece = node.metadata[PIECE]
    seeds = [leaf_like(seed) for seed in node.saved_tensors]
    leaves = [edge_of(seed) for seed in seeds if seed is not None]
    sources = zip(leaves, node.next_functions[len(piece.anchors) :], strict=False)
    redirected = {leaf: edge for leaf, edge in sources if edge[0] is not None}
    constant = edge_of(torch.nn.Parameter(_NOTHING))
    for number, root in enumerate(expand(piece, seeds)[0]):
        redirected[node, number] = root or constant
    return redirected

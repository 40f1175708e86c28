"""All that the rest of the package needs to know of `recompute`.

A recomputed module leaves two things in a graph. Its saved tensors are recipes, which a seal
keeps with `recipe_box`. Each segment's graph is hidden behind one node, which a seal looks through
with `hidden_edges` and a read replaces with `opened`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from o2grad.checkpointing.hidden import HIDDEN_GRAPH, expand, leaf_like
from o2grad.checkpointing.module import RecomputedModule
from o2grad.checkpointing.replay import PackedTensor, SavedTensor
from o2grad.graph.saved import SavedTensorBox
from o2grad.graph.walk import Edge, edge_of
from o2grad.internals import Node

_NOTHING = torch.empty(0, device="cpu")


def plain_module(module: nn.Module) -> nn.Module:
    """The module that was passed to `recompute`, or `module` itself if it is not recomputed."""
    return module._original if isinstance(module, RecomputedModule) else module


def is_segment(node: Node) -> bool:
    """Whether the node stands for a hidden graph."""
    return HIDDEN_GRAPH in node.metadata


def hidden_edges(metadata: Mapping[str, Any]) -> Sequence[Edge]:
    """The edges into the graph that is hidden behind the node with this `metadata`, if any."""
    return metadata[HIDDEN_GRAPH].roots if HIDDEN_GRAPH in metadata else ()


def opened(node: Node) -> dict[Edge, Edge]:
    """The redirections that lead from a segment's node into its hidden graph, and back out."""
    graph = node.metadata[HIDDEN_GRAPH]
    seeds = [leaf_like(seed) for seed in node.saved_tensors]
    leaves = [edge_of(seed) for seed in seeds if seed is not None]
    sources = zip(leaves, node.next_functions[len(graph.anchors) :], strict=False)
    redirected = {leaf: edge for leaf, edge in sources if edge[0] is not None}
    constant = edge_of(nn.Parameter(_NOTHING))
    for number, root in enumerate(expand(graph, seeds)[0]):
        redirected[node, number] = root or constant
    return redirected


def recipe_box(packed: object, isolated: set[object]) -> SavedTensorBox | None:
    """The box for what a node saved, if a recomputed module packed it; else `None`.

    The first box of a forward pass copies those of the pass's held tensors that could be
    overwritten. `isolated` lists the passes that this seal has done so for, and starts empty.
    """
    if not isinstance(packed, PackedTensor):
        return None
    if isinstance(saved := packed.source, SavedTensor):
        if saved.store not in isolated:
            isolated.add(saved.store)
            saved.store.isolate()
        packed.source = _RecipeBox(saved)
    assert isinstance(packed.source, _RecipeBox)
    return packed.source


class _RecipeBox(SavedTensorBox):
    """Gives a recipe the lifetime of a sealed tensor, without computing the tensor."""

    __slots__ = ("_source",)

    def __init__(self, saved: SavedTensor) -> None:
        super().__init__(_NOTHING, _NOTHING)
        self._source = [saved]

    def unpack(self) -> Tensor:
        super().unpack()  # It raises if the graph has been freed.
        return self._source[0].unpack()

    def spend(self) -> None:
        super().spend()
        self._drop_with_sealed()

    def release(self) -> None:
        super().release()
        self._drop_with_sealed()

    def _drop_with_sealed(self) -> None:
        if self.sealed is None:
            self._source.clear()

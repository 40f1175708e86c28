"""Twice-differentiable stand-ins for nodes that have no second derivative, or a wrong one.

A stand-in is computed during a read, from the values that the node saved, so training keeps
its own kernels.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from o2grad.capture import marks
from o2grad.capture.graph import Edge, edge_of, kind
from o2grad.capture.recomputed import opened
from o2grad.checkpointing.pieces import PIECE
from o2grad.errors import O2Error
from o2grad.internals import Node, saved


class Substitute(NamedTuple):
    """Output `number` of a node is ``function(*values)``, and the values come from `edges`."""

    number: int
    function: Callable[..., Tensor]
    values: Sequence[Tensor | None]
    edges: Sequence[Edge | None]


def has_substitute(node: Node) -> bool:
    return kind(node) in _SUBSTITUTES or marks.CUSTOM in node.metadata or PIECE in node.metadata


def redirections(node: Node) -> dict[Edge, Edge]:
    """The edges that lead to the output of the node's stand-in, and on from its leaves."""
    if PIECE in node.metadata:
        return opened(node)
    if call := node.metadata.get(marks.CUSTOM):
        substitute = Substitute(call.output_number, call.restate, call.operands(), call.edges)
    else:
        substitute = _SUBSTITUTES[kind(node)](node)
    redirected: dict[Edge, Edge] = {}
    leaves = [None if value is None else value.detach().clone() for value in substitute.values]
    for leaf, edge in zip(leaves, substitute.edges, strict=False):
        if leaf is not None and edge is not None and edge[0] is not None:
            redirected[edge_of(leaf.requires_grad_())] = edge
    with torch.enable_grad():
        # The alias keeps the stand-in's graph alive even if it ends in a custom Function.
        redirected[node, substitute.number] = edge_of(substitute.function(*leaves)[...])
    return redirected


def _attention(mask_name: str, node: Node) -> Substitute:
    if saved(node, "dropout_p"):
        raise O2Error(
            "A fused attention kernel drew a dropout mask that cannot be recovered. Run that "
            "module inside an O2Model, or under torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        )
    causal, scale = saved(node, "is_causal"), saved(node, "scale")

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        if causal and mask is not None:
            future = mask.new_full((query.shape[-2], key.shape[-2]), -torch.inf).triu(1)
            mask = mask + future
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(
                *(query, key, value, mask),
                is_causal=causal and mask is None,
                scale=scale,
                enable_gqa=query.shape[-3] != key.shape[-3],
            )

    values = [saved(node, name) for name in ("query", "key", "value", mask_name)]
    return Substitute(0, attend, values, node.next_functions)


def _weight_norm(node: Node) -> Substitute:
    def normalise(direction: Tensor, length: Tensor) -> Tensor:
        return direction * (length * direction.square().sum_to_size(length.shape).rsqrt())

    return Substitute(0, normalise, [saved(node, "v"), saved(node, "g")], node.next_functions)


_SUBSTITUTES: dict[str, Callable[[Node], Substitute]] = {
    "ScaledDotProductFlashAttentionForCpuBackward0": partial(_attention, "attn_mask"),
    "ScaledDotProductEfficientAttentionBackward0": partial(_attention, "attn_bias"),
    "WeightNormInterfaceBackward0": _weight_norm,
}

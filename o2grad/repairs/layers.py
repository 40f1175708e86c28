"""Repairs of fused attention, bags of embeddings, unpooling and transposed convolutions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from o2grad import internals
from o2grad.errors import O2Error
from o2grad.internals import Node, saved
from o2grad.repairs.repair import Repair, blank, of_saved

# The modes of `embedding_bag`, as its node saves them.
_MEAN, _MAX = 1, 2


def attention(mask_name: str, node: Node) -> Repair:
    """A fused kernel as the math backend. Each kernel saves its mask under another name."""
    if saved(node, "dropout_p"):
        raise O2Error(
            "A fused attention kernel drew a dropout mask that cannot be recovered. Run that "
            "module under torch.nn.attention.sdpa_kernel(SDPBackend.MATH), or call it as "
            "F.scaled_dot_product_attention inside an O2Model and outside torch.autocast."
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

    return of_saved(node, attend, "query", "key", "value", mask_name)


def refuse_scaling_by_frequency(node: Node) -> None:
    """Raise if an embedding's backward divides the gradient of a row by the count of its uses."""
    if saved(node, "scale_grad_by_freq"):
        indices = saved(node, "indices")
        used = indices[indices != saved(node, "padding_idx")]
        if len(used.unique()) < len(used):
            raise O2Error(
                "With scale_grad_by_freq=True, the gradient of a repeated index is not that of any "
                "loss. Set the layer's scale_grad_by_freq to False for the steps that you read."
            )


def embedding_bag(node: Node) -> Repair:
    """A plain embedding of the bags, padded to one length, which keeps the fast path."""
    refuse_scaling_by_frequency(node)
    bags, width = internals.output_type(node, 0).shape
    indices, offsets = saved(node, "indices").long(), saved(node, "offsets").long()
    starts, stops = (
        offsets[:bags, None],
        F.pad(offsets, (0, 1), value=len(indices))[1:, None][:bags],
    )
    if stops[-1] < len(indices):
        raise O2Error(
            "The last offset is below the number of indices, and PyTorch's kernels disagree about "
            "what that means. Leave out the indices after it."
        )
    longest = max(int((stops - starts).max()), 1)
    places = starts + torch.arange(longest, device=indices.device)
    inside = places < stops
    places = places.masked_fill(~inside, len(indices))
    rows = F.pad(indices, (0, 1))[places]
    shares = (inside & (rows != saved(node, "padding_idx")))[..., None]
    if (mode := saved(node, "mode")) == _MAX:
        shares = shares & (rows[..., None] == saved(node, "result3")[:bags, None])

    def pool(table: Tensor, weights: Tensor | None) -> Tensor:
        factors = shares.to(table.dtype)
        if mode in (_MEAN, _MAX):
            factors /= factors.sum(1, keepdim=True).clamp_min(1)
        if weights is not None:
            factors = factors * F.pad(weights, (0, 1))[places, None]
        return (F.embedding(rows, table) * factors).sum(1)

    if (table := saved(node, "weight")) is None:
        table = blank(node, (saved(node, "weight_sym_argsize_0"), width))
    return Repair(pool, [table, saved(node, "per_sample_weights")], node.next_functions)


def max_unpool(axes: int, node: Node) -> Repair | None:
    """Where windows overlap, one value wins each place, yet PyTorch gives a gradient to all."""
    indices, shape = saved(node, "indices"), internals.output_type(node, 0).shape
    places = indices.flatten(-axes).clone()
    order = torch.arange(places.shape[-1], device=places.device).expand_as(places)
    size = (*places.shape[:-1], math.prod(shape[-axes:]))
    winners = places.new_zeros(size).scatter_reduce(-1, places, order, "amax")
    if not (lost := winners.gather(-1, places) != order).any():
        return None

    def unpool(x: Tensor) -> Tensor:
        kept = x.flatten(-axes).masked_fill(lost, 0)
        return x.new_zeros(size).scatter_add(-1, places, kept).view(shape)

    return Repair(unpool, [blank(node, indices.shape)], node.next_functions)


def convolution_backward(node: Node) -> Repair | None:
    """PyTorch's third derivative of a transposed convolution fails on `output_padding`."""
    if not any(saved(node, "output_padding")):
        return None
    options = [saved(node, name) for name in ("stride", "padding", "dilation", "groups")]

    def backward(delta: Tensor, x: Tensor, weight: Tensor) -> list[Tensor]:
        name = f"conv{x.ndim - 2}d"
        wide = getattr(F, name)(delta, weight, None, *options)
        excess = [
            n for axis in range(-1, 1 - x.ndim, -1) for n in (0, wide.shape[axis] - x.shape[axis])
        ]
        by_weight = getattr(torch.nn.grad, f"{name}_weight")
        return [
            F.pad(wide, [-n for n in excess]),
            by_weight(delta, weight.shape, F.pad(x, excess), *options),
            delta.transpose(0, 1).flatten(1).sum(1),
        ]

    return of_saved(node, backward, "grad_output", "input", "weight")

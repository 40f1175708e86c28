"""Sums of outer products over the rows of a layer, whole or sample by sample.

*Rows* have the axes ``[seed, row, position, group, channel]``. *Patches* have the same axes
without the seed.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from o2grad.linalg import kernels, lanes


class BatchLayout(NamedTuple):
    """Which sample each row belongs to: the row axis is ``outer × number × inner``."""

    outer: int
    number: int
    inner: int

    def slots(self, positions: int) -> int:
        """How many pairs of a row and a position each sample has."""
        return self.outer * self.inner * positions

    @classmethod
    def single(cls, rows: int) -> "BatchLayout":
        """The whole batch as one sample, which is valid however its rows interact."""
        return cls(1, 1, rows)


def by_sample(patches: Tensor, samples: BatchLayout) -> Tensor:
    """Patches as ``[sample, slot, group, channel]``; a slot is a row and position of a sample."""
    _, positions, groups, channels = patches.shape
    split = patches.reshape(samples.outer, samples.number, -1, groups, channels)
    slots = samples.slots(positions)
    return split.transpose(0, 1).reshape(samples.number, slots, groups, channels)


def contract(rows: Tensor, patches: Tensor, samples: BatchLayout) -> Tensor:
    """``Σ_slot rows[s, ·, g, i] · patches[·, g, j]``, as ``[sample, g, s, i, j]``."""
    seeds, _, positions, groups, left = rows.shape
    count, right = samples.number, patches.shape[-1]
    slots = samples.slots(positions)
    if count == 1 and lanes.holds(rows):
        wide = rows.permute(3, 1, 2, 4, 0).reshape(groups, slots, left * seeds)
        product = kernels.bmm(patches.flatten(0, 1).permute(1, 2, 0), wide)
        return product.view(1, groups, right, left, seeds).transpose(2, 4)
    if left == right == 1:
        return total(rows * patches, samples).unsqueeze(-1)
    fixed = by_sample(patches, samples).transpose(1, 2)
    moving = rows.unflatten(1, samples).permute(2, 5, 0, 6, 1, 3, 4)
    if slots == 1:
        return moving.reshape(count, groups, seeds, left, 1).contiguous() * fixed.unsqueeze(2)
    product = kernels.bmm(
        moving.reshape(count * groups, seeds * left, slots),
        fixed.reshape(count * groups, slots, right),
    )
    return product.view(count, groups, seeds, left, right)


def contract_sparse(rows: Tensor, patches: Tensor, samples: BatchLayout) -> Tensor:
    """`contract` for rows that may be zero in most channels."""
    channels = rows.shape[4]
    live = lanes.support(rows, 4) if lanes.holds(rows) else slice(0, channels)
    product = contract(rows[..., live], patches, samples)
    if product.shape[3] == channels:
        return product
    return F.pad(product.transpose(2, 4), (0, 0, live.start, channels - live.stop)).transpose(2, 4)


def contract_left(patches: Tensor, rows: Tensor, samples: BatchLayout) -> Tensor:
    """``contract(rows, patches).mT``, computed so that its last axis is the contiguous one."""
    seeds, _, positions, groups, right = rows.shape
    count, left = samples.number, patches.shape[-1]
    slots = samples.slots(positions)
    if left == 1 or slots == 1 or (count == 1 and lanes.holds(rows)):
        return contract(rows, patches, samples).mT
    fixed = by_sample(patches, samples).permute(0, 2, 3, 1)
    moving = rows.unflatten(1, samples).permute(2, 5, 1, 3, 4, 0, 6)
    product = kernels.bmm(
        fixed.reshape(count * groups, left, slots),
        moving.reshape(count * groups, slots, seeds * right),
    )
    return product.view(count, groups, left, seeds, right).transpose(2, 3)


def total(rows: Tensor, samples: BatchLayout, channels: slice = slice(None)) -> Tensor:
    """``Σ_slot rows[s, ·, g, i]`` for some channels `i`, as ``[sample, g, s, i]``."""
    if samples.number == rows.shape[1] * rows.shape[2]:
        return rows[:, :, 0, :, channels].permute(1, 2, 0, 3)
    split = rows[..., channels].unflatten(1, samples)
    if lanes.holds(rows):
        return lanes.add_up(split, (1, 3, 4)).permute(1, 2, 0, 3)
    # Two sums over neighbouring axes are faster than one over scattered ones.
    split = split.sum(4) if split.shape[4] > 1 else split.squeeze(4)
    return split.permute(1, 2, 3, 0, 4, 5).sum((0, 2)).transpose(1, 2)


def mix_seeds(rows: Tensor, weights: Tensor, samples: BatchLayout) -> Tensor:
    """Combine responses to per-sample seeds into responses to per-parameter seeds.

    The seeds of `rows` run over ``(slot, g, o)`` and `weights` is ``[sample, slot, g, k]``.
    The seeds of the result run over ``(g, o, k)``.
    """
    count, slots, groups, _ = weights.shape
    tail = rows.shape[1:]
    if lanes.holds(rows) and groups == 1:
        moving = kernels.transposed(lanes.last(rows).unflatten(-1, (slots, -1)))
        moving = moving.view(samples.outer, count, -1, slots)
        return lanes.first(torch.matmul(moving, weights[:, :, 0]).view(*tail, -1))
    split = rows.reshape(slots, groups, -1, samples.outer, count, samples.inner, *tail[1:])
    mixed = torch.einsum("tgoanbpqc,ntgk->gokanbpqc", split, weights)
    return mixed.reshape(-1, *tail)

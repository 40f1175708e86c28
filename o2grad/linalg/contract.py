"""Sums of outer products over a layer call's items and positions, for each sample.

`seeded` is ``[seed, item, position, group, channel]``, and `patches` has the same axes without the
seed. A *location* is one pair of an item and a position within a sample. In formulas, `s` is the
seed, `g` the group, and `i` and `j` the channels.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from o2grad.linalg import kernels, seed_minor
from o2grad.linalg.seed_minor import is_seed_minor, seeds_first, seeds_last


class BatchLayout(NamedTuple):
    """Which sample each item of a layer call belongs to.

    The item axis is ``outer × number × inner``, where `number` counts the samples. For tokens that
    lie batch first, `inner` is the sequence's length; time first, `outer` is.
    """

    outer: int
    number: int
    inner: int

    def locations(self, positions: int) -> int:
        """The number of each sample's locations."""
        return self.outer * self.inner * positions

    @classmethod
    def single(cls, items: int) -> "BatchLayout":
        """The whole batch as one sample, which is valid however its items interact."""
        return cls(1, 1, items)

    @classmethod
    def in_order(cls, count: int, items: int) -> "BatchLayout":
        """The layout in which `count` samples lie one after another among that many `items`."""
        return cls(1, count, items // count)


def by_sample(patches: Tensor, samples: BatchLayout) -> Tensor:
    """Patches as ``[sample, location, group, channel]``."""
    _, positions, groups, channels = patches.shape
    split = patches.reshape(samples.outer, samples.number, -1, groups, channels)
    locations = samples.locations(positions)
    return split.transpose(0, 1).reshape(samples.number, locations, groups, channels)


def contract(seeded: Tensor, patches: Tensor, samples: BatchLayout) -> Tensor:
    """``Σ_location seeded[s, ·, g, i] · patches[·, g, j]``, as ``[sample, g, s, i, j]``."""
    seeds, _, positions, groups, left = seeded.shape
    count, right = samples.number, patches.shape[-1]
    locations = samples.locations(positions)
    if count == 1 and is_seed_minor(seeded):
        wide = seeded.permute(3, 1, 2, 4, 0).reshape(groups, locations, left * seeds)
        product = kernels.bmm(patches.flatten(0, 1).permute(1, 2, 0), wide)
        return product.view(1, groups, right, left, seeds).transpose(2, 4)
    if left == right == 1:
        return total(seeded * patches, samples).unsqueeze(-1)
    fixed = by_sample(patches, samples).transpose(1, 2)
    moving = seeded.unflatten(1, samples).permute(2, 5, 0, 6, 1, 3, 4)
    if locations == 1:
        return moving.reshape(count, groups, seeds, left, 1).contiguous() * fixed.unsqueeze(2)
    product = kernels.bmm(
        moving.reshape(count * groups, seeds * left, locations),
        fixed.reshape(count * groups, locations, right),
    )
    return product.view(count, groups, seeds, left, right)


def ordered_for(seeded: Tensor, patches: Tensor, samples: BatchLayout) -> Tensor:
    """The same `patches`, in a memory order in which `contract` need not copy them each time."""
    if samples.number > 1 or not is_seed_minor(seeded) or not patches.is_contiguous():
        return patches
    return kernels.transposed(patches.flatten(2).flatten(0, 1)).T.view(patches.shape)


def contract_sparse(seeded: Tensor, patches: Tensor, samples: BatchLayout) -> Tensor:
    """`contract`, for seeded values that may be zero in most channels."""
    channels = seeded.shape[4]
    live = seed_minor.nonzero_span(seeded, 4) if is_seed_minor(seeded) else slice(0, channels)
    product = contract(seeded[..., live], patches, samples)
    if product.shape[3] == channels:
        return product
    return F.pad(product.transpose(2, 4), (0, 0, live.start, channels - live.stop)).transpose(2, 4)


def contract_left(patches: Tensor, seeded: Tensor, samples: BatchLayout) -> Tensor:
    """``contract(seeded, patches).mT``, computed so that its last axis is contiguous."""
    seeds, _, positions, groups, right = seeded.shape
    count, left = samples.number, patches.shape[-1]
    locations = samples.locations(positions)
    if left == 1 or locations == 1 or (count == 1 and is_seed_minor(seeded)):
        return contract(seeded, patches, samples).mT
    fixed = by_sample(patches, samples).permute(0, 2, 3, 1)
    moving = seeded.unflatten(1, samples).permute(2, 5, 1, 3, 4, 0, 6)
    product = kernels.bmm(
        fixed.reshape(count * groups, left, locations),
        moving.reshape(count * groups, locations, seeds * right),
    )
    return product.view(count, groups, left, seeds, right).transpose(2, 3)


def total(seeded: Tensor, samples: BatchLayout, channels: slice = slice(None)) -> Tensor:
    """``Σ_location seeded[s, ·, g, i]`` for some `channels` `i`, as ``[sample, g, s, i]``."""
    if samples.number == seeded.shape[1] * seeded.shape[2]:
        return seeded[:, :, 0, :, channels].permute(1, 2, 0, 3)
    split = seeded[..., channels].unflatten(1, samples)
    if is_seed_minor(seeded):
        return seed_minor.add_up(split, (1, 3, 4)).permute(1, 2, 0, 3)
    # Two sums over neighbouring axes are faster than one over scattered ones.
    split = split.sum(4) if split.shape[4] > 1 else split.squeeze(4)
    return split.permute(1, 2, 3, 0, 4, 5).sum((0, 2)).transpose(1, 2)


def mix_seeds(seeded: Tensor, weights: Tensor, samples: BatchLayout) -> Tensor:
    """Combine the responses to output seeds into the responses to parameter seeds.

    The seeds of `seeded` run over ``(location, g, o)``, and those of the result over ``(g, o, k)``.
    Each sample's items are combined with its own `weights`, ``[sample, location, g, k]``.
    """
    count, locations, groups, _ = weights.shape
    tail = seeded.shape[1:]
    if is_seed_minor(seeded) and groups == 1:
        moving = kernels.transposed(seeds_last(seeded).unflatten(-1, (locations, -1)))
        moving = moving.view(samples.outer, count, -1, locations)
        return seeds_first(torch.matmul(moving, weights[:, :, 0]).view(*tail, -1))
    split = seeded.reshape(locations, groups, -1, samples.outer, count, samples.inner, *tail[1:])
    mixed = torch.einsum("tgoanbpqc,ntgk->gokanbpqc", split, weights)
    return mixed.reshape(-1, *tail)

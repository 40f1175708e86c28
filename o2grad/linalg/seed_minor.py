"""The *seed-minor* memory order, in which a seeded tensor's seeds lie innermost in memory.

Every copy, sum and broadcast then runs along the seeds, and is vectorised however short the other
axes are. The seeds stay the first axis of the shape, so the order changes no result.
"""

from collections.abc import Sequence

from torch import Tensor

from o2grad.linalg.kernels import transposed
from o2grad.tuning import tuning


def is_seed_minor(seeded: Tensor) -> bool:
    """Whether the seeds lie innermost, and are enough to gain from that. Only a CPU does."""
    is_innermost = seeded.stride(0) == 1 and seeded.shape[0] >= tuning.seed_minor_least_seeds
    return is_innermost and seeded.is_cpu


def seeds_last(seeded: Tensor) -> Tensor:
    """The view with the seeds as the last axis."""
    return seeded.permute(*range(1, seeded.ndim), 0)


def seeds_first(tensor: Tensor) -> Tensor:
    """The inverse of `seeds_last`."""
    return tensor.permute(-1, *range(tensor.ndim - 1))


def enter(seeded: Tensor) -> Tensor:
    """The same values with the seeds innermost."""
    return seeded if seeded.stride(0) == 1 else seeds_first(seeds_last(seeded).contiguous())


def leave(seeded: Tensor) -> Tensor:
    """The same values with the last axis innermost, and the seeds next."""
    if not is_seed_minor(seeded) or seeded.shape[-1] == 1:
        return seeded
    return transposed(seeds_last(seeded)).movedim(-2, 0)


def reshape(seeded: Tensor, shape: Sequence[int]) -> Tensor:
    """Give each seed's value `shape`. A seed-minor tensor stays so, even if it is copied."""
    seeds = seeded.shape[0]
    if seeded.shape[1:] == shape:
        return seeded
    if is_seed_minor(seeded):
        return seeds_first(seeds_last(seeded).reshape(*shape, seeds))
    return seeded.reshape(seeds, *shape)


def empty(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Room for a value of `shape` for each of the seeds of `like`, in the same order."""
    seeds = like.shape[0]
    return (
        seeds_first(like.new_empty(*shape, seeds))
        if is_seed_minor(like)
        else like.new_empty(seeds, *shape)
    )


def add_up(seeded: Tensor, axes: Sequence[int], keepdim: bool = False) -> Tensor:
    """The sum over `axes`. A seed-minor tensor stays so."""
    if not is_seed_minor(seeded):
        return seeded.sum(tuple(axes), keepdim)
    return seeds_first(seeds_last(seeded).sum([axis % seeded.ndim - 1 for axis in axes], keepdim))


def nonzero_span(seeded: Tensor, axis: int) -> slice:
    """A span of `axis` outside which all entries are zero: the whole, unless half of it can go.

    A chunk's seeds lie in few channels, and stay there until a layer mixes them.
    """
    whole = slice(0, seeded.shape[axis])
    if seeded.numel() < tuning.zero_search_entries:
        return whole
    others = [other for other in range(seeded.ndim - 1) if other != axis - 1]
    # A look at the last seed of the first item rules out most tensors.
    for part in (seeded[-1:, :1], seeded):
        sizes = seeds_last(part).abs().sum(others).sum(1).tolist()
        live = [index for index, size in enumerate(sizes) if size] or [0]
        if 2 * (live[-1] + 1 - live[0]) > whole.stop:
            return whole
    return slice(live[0], live[-1] + 1)

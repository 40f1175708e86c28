"""The *channels-last* memory order, in which large images pass through a sweep on the CPU.

oneDNN convolves them a quarter faster, since it need not reorder them. But an entrywise operator
whose arguments differ in their order takes ten times as long. So operations bring the images that
they keep, and those that they get, into one order. The order changes no result.

Images are ``[..., channel, height, width]``, with or without seeds.
"""

import torch
from torch import Tensor

from o2grad.linalg.kernels import transposed
from o2grad.tuning import tuning


def suits_channels_last(shape: tuple[int, ...], like: Tensor) -> bool:
    """Whether a batch of images of `shape`, on the device of `like`, should be channels-last."""
    return (
        len(shape) == 4
        and like.is_cpu
        and shape[1] >= tuning.channels_last_channels
        and shape[0] * shape[1] * shape[2] * shape[3] >= tuning.channels_last_entries
    )


def is_channels_last(images: Tensor) -> bool:
    """Whether the channels lie innermost, and the columns next."""
    return images.ndim >= 4 and images.stride(-3) == 1 and images.stride(-1) == images.shape[-3] > 1


def reordered(images: Tensor, channels_last: bool) -> Tensor:
    """The same images with the channels or else the columns innermost.

    Those in neither of these orders, such as seed-minor or expanded ones, stay as they are.
    """
    if is_channels_last(images) == channels_last:
        return images
    if channels_last and images.stride(-1) != 1:
        return images
    # The seeds may lie within each item, and then stay there.
    if images.ndim == 5 and images.stride(0) < images.stride(1) and len(images) > 1:
        return reordered(images.transpose(0, 1), channels_last).transpose(0, 1)
    size = images.shape[-2:]
    if channels_last:
        return transposed(images.flatten(-2)).unflatten(-2, size).movedim(-1, -3)
    return transposed(images.flatten(-2).mT).unflatten(-1, size)


def own_copy(images: Tensor, channels_last: bool) -> Tensor:
    """A copy of a batch that is channels-last, or else contiguous."""
    moved = reordered(images, channels_last) if images.ndim == 4 else images
    if moved.data_ptr() != images.data_ptr():
        return moved
    return moved.clone(
        memory_format=torch.channels_last if channels_last else torch.contiguous_format
    )


def in_order_of(other: Tensor, images: Tensor) -> Tensor:
    """`images` in the order of `other`. Values that are no large images stay as they are."""
    large = images.ndim in (4, 5) and images.numel() >= tuning.channels_last_entries
    if not (large and images.is_cpu) or images.shape[-3:] != other.shape[-3:]:
        return images
    if is_channels_last(other):
        return reordered(images, True)
    return reordered(images, False) if other.stride(-1) == 1 else images

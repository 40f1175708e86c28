"""The geometry of a convolution, and the kernels that apply it in either direction."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import grad

from o2grad.linalg import kernels, seed_minor
from o2grad.linalg.seed_minor import seeds_first, seeds_last
from o2grad.operations.operation import Shape
from o2grad.tuning import tuning


class Geometry(NamedTuple):
    """The sizes of a convolution from a `wide` image to a `narrow` one. A transpose goes back."""

    wide: Shape
    narrow: Shape
    kernel: Shape
    stride: Shape
    padding: Shape
    dilation: Shape

    @property
    def is_pointwise(self) -> bool:
        steps = {*self.kernel, *self.stride}
        return steps == {1} and not any(self.padding) and self.wide == self.narrow


def convolve(image: Tensor, weight: Tensor, geometry: Geometry, groups: int, widen: bool) -> Tensor:
    """Convolve a batch of wide images, or if `widen`, apply the transpose to narrow ones."""
    wide, narrow, _, stride, padding, dilation = geometry
    size = wide if widen else narrow
    # The output padding with which the transpose gives back the wide image's size.
    leftover = [
        w - ((n - 1) * s - 2 * p + d * (k - 1) + 1) if widen else 0
        for w, n, k, s, p, d in zip(*geometry, strict=True)
    ]
    flips = widen and image.is_cpu and weight.numel() <= image.numel()
    if flips and (plain := _as_plain(weight, geometry, groups)):
        # With few channels, the CPU's transposed kernel is three times slower than this.
        weight, padding, widen = plain[0], plain[1].padding, False
    result = torch.convolution(
        image, weight, None, stride, padding, dilation, widen, leftover, groups
    )
    # A transpose's output padding can exceed its stride; running it back then overshoots.
    crop = [slice(extent) for extent in (*result.shape[:2], *size)]
    return result if result.shape[2:] == size else result[tuple(crop)]


def _as_plain(weight: Tensor, geometry: Geometry, groups: int) -> tuple[Tensor, Geometry] | None:
    """The weight and geometry of a plain convolution that equals this one's transpose, if any."""
    wide, narrow, kernel, stride, padding, dilation = geometry
    reaches = [d * (k - 1) for k, d in zip(kernel, dilation, strict=True)]
    margins = tuple(reach - p for reach, p in zip(reaches, padding, strict=True))
    fitting = tuple(n + m - p for n, m, p in zip(narrow, margins, padding, strict=True))
    if max(stride) > 1 or min(margins) < 0 or fitting != wide:
        return None
    swapped = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    flipped = swapped.flip(list(range(2, weight.ndim)))
    return flipped, Geometry(narrow, wide, kernel, stride, margins, dilation)


def correlate(narrow: Tensor, wide: Tensor, geometry: Geometry, groups: int) -> Tensor:
    """The gradient of ``Σ narrow · convolve(wide, weight)`` by the weight, for two batches."""
    full = [
        (w + 2 * p - d * (k - 1) - 1) // s + 1 for w, _, k, s, p, d in zip(*geometry, strict=True)
    ]
    if tuple(full) != geometry.narrow:  # A transpose's output padding can add positions.
        margins = [(0, f - n) for f, n in zip(full, geometry.narrow, strict=True)]
        narrow = F.pad(narrow, [side for margin in reversed(margins) for side in margin])
    shape = (narrow.shape[1], wide.shape[1] // groups, *geometry.kernel)
    gradient = getattr(grad, f"conv{len(full)}d_weight")
    product: Tensor = gradient(wide, shape, narrow, *geometry[3:], groups)
    return product


def correlate_each(narrow: Tensor, wide: Tensor, geometry: Geometry, groups: int) -> Tensor:
    """`correlate` for each pair of images apart, as ``[image · group, narrow, wide, tap]``.

    The patches have their channels innermost, so that copying them moves long runs.
    """
    count, axes = len(wide), len(geometry.kernel)
    margins = [side for margin in reversed(geometry.padding) for side in (margin, margin)]
    windows = F.pad(wide.movedim(1, -1), [0, 0, *margins])
    for axis, (_, _, size, stride, _, dilation) in enumerate(zip(*geometry, strict=True), 1):
        windows = windows.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    grouped = windows.unflatten(axes + 1, (groups, -1)).movedim((axes + 1, axes + 2), (1, -1))
    patches = grouped.reshape(count * groups, math.prod(geometry.narrow), -1)
    product = torch.bmm(narrow.reshape(count * groups, -1, patches.shape[1]), patches)
    return product.unflatten(2, (math.prod(geometry.kernel), -1)).mT


def convolve_seed_minor(
    seeded: Tensor, weight: Tensor, geometry: Geometry, groups: int, widen: bool
) -> Tensor:
    """`convolve` for seed-minor images. The seeds are one more axis, with a kernel of size one."""
    pixels = seeds_last(seeded).movedim(1, -2)
    channels = weight.shape[1] * groups if widen else len(weight)
    folds = 1
    if groups == 1:
        # Skip the channels that the seeds have not reached.
        live = seed_minor.nonzero_span(seeded, 2)
        pixels, weight = pixels[..., live, :], weight[live] if widen else weight[:, live]
        if geometry.is_pointwise:
            matrix = weight.flatten(1).T if widen else weight.flatten(1)
            flat = pixels.flatten(0, -3)
            mixed = torch.bmm(matrix.expand(len(flat), -1, -1), flat)
            return seeds_first(mixed.unflatten(0, pixels.shape[:-2]).movedim(-2, 1))
        # Only multiples of four channels are transposed quickly.
        more = [-size % 4 if size > 4 else 0 for size in weight.shape[:2]]
        if any(more):
            weight = F.pad(weight, [0, 0] * (weight.ndim - 2) + [0, more[1], 0, more[0]])
        if extra := more[0 if widen else 1]:
            pixels = F.pad(pixels, (0, 0, 0, extra))
        if seeded.numel() >= tuning.widened_entries:
            weight, geometry, widen, folds = _fill_vectors(weight, geometry, widen)
    further = (len(seeded), len(seeded), 1, 1, 0, 1)
    deeper = Geometry(*((*old, new) for old, new in zip(geometry, further, strict=True)))
    # The kernel is twice as fast with the channels innermost.
    image = kernels.transposed(pixels).movedim(-1, 1)
    result = convolve(image, weight.unsqueeze(-1), deeper, groups, widen)
    if result.is_contiguous():
        pixels = result.movedim(1, -2).contiguous()
    else:
        pixels = kernels.transposed(result.movedim(1, -1))
    pixels = pixels.view(*pixels.shape[:-3], folds * pixels.shape[-3], -1, len(seeded))
    return seeds_first(pixels.movedim(-2, 1)[:, :channels])


def _fill_vectors(
    weight: Tensor, geometry: Geometry, widen: bool
) -> tuple[Tensor, Geometry, bool, int]:
    """An ungrouped convolution that gives the channels of several pixels of a row as one pixel's.

    The kernel computes a whole vector of channels, however few there are. The result has the new
    arguments of `convolve`, and then the number of those pixels.
    """
    width = (geometry.wide if widen else geometry.narrow)[-1]
    pixel_bytes = weight.element_size() * (weight.shape[1] if widen else len(weight))
    folds = math.gcd(width, max(kernels.vector_bytes() // pixel_bytes, 1))
    plain = _as_plain(weight, geometry, 1) if widen and folds > 1 else (weight, geometry)
    if folds == 1 or not plain or geometry.stride[-1] * geometry.dilation[-1] > 1:
        return weight, geometry, widen, 1
    weight, geometry = plain
    shifted = torch.cat([F.pad(weight, (shift, folds - 1 - shift)) for shift in range(folds)])
    folded = geometry._replace(
        narrow=(*geometry.narrow[:-1], width // folds),
        kernel=tuple(shifted.shape[2:]),
        stride=(*geometry.stride[:-1], folds),
    )
    return shifted, folded, False, folds


@lru_cache(maxsize=64)
def tap_table(geometry: Geometry, from_narrow: bool, device: torch.device) -> Tensor:
    """For each ``[position, tap]`` of one image, the flat position that it meets in the other.

    That other is the narrow image if `from_narrow`, and else the wide one. A tap that meets padding
    gets the position one past the last.
    """
    table = torch.zeros(1, 1, dtype=torch.long, device=device)
    inside = torch.ones(1, 1, dtype=torch.bool, device=device)
    for wide, narrow, kernel, stride, padding, dilation in zip(*geometry, strict=True):
        offsets = torch.arange(kernel, device=device) * dilation - padding
        if from_narrow:
            distance = torch.arange(wide, device=device).unsqueeze(1) - offsets
            size, source, exists = narrow, distance // stride, distance % stride == 0
        else:
            source = torch.arange(narrow, device=device).unsqueeze(1) * stride + offsets
            size, exists = wide, torch.ones_like(source, dtype=torch.bool)
        exists &= (source >= 0) & (source < size)
        table = (table[:, None, :, None] * size + source[:, None]).flatten(2).flatten(0, 1)
        inside = (inside[:, None, :, None] & exists[:, None]).flatten(2).flatten(0, 1)
    return table.where(inside, math.prod(geometry.narrow if from_narrow else geometry.wide))

"""`twin_squares` as one Triton kernel. Importing this module needs Triton."""

import triton
import triton.language as tl
from torch import Tensor

from o2grad.tuning import tuning

# The samples that one step of the kernel's loop sums.
SAMPLES = 16


@triton.jit  # type: ignore[untyped-decorator]
def squares_kernel(  # type: ignore[no-untyped-def]
    out, curvature, patches, first, channels, fan_in, count,
    step_i, step_j, step_k, step_l,
    ADD: tl.constexpr, SIDE: tl.constexpr, SAMPLES: tl.constexpr,
):  # fmt: skip
    """Each program sums one tile of one square, and stores it with its mirror images."""
    tiles = tl.cdiv(fan_in, SIDE)
    program = tl.program_id(0).to(tl.int64)
    tile_l, tile_j = program % tiles, program // tiles % tiles
    pair = program // tiles // tiles
    i, k = first + pair // channels, pair % channels
    if (k >= i) & (tile_l >= tile_j):
        j = tile_j * SIDE + tl.arange(0, SIDE)
        m = tile_l * SIDE + tl.arange(0, SIDE)
        total = tl.zeros((SIDE, SIDE), dtype=out.dtype.element_ty)
        start = 0
        while start < count:
            n = (start + tl.arange(0, SAMPLES)).to(tl.int64)
            real = n < count
            weights = tl.load(curvature + pair * count + n, real, 0)
            left = tl.load(
                patches + n[None, :] * fan_in + j[:, None], real[None, :] & (j[:, None] < fan_in), 0
            )
            right = tl.load(
                patches + n[:, None] * fan_in + m[None, :], real[:, None] & (m[None, :] < fan_in), 0
            )
            total = tl.dot(
                left * weights[None, :], right, total, input_precision="ieee", out_dtype=total.dtype
            )
            start += SAMPLES
        inside = (j[:, None] < fan_in) & (m[None, :] < fan_in)
        straight = j[:, None] * step_j + m[None, :] * step_l
        flipped = j[:, None] * step_l + m[None, :] * step_j
        above, below = out + i * step_i + k * step_k, out + k * step_i + i * step_k
        _store(above + straight, total, inside, ADD)
        if tile_l > tile_j:
            _store(above + flipped, total, inside, ADD)
        if k > i:
            _store(below + straight, total, inside, ADD)
            if tile_l > tile_j:
                _store(below + flipped, total, inside, ADD)


@triton.jit  # type: ignore[untyped-decorator]
def _store(places, values, mask, ADD: tl.constexpr):  # type: ignore[no-untyped-def]
    if ADD:
        values += tl.load(places, mask, 0)
    tl.store(places, values, mask)


def write_squares(out: Tensor, curvature: Tensor, patches: Tensor, first: int, add: bool) -> None:
    """Launch the kernel. `o2grad.linalg.fused.Kernel` describes the arguments."""
    (own, channels, count), fan_in = curvature.shape, patches.shape[1]
    programs = own * channels * triton.cdiv(fan_in, tuning.triton_tile_side) ** 2
    squares_kernel[(programs,)](
        *(out, curvature.contiguous(), patches.contiguous(), first, channels, fan_in, count),
        *out.stride(),
        ADD=add,
        SIDE=tuning.triton_tile_side,
        SAMPLES=SAMPLES,
    )

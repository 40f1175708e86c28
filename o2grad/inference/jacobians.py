"""Each sample's Jacobian of a net's outputs by its parameters, as factors, for a few at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from o2grad.backprop.builder import build_tape
from o2grad.blocks.sample_backward import SampleBackward, value_site
from o2grad.blocks.sites import find_sites
from o2grad.curvature.batch import Batch
from o2grad.curvature.dataset import splitting
from o2grad.curvature.layout import Layout
from o2grad.curvature.own_pass import OwnPass, root_of
from o2grad.curvature.sample_gradients import placed
from o2grad.errors import O2Error
from o2grad.linalg.contract import BatchLayout
from o2grad.linalg.sample_rows import SampleRows
from o2grad.memory import allocation
from o2grad.memory.meter import bytes_held
from o2grad.state.containers import find
from o2grad.timing import progress

# The size of the first piece, which shows how much memory a sample takes.
_FIRST_PIECE = 4


def jacobians(
    own_pass: OwnPass, inputs: Any, layout: Layout, room: float, as_factors: bool
) -> Iterator[tuple[Tensor, SampleRows]]:
    """The outputs of each piece of a batch, with a row for each of their entries.

    A piece takes about `room` bytes, also if the caller does not keep it `as_factors`. The caller
    has entered `OwnPass.isolated`.
    """
    batch = Batch.of_input(inputs, None, own_pass.net)
    if not (count := splitting.count_samples(batch)):
        raise O2Error("These inputs have no samples. Pass at least one.")
    start, size = 0, _FIRST_PIECE
    while start < count:
        stop = min(start + size, count)
        if stop == count - 1 and size > 1:
            stop = count  # A net that ends in `squeeze()` would drop the axis of a single sample.
        with progress.part((stop - start) / (count - start)):
            piece = splitting.take(batch, slice(start, stop))
            outputs, rows, held = _of_piece(own_pass, piece, stop - start, layout)
            held += 0 if as_factors else rows.count * rows.size * layout.dtype.itemsize
            yield outputs, rows
        start, size = stop, max(int(room * (stop - start) / held), 1)
        del rows


def _of_piece(
    own_pass: OwnPass, piece: Batch, count: int, layout: Layout
) -> tuple[Tensor, SampleRows, int]:
    """The outputs, their Jacobians, and the memory that those and their tape take."""
    found = [t for t in find(Tensor, own_pass.predict(piece)[0]) if t.requires_grad]
    if len(found) != 1 or found[0].shape[:1] != (count,):
        raise O2Error(
            f"predict() needs a net that returns one tensor with a row for each of {count} inputs, "
            f"but it gave the shapes {[tuple(t.shape) for t in found]}. Pass a batch along the "
            "first axis, and wrap the net in a module that returns such a tensor."
        )
    parameters, outputs = own_pass.parameters(), found[0]
    root = root_of(own_pass.loss((outputs,)), own_pass.module, parameters)
    with torch.no_grad():
        tape = build_tape([root], parameters)
        tape.require_exact_by(layout.offsets)
        (slot,), width = tape.predictions, outputs[0].numel()
        sites, steps = find_sites(tape, layout.offsets, generic=())
        backward = SampleBackward(tape, steps, sites, [slot], count)
        if not backward.separates({value_site(tape, slot): BatchLayout(1, count, width)}):
            raise O2Error(
                "predict() cannot keep these samples apart. Call net.eval() before you make the "
                "Posterior, and pass the samples along the first axis, or one at a time."
            )
        size = backward.bytes(width)
        what = f"The Jacobian of {width:,} outputs for {count} samples"
        allocation.require(2 * size, layout.device, what, "Use sample(), or freeze some layers.")
        units = torch.eye(width, dtype=outputs.dtype, device=outputs.device)
        seeds = units.view(width, 1, *outputs.shape[1:]).expand(-1, *outputs.shape)
        parts = placed(backward.rows({slot: seeds.contiguous()}), layout)
        empty = torch.empty(count * width, 0, dtype=layout.dtype, device=layout.device)
        return outputs.detach(), SampleRows(empty, layout.size, parts), size + bytes_held([tape])
